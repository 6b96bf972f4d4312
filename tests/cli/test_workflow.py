import json
from pathlib import Path

import pytest
import tiny_sources as tiny
import torch
from safetensors.torch import load_file

import prunus
from prunus.cli import main
from prunus.sources.models import open_model

USER_CODE = """
import torch

def build_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 3))

def build_smaller_model():
    return torch.nn.Linear(64, 3)

def load_data():
    inputs = torch.randn(400, 64, generator=torch.Generator().manual_seed(1))
    return [(inputs, build_model()(inputs).argmax(1))]
"""
INPUTS = "user.py:build_model --data user.py:load_data"


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("user.py").write_text(USER_CODE)

    def run(line, expected_code=0):
        code, output = main([*line.split(), "--json"]), capsys.readouterr()
        assert code == expected_code, output.err
        return output.err if code else json.loads(output.out)

    return run


def test_a_point_of_a_sweep_can_be_continued_and_exported(run_command):
    sweep = run_command(f"sweep {INPUTS} --macs 0.8,0.7 0.6 --params 0.9 --recover refit -o out")
    assert list(sweep["points"]) == ["macs-0.8", "macs-0.7", "macs-0.6"]
    assert Path("out/report.html").is_file() and not Path("out.work").exists()
    assert "--force" in run_command(f"sweep {INPUTS} --macs 0.5 -o out", 2)
    assert "results in it: out/int8, out/macs-0.6" in run_command("inspect out", 2)
    flags = "--weights out/macs-0.8 --teacher user.py:build_model --macs 0.5 --steps 5"
    continued = run_command(f"compress {INPUTS} {flags} -o deeper")
    assert continued["before"]["macs"] == sweep["reference"]["before"]["macs"]
    flags = "--weights deeper --runtime onnxruntime --precision int8 --samples 16 --allow-chance"
    exported = run_command(f"export {INPUTS} {flags} -o exported")
    assert (exported["runtime"], exported["precision"]) == ("onnxruntime", "int8")
    assert exported["after"]["params"] == continued["after"]["params"]
    assert run_command(f"evaluate {INPUTS} --weights exported")["score"] > 80
    flags = "--weights exported --runtime torch -o again"
    assert "has int8 layers" in run_command(f"export user.py:build_model {flags}", 2)
    assert run_command(f"export {INPUTS} {flags} --allow-chance")["precision"] == "int8"


def test_half_precision_checkpoint_is_saved_in_its_dtype_and_exports_without_data(run_command):
    tiny.save_text_model(Path("model"))
    tiny.write_text_file(Path("data.csv"))
    open_model("model").bfloat16().save_pretrained("model")
    flags = "--params 0.9 --recover refit --no-labels --device cpu"
    report = run_command(f"compress model --data data.csv {flags} -o out")
    assert report["settings"]["dtype"] == "float32"
    assert load_file("out/model.safetensors")["classifier.weight"].dtype == torch.bfloat16
    report = run_command("export out --runtime torch --dtype float32 -o float")
    assert "differ from PyTorch's by 0.00%" in report["notes"][-1]
    assert prunus.load("float").dtype == torch.float32
    assert "needs --data" in run_command("export out --runtime torch --precision int8 -o int8", 2)


def test_speedup_is_met_by_the_prediction_for_the_machine_of_the_table(run_command):
    run_command(f"latency-table {INPUTS} -o table.json")
    assert "never replaced" in run_command(f"latency-table {INPUTS} -o user.py", 2)
    table = json.loads(Path("table.json").read_text())
    # The other machine has a fixed overhead that this one lacks, so it needs a smaller model.
    overhead_ms = table["original_ms"]
    table["original_ms"] += overhead_ms
    table["end_to_end_ms"] = [(total, ms + overhead_ms) for total, ms in table["end_to_end_ms"]]
    Path("table.json").write_text(json.dumps(table | {"machine": "Other CPU"}))
    command = f"compress {INPUTS} --speedup 1.2 --recover refit"
    local = run_command(f"{command} -o local")
    remote = run_command(f"{command} --latency-table table.json -o remote")
    assert (local["predicted_for"], remote["predicted_for"]) == (None, "Other CPU")
    assert remote["before"]["latency_ms"] == pytest.approx(table["original_ms"])
    assert remote["after"]["macs"] < 0.9 * local["after"]["macs"]
    assert "predicted" in Path("remote/report.html").read_text()
    for line, message in [
        (f"{command} --precision int8", "precision 'original'"),
        (command.replace("build_model", "build_smaller_model"), "parameter count"),
    ]:
        assert message in run_command(f"{line} --latency-table table.json -o other", 2)
    assert "Cannot read" in run_command(f"{command} --latency-table user.py -o other", 2)
