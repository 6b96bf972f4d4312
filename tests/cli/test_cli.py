import json
import re
import subprocess
import sys

import pytest
import tiny_sources as tiny
import torchvision
import transformers as hf

import prunus
from prunus.cli import main
from prunus.cli.parser import parse_arguments
from prunus.cli.recipe import build_method_settings
from prunus.errors import PrunusError
from prunus.methods import Saliency
from prunus.sources.data import open_data
from prunus.sources.factories import call_factory
from prunus.sources.models import open_model

USER_CODE = """
import os
import torch
print("noise on standard output")

def build_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.ReLU(), torch.nn.Linear(64, 3))

def load_data():
    inputs = torch.randn(400, 8, generator=torch.Generator().manual_seed(1))
    return [(inputs, build_model()(inputs).argmax(1))]

def interrupt_if_asked(*_):
    if os.path.exists("interrupt"):
        raise KeyboardInterrupt

def build_optimizer(parameters):
    optimizer = torch.optim.Adam(parameters, lr=1e-4)
    optimizer.register_step_pre_hook(interrupt_if_asked)
    return optimizer

def load_mislabelled():
    return [(inputs, (labels + 1) % 3) for inputs, labels in load_data()]
"""


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "user.py").write_text(USER_CODE)
    return tmp_path


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "prunus", "compress", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--quiet" in process.stdout
    assert not re.search(r"\| +torch$", process.stderr, re.MULTILINE)


@pytest.mark.parametrize(
    "line", ["MODEL --data a b", "MODEL --data a --data b", "--data a --data b MODEL"]
)
def test_every_data_value_is_kept(line):
    arguments = parse_arguments(["compress", *line.split(), "-o", "out"])
    assert (arguments.model, arguments.data) == ("MODEL", ["a", "b"])
    assert arguments.precision is None


def test_numeric_csv_is_scored_and_its_columns_are_logged(workspace, capsys):
    [(inputs, labels)] = call_factory("user.py:load_data")
    labels[:100] = (labels[:100] + 1) % 3
    rows = [[*row, label] for row, label in zip(inputs.tolist(), labels.tolist(), strict=True)]
    lines = [",".join(map(str, row)) for row in [[*"abcdefgh", "label"], *rows]]
    (workspace / "table.csv").write_text("\n".join(lines))
    capsys.readouterr()
    command = ["evaluate", "user.py:build_model", "--data", "table.csv", "--json"]
    assert main(command) == 0
    output = capsys.readouterr()
    assert json.loads(output.out)["score"] == pytest.approx(75)
    assert "'g', 'h'; label columns: 'label'" in output.err
    assert main([*command, "--quiet"]) == 0
    assert capsys.readouterr().err == ""


def test_compress_then_evaluate_agree(workspace, capsys):
    command = "compress user.py:build_model --data user.py:load_data --val user.py:load_data -o out"
    command += " --recover refit --macs 0.8"
    assert main([*command.split(), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    evaluation = "evaluate user.py:build_model --weights out --data user.py:load_data --json"
    assert main(evaluation.split()) == 0
    assert json.loads(capsys.readouterr().out)["score"] == report["after"]["score"]
    assert main(command.split()) == 2
    assert "--force" in capsys.readouterr().err
    assert main([*command.split(), "--force", "--macs", "0.0001"]) == 3


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("user.py:build_model --data user.py:load_mislabelled --macs 0.5", "--allow-chance"),
        ("user.py:build_model --data . --macs 0.5", "file.py:factory"),
        ("user.py:build_model --data user.py:load_data b.csv --macs 0.5", "only value"),
        ("user.py:absent --data user.py:load_data --macs 0.5", "defines no"),
        ("./nowhere --data user.py:load_data --macs 0.5", "no such directory"),
        (
            "user.py:build_model --weights user.py --data user.py:load_data --macs 0.5",
            "Cannot load the weights",
        ),
    ],
)
def test_invalid_input_exits_2_and_writes_nothing(workspace, capsys, line, cause):
    assert main(["compress", *line.split(), "-o", "out"]) == 2
    assert cause in capsys.readouterr().err
    assert not list(workspace.glob("out*"))


def test_interrupted_command_resumes_and_deletes_its_workdir(workspace, capsys):
    command = "compress user.py:build_model --data user.py:load_data --macs 0.8 --steps 20 -o out"
    command += " --recover finetune --optimizer user.py:build_optimizer"
    (workspace / "interrupt").touch()
    assert main(command.split()) == 130
    assert "again to resume" in capsys.readouterr().err
    assert [path.name for path in workspace.glob("out*")] == ["out.work"]
    (workspace / "interrupt").unlink()
    assert main(command.split()) == 0
    assert [path.name for path in workspace.glob("out*")] == ["out"]


@pytest.mark.parametrize(
    ("model", "model_class", "data", "file", "metric"),
    [
        (
            tiny.save_speech_model,
            hf.Wav2Vec2ForSequenceClassification,
            tiny.write_audio_directory,
            "a",
            "accuracy",
        ),
        (tiny.save_text_model, hf.BertModel, tiny.write_text_file, "a.csv", "recall at 10"),
        (
            tiny.save_generative_model,
            hf.GPT2LMHeadModel,
            tiny.write_text_file,
            "a.txt",
            "perplexity",
        ),
        (
            tiny.save_generative_model,
            hf.T5ForConditionalGeneration,
            tiny.write_summary_file,
            "a.jsonl",
            "ROUGE-L",
        ),
    ],
    ids=["audio", "embedding", "causal-lm", "seq2seq"],
)
def test_compress_model_directory_with_data_file(
    workspace, capsys, model, model_class, data, file, metric
):
    command = [
        model(workspace / "model", model_class),
        "--data",
        data(workspace / file),
        "--macs",
        "0.8",
        "--steps",
        "3",
    ]
    main(["compress", *command, "-o", "out", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert report["scoring"]["metric"].startswith(metric)
    assert report["goals"][0]["met"]
    assert type(prunus.load("out")) is model_class


def test_torchvision_model_uses_its_transforms_and_class_names(workspace, capsys, monkeypatch):
    weights = torchvision.models.shufflenet_v2_x0_5().state_dict()
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: weights)
    images = tiny.write_image_directory(workspace / "images", images_per_class=3)
    command = "torchvision:shufflenet_v2_x0_5 --macs 0.8 --recover none -o out --json"
    main(["compress", *command.split(), "--data", images])
    assert json.loads(capsys.readouterr().out)["goals"][0]["met"]
    batch = next(iter(open_data(images, open_model("out"))))
    assert batch.args[0].shape == (6, 3, 224, 224)
    assert batch.target.tolist() == [310] * 3 + [340] * 3  # ImageNet's ant and zebra


def test_inspect_model_directory(tmp_path, capsys):
    model, data = tiny.save_text_model(tmp_path / "model"), tiny.write_text_file(tmp_path / "a.csv")
    assert main(["inspect", model, "--data", data]) == 0
    assert "intermediate" in capsys.readouterr().out


def test_flags_override_recipe(tmp_path):
    recipe = tmp_path / "recipe.toml"
    recipe.write_text('method = "saliency"\nratio = 0.3\nrounds = 2')
    assert build_method_settings(None, str(recipe), ["rounds=4"]) == Saliency(ratio=0.3, rounds=4)
    for assignment in ("rounds=many", "colour=1", "rounds"):
        with pytest.raises(PrunusError):
            build_method_settings("saliency", None, [assignment])


@pytest.mark.parametrize(
    ("method", "key", "text", "value"),
    [
        ("hotspot", "prune", "false", False),
        ("rewind", "threshold", "0.5", 0.5),
        ("filter-rank", "update_data", "resample", "resample"),
        ("exact-l0", "beta", "1e-2", 0.01),
    ],
)
def test_settings_are_converted_to_field_types(method, key, text, value):
    assert getattr(build_method_settings(method, None, [f"{key}={text}"]), key) == value


def test_profile_writes_the_times_that_hotspot_reads(workspace, capsys):
    inputs = "user.py:build_model --data user.py:load_data"
    assert main(f"profile {inputs} --json -o profile.json".split()) == 0
    assert json.loads(capsys.readouterr().out).keys() >= {"0", "2"}
    hotspot = "--method hotspot --set times=profile.json --recover refit --macs 0.9"
    assert main(f"compress {inputs} {hotspot} -o out".split()) == 0
