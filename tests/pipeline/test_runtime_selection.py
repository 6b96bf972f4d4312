"""Jobs that only quantize, and runtime="auto"."""

from types import SimpleNamespace
from unittest.mock import Mock

import onnxruntime
import pytest
import torch
from method_contexts import build_mlp, get_trained_model, load_digit_batches

import prunus
from prunus.context import deployer
from prunus.pipeline import runtime_selection
from prunus.runtimes.registry import RUNTIMES


@pytest.fixture(scope="module")
def case():
    batches = load_digit_batches()[0][:4]
    return get_trained_model(build_mlp)[0], [(batch.args[0], batch.target) for batch in batches]


def set_latencies(monkeypatch, milliseconds):
    """Make the original take `milliseconds[runtime]`, and leave the other runtimes out."""

    def measure_latencies(calls, **_):
        return [SimpleNamespace(median_ms=milliseconds[call.args[0].runtime]) for call in calls]

    monkeypatch.setattr(runtime_selection, "measure_interleaved_latencies", measure_latencies)
    monkeypatch.setattr(runtime_selection, "RUNTIMES", {n: RUNTIMES[n] for n in milliseconds})


def test_int8_without_a_goal_quantizes_and_does_not_prune(case):
    result = prunus.compress(*case, precision="int8")
    before, after = result.report.before, result.report.after
    assert result.met and result.report.precision == "int8" and not result.kept
    assert after.params == before.params and after.bytes < 0.45 * before.bytes
    assert case[0][0].weight.dtype == torch.float32


@pytest.mark.parametrize(("onnx_ms", "expected"), [(1, "onnxruntime"), (4, "torch")])
def test_auto_selects_the_fastest_runtime(case, monkeypatch, tmp_path, onnx_ms, expected):
    set_latencies(monkeypatch, {"torch": 2, "onnxruntime": onnx_ms})
    result = prunus.compress(*case, macs=0.6, recover="refit", runtime="auto")
    result.save(tmp_path / "out")
    assert result.report.runtime == expected
    assert (tmp_path / "out/model.onnx").exists() == (expected == "onnxruntime")


def test_file_runtimes_share_one_trace_of_the_original(case, monkeypatch):
    set_latencies(monkeypatch, {"onnxruntime": 2, "openvino": 1})
    monkeypatch.setattr(torch.onnx, "export", export := Mock(wraps=torch.onnx.export))
    result = prunus.compress(*case, precision="int8", runtime="auto")
    assert result.met and (result.report.runtime, export.call_count) == ("openvino", 1)


def test_a_close_runtime_wins_if_it_is_faster_on_the_result(case, monkeypatch):
    set_latencies(monkeypatch, {"torch": 1, "onnxruntime": 1.1})
    monkeypatch.setattr(deployer, "find_fastest", lambda candidates, *_: len(candidates) - 1)
    report = prunus.compress(*case, macs=0.6, recover="refit", runtime="auto").report
    expected = prunus.compress(*case, macs=0.6, recover="refit", runtime="onnxruntime").report
    assert (report.runtime, report.before.bytes) == ("onnxruntime", expected.before.bytes)


def test_auto_leaves_out_a_runtime_that_cannot_export(case, monkeypatch):
    def reject_model(*_, **__):
        raise prunus.PrunusError("The model branches on its data.")

    set_latencies(monkeypatch, {"torch": 2, "onnxruntime": 1})
    monkeypatch.setattr(type(RUNTIMES["onnxruntime"]), "export_model", reject_model)
    assert prunus.compress(*case, precision="int8", runtime="auto").report.runtime == "torch"


def test_static_shapes_reach_the_saved_file(case, tmp_path):
    options = {"macs": 0.6, "recover": "refit", "runtime": "onnxruntime"}
    prunus.compress(*case, static_shapes=True, **options).save(tmp_path / "out")
    session = onnxruntime.InferenceSession(tmp_path / "out/model.onnx")
    assert session.get_inputs()[0].shape == [1, 64]
