import json

import pytest
import torch
import transformers
from torch import nn

import prunus
from prunus.quantization.checkpoint import supports_int4_checkpoint
from prunus.quantization.int8 import dequantize_model
from prunus.quantization.packed import find_packed_layers
from prunus.runtimes.registry import load_deployed_model


def create_language_model(is_tied=True):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=96,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        tie_word_embeddings=is_tied,
    )
    batches = [{"input_ids": torch.randint(3, 96, (4, 12))} for _ in range(6)]
    return transformers.LlamaForCausalLM(config).eval(), batches


def create_perceptron():
    torch.manual_seed(0)
    layers = nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 8)
    return nn.Sequential(*layers).eval(), list(torch.randn(8, 32, 64))


class TiedTagger(nn.Module):
    """Has a tied embedding, a convolution, and widths that no group size divides."""

    def __init__(self):
        super().__init__()
        self.embedding, self.convolution = nn.Embedding(300, 72), nn.Conv1d(72, 72, 1)
        self.hidden = nn.Sequential(nn.Linear(72, 512), nn.ReLU(), nn.Linear(512, 72))
        self.head = nn.Linear(72, 300, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.hidden(self.convolution(self.embedding(tokens).mT).tanh().mT))


@pytest.mark.filterwarnings("ignore::prunus.errors.NearChanceWarning")
@pytest.mark.parametrize("is_tied", [True, False])
def test_language_model_generates_and_loads_with_from_pretrained(is_tied, tmp_path):
    model, batches = create_language_model(is_tied)
    result = prunus.compress(model, batches, precision="int4", steps=0)
    result.save(tmp_path / "out")
    assert result.report.precision == "int4"
    file_bytes = (tmp_path / "out" / "model.safetensors").stat().st_size
    assert result.report.after.bytes == pytest.approx(file_bytes, abs=400)
    assert find_packed_layers(result.model)["model.embed_tokens"].weight_format.bits == 8
    tokens, loaded = batches[0]["input_ids"], prunus.load(tmp_path / "out")
    assert torch.equal(
        *(m.generate(tokens[:1], max_new_tokens=4, do_sample=False) for m in (loaded, result.model))
    )
    standard = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(standard(tokens).logits, result.model(tokens).logits)


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_exported_file_has_the_weights_of_the_pytorch_model(runtime, tmp_path):
    torch.manual_seed(0)
    model, batches = TiedTagger().eval(), list(torch.randint(300, (6, 8, 10)))
    result = prunus.compress(model, batches, precision="int4", runtime=runtime, steps=0)
    result.save(tmp_path / "out")
    loaded = prunus.load(tmp_path / "out", model)
    deployed = load_deployed_model(tmp_path / "out", loaded)
    assert result.report.precision == deployed.precision == "int4"
    files = json.loads((tmp_path / "out" / "prunus.json").read_text())["export"]["files"]
    assert result.report.after.bytes == sum((tmp_path / "out" / f).stat().st_size for f in files)
    assert max((tmp_path / "out" / name).stat().st_size for name in files) < 100_000
    expected = dequantize_model(loaded)(batches[0])
    file_error, rounding_error = ((m(batches[0]) - expected).norm() for m in (deployed, model))
    assert file_error < 0.3 * rounding_error


@pytest.mark.parametrize(
    ("max_bytes", "precision", "is_pruned"),
    [(200_000, "int8", False), (130_000, "int4", False), (50_000, "int4", True)],
)
def test_size_goal_quantizes_before_it_prunes(max_bytes, precision, is_pruned):
    model, batches = create_perceptron()
    result = prunus.compress(
        model, batches, size=max_bytes, precision="auto", recover="refit", steps=0
    )
    assert result.report.precision == precision and bool(result.kept) == is_pruned
    assert 0.7 * max_bytes < result.report.after.bytes <= max_bytes


@pytest.mark.filterwarnings("ignore::prunus.errors.PrunusWarning")
@pytest.mark.parametrize("method", ["auto", "magnitude", "saliency", "filter-rank", "exact-l0"])
@pytest.mark.parametrize(("max_bytes", "is_pruned"), [(200_000, False), (120_000, True)])
def test_size_goal_counts_the_int8_file(method, max_bytes, is_pruned):
    model, batches = create_perceptron()
    options = {"method": method, "precision": "int8", "steps": 2}
    result = prunus.compress(model, batches, size=max_bytes, **options)
    assert (result.report.after.params < result.report.before.params) == is_pruned
    assert 0.8 * max_bytes < result.report.after.bytes <= max_bytes


@pytest.mark.filterwarnings("ignore::prunus.errors.PrunusWarning")
@pytest.mark.parametrize("max_bytes", [200_000, 120_000])
def test_expired_time_budget_does_not_prune_to_the_size_of_float_weights(max_bytes):
    model, batches = create_perceptron()
    result = prunus.compress(model, batches, size=max_bytes, precision="int8", time_budget=0.01)
    assert 0.8 * max_bytes < result.report.after.bytes <= max_bytes


def test_max_drop_raises_the_bits():
    model, batches = create_perceptron()
    data = [(x, model(x).detach()) for x in batches]
    default = prunus.compress(model, data, precision="int4", steps=0).report
    max_drop = abs(default.after.score - default.before.score) / 4
    options = {"params": 1.0, "max_drop": max_drop, "recover": "none", "steps": 0}
    report = prunus.compress(model, data, precision="int4", **options).report
    assert report.met and default.after.bytes < report.after.bytes < report.before.bytes / 3


def test_architectures_that_from_pretrained_cannot_load_packed_are_detected():
    t5_config = transformers.T5Config(vocab_size=8, d_model=32, d_ff=32, num_layers=1, num_heads=1)
    gpt2_config = transformers.GPT2Config(vocab_size=8, n_embd=32, n_layer=1, n_head=1)
    assert supports_int4_checkpoint(create_language_model()[0])
    assert not supports_int4_checkpoint(transformers.T5ForConditionalGeneration(t5_config))
    assert not supports_int4_checkpoint(transformers.GPT2LMHeadModel(gpt2_config))
