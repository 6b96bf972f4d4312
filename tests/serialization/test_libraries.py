import json

import pytest
import timm
import torch
import transformers as hf
from results import save_result
from torch import nn
from torchvision import models

import prunus
from prunus.data.batch import Batch
from prunus.runtimes.signature import flatten_outputs
from prunus.serialization.source_metadata import get_processor, set_source_metadata
from prunus.structure.edits import DropSpec, Edits, apply_edits

IMAGES = Batch((torch.linspace(0, 1, 6 * 32 * 32).reshape(2, 3, 32, 32),), size=2)
TOKENS = Batch((), {"input_ids": torch.arange(10).reshape(2, 5) % 7}, size=2)
SIZES = {"vocab_size": 7, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}


def build_bert():
    config = hf.BertConfig(**SIZES, intermediate_size=24, id2label={0: "no", 1: "yes"})
    return hf.BertForSequenceClassification(config)


def build_adapted_resnet():
    model = models.resnet18()
    model.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
    model.maxpool = nn.Identity()
    model.fc = nn.Sequential(nn.Dropout(0.3), nn.Linear(512, 10))
    shapes = {
        "layer1.0.conv1.weight": ((64, 64, 3, 3), (8, 64, 3, 3)),
        "layer1.0.conv2.weight": ((64, 64, 3, 3), (64, 8, 3, 3)),
    }
    for name in ("weight", "bias", "running_mean", "running_var"):
        shapes[f"layer1.0.bn1.{name}"] = ((64,), (8,))
    sizes = {"layer1.0.conv1.out_channels": (64, 8), "layer1.0.bn1.num_features": (64, 8)}
    edits = Edits(shapes, sizes, {"layer1.0.conv2": 64}, {"layer4.1": DropSpec("input")})
    apply_edits(model, edits, {name: torch.rand(pair[1]) for name, pair in shapes.items()})
    return model


BUILDERS = {
    "resnet": build_adapted_resnet,
    "segmenter": lambda: models.segmentation.lraspp_mobilenet_v3_large(
        weights_backbone=None, num_classes=3
    ),
    "detector": lambda: models.detection.ssdlite320_mobilenet_v3_large(
        weights_backbone=None, num_classes=3, detections_per_img=5
    ),
    "timm": lambda: timm.create_model("test_resnet", num_classes=10, global_pool="max"),
    "timm vit": lambda: timm.create_model("test_vit", img_size=32, depth=2, drop_path_rate=0.1),
    "bert": build_bert,
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**SIZES)),
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, intermediate_size=24)).bfloat16(),
}


@pytest.mark.parametrize("name", BUILDERS)
def test_library_model_reloads_without_instance(tmp_path, name):
    model = BUILDERS[name]().eval()
    batch = TOKENS if isinstance(model, hf.PreTrainedModel) else IMAGES
    with torch.no_grad():
        expected = flatten_outputs(batch.call_model(model))
        loaded = prunus.load(save_result(model, tmp_path / "out", example=batch))
        torch.testing.assert_close(
            flatten_outputs(batch.call_model(loaded)), expected, rtol=0, atol=0
        )
    assert type(loaded) is type(model)
    assert len(list(loaded.parameters())) == len(list(model.parameters()))
    assert json.loads((save_result(loaded, tmp_path / "again") / "prunus.json").read_text())[
        "origin"
    ]


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model, "act1", nn.Softplus()),
        lambda model: model.fc.register_forward_hook(lambda _, __, y: -y),
        lambda model: setattr(model, "forward", lambda x: x),
    ],
)
def test_modified_library_model_requires_instance(tmp_path, change):
    model = timm.create_model("test_resnet")
    change(model)
    with pytest.raises(prunus.PrunusError, match="model="):
        prunus.load(save_result(model, tmp_path / "out"))


@pytest.mark.parametrize(
    ("origin", "config", "message"),
    [
        ({"architecture": "pipeline"}, {}, "no model"),
        ({}, {"_attn_implementation_internal": "other"}, "other code"),
        ({}, {"backbone_config": {"backbone": "local-dir:x"}}, "other code"),
        ({}, {"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({}, {"vocab_size": 10**9}, "much larger"),
        ({"settings": {"classifier.forward": 1}}, {}, "not a numeric setting"),
        ({"layers": {"classifier": {"kind": "DataParallel"}}}, {}, "not supported"),
    ],
)
def test_unsafe_origin_is_rejected(tmp_path, origin, config, message):
    path = save_result(build_bert(), tmp_path / "out") / "prunus.json"
    manifest = json.loads(path.read_text())
    manifest["origin"] |= origin
    manifest["origin"]["config"] |= config
    path.write_text(json.dumps(manifest))
    with pytest.raises(prunus.PrunusError, match=message):
        prunus.load(path.parent)


def test_tokenizer_is_saved_and_pipeline_runs(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "film"]
    tokenizer = hf.BertTokenizer(vocab={word: index for index, word in enumerate(words)})
    model = build_bert().eval()
    set_source_metadata(model, name="reviews", processor=tokenizer)
    directory = save_result(
        prunus.load(save_result(model, tmp_path / "first")), tmp_path / "second"
    )
    loaded = prunus.load(directory)
    assert get_processor(loaded)("good film")["input_ids"] == [2, 5, 6, 3]
    assert hf.AutoProcessor.from_pretrained(directory)("film")["input_ids"] == [2, 6, 3]
    expected = hf.pipeline("text-classification", model=model, tokenizer=tokenizer)("good film")
    assert (
        hf.pipeline("text-classification", loaded, tokenizer=str(directory))("good film")
        == expected
    )
