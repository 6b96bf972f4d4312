import html
import re
from pathlib import Path

import numpy as np
import pytest
import soundfile
import tiny_sources as tiny
import torch
import transformers as hf
from PIL import Image
from results import TOKEN_IDS, Tagger, build_sample_report
from torch import nn

from prunus.cli import main
from prunus.data.batch import Batch
from prunus.data.sentence_files import attach_sentence_files
from prunus.pipeline.result import Result
from prunus.runtimes.registry import get_runtime
from prunus.serialization.source_metadata import get_processor
from prunus.sources.data import open_data
from prunus.sources.models import open_model

DIRECTORY = "it's a <b>result"
NAMES = ["it's </pre>", "\x1b[2J\n"]
CHAT_TEMPLATE = "{{ messages[0].content }}{% if add_generation_prompt %} good{% endif %}"


@pytest.fixture(autouse=True)
def write_input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    generator = np.random.default_rng(0)
    Image.fromarray(generator.integers(256, size=(40, 48, 3), dtype=np.uint8)).save("photo.jpg")
    soundfile.write("audio.wav", generator.uniform(-0.5, 0.5, (1600, 2)), 8000)


def run_snippet(model, example, runtime="torch", original=None, **fields):
    """Save `model`, and return the variables of the snippet on its page and the printed values."""
    exported = get_runtime(runtime).export_model(model, example, [example], 1, sample_count=1)
    result = Result(model, {}, build_sample_report(**fields), exported.float_model, example)
    result.save(Path(DIRECTORY).resolve())
    page = Path(DIRECTORY, "report.html").read_text(encoding="utf-8")
    assert str(Path.cwd()) not in page
    assert str(result).endswith(result.usage)
    printed = []
    variables = {"original": original, "print": lambda *values: printed.extend(values)}
    exec(html.unescape(re.search("<pre>(.*)</pre>", page, re.DOTALL)[1]), variables)
    return variables, printed


def tokenize_text(model, *texts):
    return Batch((), dict(get_processor(model)(*texts, return_tensors="pt")))


def read_input_file(model, path):
    """Return the file `path` as the command line preprocesses it."""
    return next(open_data(path, model).load_batches([0]))


@pytest.mark.parametrize("runtime", ["torch", "onnxruntime"])
def test_text_classifier_prints_class_name(runtime):
    model = open_model(tiny.save_text_model("source"))
    fields = {"task": "classification", "class_names": NAMES, "settings": {"prefix": "good' "}}
    variables, printed = run_snippet(model, tokenize_text(model, "a bad film"), runtime, **fields)
    expected = tokenize_text(model, "good' Your text").call_model(model).logits.detach()
    np.testing.assert_allclose(variables["logits"], expected, atol=1e-6)
    assert printed == [NAMES[expected.argmax()]]
    assert ("session" in variables) == (runtime == "onnxruntime")


def test_image_classifier_uses_timm_transform_and_saved_names():
    model, names = open_model(tiny.save_image_model("source")), ["/m/" + "a" * 99, "/m/b"]
    example = read_input_file(model, "photo.jpg")
    variables, printed = run_snippet(model, example, task="classification", class_names=names)
    torch.testing.assert_close(variables["pixels"], example.args[0])
    assert printed == [names[example.call_model(model).argmax()]]


def test_image_classifier_uses_its_processor_in_openvino():
    config = hf.ViTConfig(image_size=32, intermediate_size=8, **tiny.SIZES)
    processor = hf.ViTImageProcessor(size={"height": 32, "width": 32})
    model = open_model(tiny.save_model("source", hf.ViTForImageClassification, config, processor))
    example = read_input_file(model, "photo.jpg")
    variables, _ = run_snippet(model, example, "openvino", task="classification")
    expected = example.call_model(model).logits.detach()
    np.testing.assert_allclose(variables["logits"], expected, atol=2e-3)


def test_generator_applies_chat_template():
    model = open_model(tiny.save_generative_model("source", hf.GPT2LMHeadModel))
    get_processor(model).chat_template = CHAT_TEMPLATE
    variables, printed = run_snippet(model, tokenize_text(model, "a film"), task="causal-lm")
    assert variables["text"] == "Your question. good"
    prompt = variables["inputs"]["input_ids"]
    answer = model.generate(prompt, max_new_tokens=16)[0, prompt.shape[1] :]
    assert printed == [get_processor(model).decode(answer, skip_special_tokens=True)]


def test_speech_model_prints_transcript():
    model = open_model(tiny.save_speech_model(Path("source")))
    example = read_input_file(model, "audio.wav")
    variables, printed = run_snippet(model, example, task="speech-recognition")
    expected = example.call_model(model).logits
    torch.testing.assert_close(variables["logits"], expected)
    assert printed == get_processor(model).batch_decode(expected.argmax(-1))


def test_embedding_is_the_normalized_mean():
    model = open_model(tiny.save_text_model("source", hf.BertModel))
    example = tokenize_text(model, "Your text")
    _, (vector,) = run_snippet(model, example, task="embedding")
    expected = example.call_model(model).last_hidden_state[0].mean(0)
    torch.testing.assert_close(vector, expected / expected.norm())


def test_embedding_equals_that_of_sentence_transformers():
    library = pytest.importorskip("sentence_transformers")
    modules = library.sentence_transformer.modules
    transformer = modules.Transformer(tiny.save_text_model("plain", hf.BertModel))
    head = [modules.Pooling(16, "cls"), modules.Dense(16, 4), modules.Normalize()]
    encoder = library.SentenceTransformer(modules=[transformer, *head])
    encoder.save("source", create_model_card=False)
    attach_sentence_files(model := open_model("source"), "source")
    _, (vector,) = run_snippet(model, tokenize_text(model, "a film"), task="embedding")
    np.testing.assert_allclose(vector, encoder.encode("Your text"), atol=1e-6)


class NestedInputs(nn.Linear):
    def forward(self, pair, scale, *, masks):
        return super().forward(pair[0] * scale) * masks["it's"]


@pytest.mark.parametrize("runtime", ["torch", "onnxruntime"])
def test_plain_module_is_called_like_the_example(runtime):
    model = NestedInputs(4, 2).eval()
    example = Batch(((torch.ones(1, 4),), 2.0), {"masks": {"it's": torch.ones(1, 2).bool()}})
    _, (outputs,) = run_snippet(model, example, runtime, NestedInputs(4, 2))
    np.testing.assert_allclose(outputs[0].squeeze(), example.call_model(model)[0].detach(), 1e-5)


def test_snippet_holds_no_sample():
    variables, _ = run_snippet(Tagger().eval(), Batch((TOKEN_IDS,), size=2), original=Tagger())
    torch.testing.assert_close(variables["outputs"], variables["model"](TOKEN_IDS * 0 + 1))


def test_command_line_ends_with_snippet_for_standard_checkpoint(capsys):
    source = tiny.save_text_model("source")
    data = tiny.write_text_file(Path("train.csv"))
    flags = ["--params=0.7", "--uniform", "--recover=none", "--allow-chance", "--prefix=bad "]
    main(["compress", source, "--data", data, *flags, "-o", DIRECTORY])
    code = capsys.readouterr().out.partition("report.html\n")[2]
    exec(code, variables := {})
    assert "prunus" not in variables and variables["text"] == "bad Your text"
    assert variables["model"].config.intermediate_size < 128
    assert capsys.readouterr().out in ("POSITIVE\n", "NEGATIVE\n")
