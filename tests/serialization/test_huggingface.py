import copy
import json
import pickle

import pytest
import torch
import transformers as hf
from results import build_sample_report, save_result

import prunus
from prunus.data.batch import Batch
from prunus.errors import PrunusWarning
from prunus.pipeline.result import Result
from prunus.quantization.int8 import dequantize_model, quantize_modules
from prunus.serialization.source_metadata import record_tokenization
from prunus.structure.edits import DropSpec, Edits, FactorSpec, apply_edits

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "film"]
TOKEN_IDS = torch.tensor([[2, 5, 6, 3]])
LAYER = "bert.encoder.layer.0.intermediate.dense"
EDITS = {
    "pruned": Edits({f"{LAYER}.weight": ((24, 16), (8, 16))}),
    "factored": Edits(factors={LAYER: FactorSpec((24, 16), 16, 4, 24, True)}),
    "dropped": Edits(drops={"bert.encoder.layer.0": DropSpec("input")}),
    "bias": Edits(biases={LAYER: 24}),
}


def build_bert():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    # The embedding has more rows than the tokenizer has tokens, as in many checkpoints.
    config = hf.BertConfig(vocab_size=10, intermediate_size=24, **sizes)
    return hf.BertForSequenceClassification(config).eval()


@pytest.fixture
def checkpoint_model(tmp_path):
    source = tmp_path / "private" / "source"
    model = build_bert()
    model.config.teacher = str(source / "teacher")
    model.save_pretrained(source)
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    hf.BertTokenizer(vocab=vocabulary, corpus=str(source / "corpus.txt")).save_pretrained(source)
    return type(model).from_pretrained(source)


@pytest.mark.parametrize("edit", [*EDITS, "int8"])
def test_save_pretrained_rejects_edited_model_and_its_copies(tmp_path, edit):
    model = build_bert()
    if edit == "int8":
        quantize_modules(model, [LAYER])
    else:
        apply_edits(model, EDITS[edit])
    model = Result(model, {}, build_sample_report()).model
    for module in (model, model.bert, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        with pytest.raises(prunus.PrunusError, match=r"prunus\.load"):
            module.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


def test_trainer_checkpoint_is_written_but_from_pretrained_raises(tmp_path):
    loaded = prunus.load(save_result(quantize_modules(build_bert(), [LAYER]), tmp_path / "out"))
    with pytest.raises(prunus.PrunusError, match=r"prunus\.load"):
        loaded.save_pretrained(tmp_path / "checkpoint")
    model = copy.deepcopy(loaded)
    del loaded
    model.save_pretrained(tmp_path / "checkpoint", state_dict=None)
    assert (tmp_path / "checkpoint/model.safetensors").is_file()
    with pytest.raises(ValueError, match=r"prunus\.load"):
        type(model).from_pretrained(tmp_path / "checkpoint")


@pytest.mark.parametrize("model_class", [hf.BertModel, hf.AutoModelForSequenceClassification])
def test_from_pretrained_raises_for_a_result_directory(tmp_path, model_class):
    model = build_bert()
    apply_edits(model, EDITS["dropped"])
    directory = save_result(model, tmp_path / "out")
    save_result(model, directory, overwrite=True)
    with pytest.raises(ValueError, match=r"prunus\.load"):
        model_class.from_pretrained(directory)


def test_from_pretrained_raises_for_a_saved_module_that_contains_a_transformers_model(tmp_path):
    directory = save_result(torch.nn.Sequential(build_bert()), tmp_path / "out")
    with pytest.raises(ValueError, match=r"prunus\.load"):
        hf.BertModel.from_pretrained(directory)


def test_save_pretrained_works_without_structural_edits(tmp_path):
    quantized = Result(quantize_modules(build_bert(), [LAYER]), {}, build_sample_report()).model
    model = Result(dequantize_model(quantized), {}, build_sample_report()).model
    model.save_pretrained(tmp_path)
    reloaded = type(model).from_pretrained(tmp_path)
    torch.testing.assert_close(reloaded(TOKEN_IDS).logits, model(TOKEN_IDS).logits)


@pytest.mark.filterwarnings("error::prunus.errors.PrunusWarning")
def test_unchanged_tokenizer_is_saved_without_paths(checkpoint_model, tmp_path):
    record_tokenization(checkpoint_model, [Batch((), {"input_ids": TOKEN_IDS})])
    directory = save_result(
        prunus.load(save_result(checkpoint_model, tmp_path / "first")), tmp_path / "second"
    )
    assert hf.AutoTokenizer.from_pretrained(directory).encode("good film") == [2, 5, 6, 3]
    assert json.loads((directory / "prunus.json").read_text())["origin"]
    for path in (tmp_path / "first").iterdir():
        assert b"private" not in path.read_bytes(), path.name


@pytest.mark.parametrize("is_reloaded", [False, True])
@pytest.mark.parametrize("evidence", ["vocab_size", "the data"])
def test_outdated_vocabulary_is_not_saved(checkpoint_model, tmp_path, evidence, is_reloaded):
    model = checkpoint_model
    if is_reloaded:
        model = prunus.load(save_result(model, tmp_path / "first"))
    if evidence == "vocab_size":
        model.resize_token_embeddings(11, mean_resizing=False)
    else:
        record_tokenization(model, [Batch((), {"input_ids": TOKEN_IDS + 1})])
    with pytest.warns(PrunusWarning, match=f"tokenizer.*not saved.*{evidence}"):
        directory = save_result(model, tmp_path / "out")
    assert not list(directory.glob("tokenizer*"))


def test_changed_pad_token_causes_warning(checkpoint_model, tmp_path):
    checkpoint_model.config.pad_token_id = 3
    with pytest.warns(PrunusWarning, match="pad_token_id is 0, but the model's is 3"):
        save_result(checkpoint_model, tmp_path / "out")
