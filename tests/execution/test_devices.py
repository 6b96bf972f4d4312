import copy

import pytest
import torch
from long_jobs import JOBS, run_compression
from method_contexts import get_trained_model
from torch import nn

import prunus
from prunus.calibration import autocast
from prunus.calibration.autocast import AutocastConfig, select_autocast_config
from prunus.data.batch import Batch

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.fixture
def force_bfloat16(monkeypatch):
    monkeypatch.setattr(autocast, "_MIN_MACS", 0)
    monkeypatch.setattr(autocast, "has_fast_bfloat16", lambda device: True)


class ContiguousOnlyConv(nn.Conv2d):
    def forward(self, x):
        return super().forward(x).view(len(x), -1)


class CancellationLinear(nn.Linear):
    def forward(self, x):
        return super().forward(x + 100) - super().forward(torch.full_like(x, 100))


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (nn.Conv2d(4, 8, 3), AutocastConfig(True, "cpu")),
        (ContiguousOnlyConv(4, 8, 3), AutocastConfig(False, "cpu")),
        (CancellationLinear(8, 8), AutocastConfig()),
    ],
)
def test_autocast_and_channels_last_require_matching_outputs(force_bfloat16, model, expected):
    probe = Batch((torch.randn(2, 4, 8, 8),), size=2)
    assert select_autocast_config(model, probe, 1, 0.015) == expected


@pytest.mark.parametrize("name", JOBS)
def test_bfloat16_autocast_preserves_score_and_dtype(name, request):
    expected = run_compression(name, steps=30, device="cpu").report.after.score
    request.getfixturevalue("force_bfloat16")
    result = run_compression(name, steps=30, device="cpu")
    assert result.report.settings["arithmetic"] == "bfloat16"
    assert result.report.after.score > expected - 3
    assert {p.dtype for p in result.model.parameters()} == {torch.float32}
    assert torch.backends.mkldnn.matmul.fp32_precision == "none"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_gpu)])
def test_half_precision_dtype_is_preserved(dtype, device):
    model = copy.deepcopy(get_trained_model(JOBS["auto"][0])[0]).to(dtype)
    result = run_compression("auto", model, steps=20, device=device)
    assert result.met
    assert {p.dtype for p in result.model.parameters()} == {dtype}


@requires_gpu
@pytest.mark.parametrize("name", JOBS)
def test_default_device_is_gpu_and_result_returns_to_cpu(name, tmp_path):
    result, on_cpu = (
        run_compression(name, workdir=tmp_path / "work"),
        run_compression(name, device="cpu"),
    )
    assert result.report.settings["device"].startswith("cuda")
    assert all(p.is_cpu for p in result.model.parameters())
    assert result.report.after.score > on_cpu.report.after.score - 3
    result.save(tmp_path / "out")
    loaded = prunus.load(tmp_path / "out", JOBS[name][0]())
    torch.testing.assert_close(loaded.state_dict(), result.model.state_dict())
