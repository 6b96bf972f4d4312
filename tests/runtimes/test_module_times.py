import json

import pytest
import torch
from torch import nn

from prunus import PrunusError
from prunus.cli.profile import format_profile, profile_model
from prunus.measure.latency import Profiler


def build_model():
    stage = nn.Sequential(nn.Conv2d(32, 64, 3), nn.BatchNorm2d(64), nn.ReLU())
    return nn.Sequential(nn.Conv2d(3, 32, 3), nn.ReLU(), stage, nn.Flatten(), nn.Linear(25600, 8))


@pytest.mark.parametrize("runtime", ["torch", "onnxruntime", "openvino"])
def test_kernels_are_attributed_to_their_layers(tmp_path, runtime):
    pytest.importorskip(runtime)
    path = tmp_path / "profile.json"
    times = profile_model(build_model(), torch.randn(4, 3, 24, 24), path, runtime=runtime)
    assert Profiler.load(path) == json.loads(path.read_text()) == times
    assert all(times[layer] > 0 for layer in ("0", "2.0", "4"))
    assert times["2"] >= times["2.0"]
    if runtime != "torch":  # the norm and the activation are fused into the convolution
        assert times["2.1"] == times["2.2"] == 0


def test_table_lists_leaf_modules_slowest_first():
    lines = format_profile({"a": 3.0, "a.b": 1.0, "a.c": 2.0}).splitlines()
    assert [line.split() for line in lines[1:]] == [["2.000", "a.c"], ["1.000", "a.b"]]


def test_output_in_a_missing_directory_is_rejected(tmp_path):
    with pytest.raises(PrunusError, match="--out"):
        profile_model(build_model(), torch.randn(4, 3, 24, 24), tmp_path / "missing" / "p.json")
