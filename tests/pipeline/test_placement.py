import copy

import pytest
import torch
from method_contexts import Residual, build_mlp, get_trained_model, load_digit_batches
from torch import nn

import prunus
from prunus.context.splits import DataSplits
from prunus.data.batch import Batch
from prunus.pipeline import job
from prunus.pipeline.conversion import Placement, cast_model

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def get_digit_data():
    train, val = ([(b.args[0], b.target) for b in split] for split in load_digit_batches())
    return {"data": train[:8], "val": val}


@pytest.mark.parametrize(
    ("stored", "options", "expected"),
    [
        (torch.bfloat16, {"size": "5kB"}, "float32"),
        (torch.float16, {"max_drop": 5.0, "precision": "int8"}, "float32"),
        (torch.bfloat16, {"speedup": 1.3, "dtype": "bfloat16"}, "bfloat16"),
        (torch.float32, {"macs": 0.6, "dtype": torch.bfloat16}, "bfloat16"),
    ],
)
def test_the_saved_model_has_the_original_dtype_and_the_reported_score(
    stored, options, expected, tmp_path
):
    model, data = copy.deepcopy(get_trained_model(build_mlp)[0]).to(stored), get_digit_data()
    state = copy.deepcopy(model.state_dict())
    result = prunus.compress(model, **data, recover="refit", device="cpu", **options)
    result.save(tmp_path / "out")
    loaded, report = prunus.load(tmp_path / "out", build_mlp()), result.report
    assert result.met and report.settings["dtype"] == expected
    assert loaded[0].bias.dtype == stored
    assert prunus.evaluate(loaded, data["val"])["score"] == report.after.score
    assert prunus.evaluate(model, data["val"])["score"] == report.before.score
    assert "size" not in options or report.after.bytes > 4500
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_half_precision_is_kept_on_a_gpu_or_if_float32_does_not_fit(monkeypatch):
    model, cpu = build_mlp().half(), torch.device("cpu")
    assert job.select_compute_dtype(model, torch.device("cuda"), True) == torch.float16
    assert job.select_compute_dtype(model, cpu, True) == torch.float32
    monkeypatch.setattr(
        job, "measure_free_bytes", lambda _: job.estimate_required_bytes(model, True)
    )
    assert job.select_compute_dtype(model, cpu, True) == torch.float16


def test_casting_restores_mixed_dtypes_and_does_not_round_derived_buffers():
    model = nn.Sequential(nn.Linear(4, 4).bfloat16(), nn.LayerNorm(4))
    model.register_buffer("frequencies", torch.rand(4), persistent=False)
    restored = cast_model(cast_model(model, torch.float32), torch.bfloat16, like=[model])
    torch.testing.assert_close(restored.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert torch.equal(cast_model(model, torch.float16).frequencies, model.frequencies)


@pytest.mark.parametrize(
    ("runtime", "requested", "expected"),
    [
        ("torch", None, "cuda"),
        ("torch", "cpu", "cpu"),
        ("onnxruntime", None, "cpu"),
        ("auto", None, "cpu"),
    ],
)
def test_latency_device_of_a_job_on_a_gpu(runtime, requested, expected):
    assert str(job.select_latency_device(runtime, requested, torch.device("cuda"))) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int8"}, "dtype must be one of"),
        ({"latency_device": "cuda", "runtime": "onnxruntime"}, "runs on the CPU"),
        ({"latency_device": "phone"}, "latency_device 'phone'"),
    ],
)
def test_invalid_placement_is_rejected(options, message):
    with pytest.raises(prunus.PrunusError, match=message):
        prunus.compress(build_mlp(), None, macs=0.5, **options)


def test_splits_on_a_fake_gpu_are_converted_for_a_model_on_the_cpu():
    with torch._subclasses.FakeTensorMode():
        inputs, target = torch.ones(2, 64, device="cuda"), torch.ones(2, device="cuda")
        batch, model = Batch((inputs,), {}, target, 2), nn.Linear(64, 3, dtype=torch.float16)
        splits = Placement.from_model(model).convert_splits(DataSplits([batch], [batch], batch))
        for each in (*splits.train[:1], splits.holdout[0], splits.example):
            assert each.call_model(model).is_cpu and each.args[0].dtype == torch.float16
            assert each.target.is_cpu and each.target.dtype == torch.float32


@requires_gpu
@pytest.mark.parametrize(
    "options",
    [
        {"latency_device": "cpu", "speedup": 1.2},
        {"latency_device": "cpu", "max_drop": 5.0, "precision": "int8"},
        {"runtime": "onnxruntime", "macs": 0.6},
        {"runtime": "auto", "macs": 0.6},
    ],
)
def test_a_job_on_the_gpu_times_and_scores_both_models_on_the_cpu(options):
    model, data = get_trained_model(Residual)[0], get_digit_data()
    result = prunus.compress(model, **data, steps=20, device="cuda", **options)
    settings = result.report.settings
    assert result.met and settings["device"].startswith("cuda")
    assert settings["latency_device"] == "cpu"
    assert all(parameter.is_cpu for parameter in result.model.parameters())
    assert prunus.evaluate(result.deployed, data["val"])["score"] == result.report.after.score


@requires_gpu
def test_sweep_and_teacher_on_the_gpu():
    model, data = get_trained_model(Residual)[0], get_digit_data()
    sweep = prunus.sweep_tradeoff(model, **data, macs=[0.8, 0.6], steps=20)
    continued = prunus.compress(sweep[0].model, **data, teacher=model, macs=0.6, steps=20)
    assert sweep.met and continued.met
    assert continued.report.settings["latency_device"].startswith("cuda")
    assert all(parameter.is_cpu for parameter in continued.model.parameters())
