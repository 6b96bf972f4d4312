from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from long_jobs import run_compression
from method_contexts import Attention, get_trained_model

import prunus
from prunus.calibration import collection
from prunus.data import batch_store
from prunus.execution.offload import OffloadedValue, OffloadFile
from prunus.pipeline import memory

DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.bool])
TENSORS = st.builds(
    lambda shape, dtype, seed: (
        torch.randint(5, shape, generator=torch.Generator().manual_seed(seed))
        .to(dtype)
        .permute(list(reversed(range(len(shape)))))
    ),
    st.lists(st.integers(0, 3), max_size=3),
    DTYPES,
    st.integers(0, 99),
)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.tuples(TENSORS, st.booleans()), max_size=12))
def test_offloaded_values_round_trip_while_file_space_is_reused(items):
    offload_file, retained = OffloadFile(), []
    for tensor, is_retained in items:
        offloaded = OffloadedValue({"x": (tensor, 3)}, offload_file)
        retained += [(tensor, offloaded)] * is_retained
    for tensor, offloaded in retained:
        torch.testing.assert_close(offloaded.read_value(), {"x": (tensor, 3)}, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["auto", "sparse"])
def test_offloading_does_not_change_result(name, monkeypatch):
    expected, reads, get = run_compression(name, steps=10), [], OffloadFile.load_tensor
    monkeypatch.setattr(
        OffloadFile, "load_tensor", lambda *args: reads.append(args[1].shape) or get(*args)
    )
    monkeypatch.setattr(batch_store, "MAX_RESIDENT_BYTES", 0)
    monkeypatch.setattr(collection, "MAX_GRAM_BYTES", 0)
    weights = run_compression(name, steps=10).model.state_dict()
    torch.testing.assert_close(weights, expected.model.state_dict(), rtol=0, atol=0)
    assert (64, 64) in reads
    assert bool({(12, 12), (40, 40)} & set(reads)) == (name == "auto")  # only auto has covariances


def test_insufficient_memory_error_includes_estimate(monkeypatch):
    monkeypatch.setattr(memory, "measure_free_bytes", lambda device: 1000)
    with pytest.raises(prunus.PrunusError, match=r"needs about [\d.]+ GB more memory"):
        run_compression("refit")


def test_the_default_refits_if_only_training_does_not_fit(monkeypatch):
    free_bytes = memory.estimate_required_bytes(get_trained_model(Attention)[0], trains=False)
    monkeypatch.setattr(memory, "measure_free_bytes", lambda device: free_bytes)
    monkeypatch.setattr(
        memory, "estimate_required_bytes", lambda model, trains: free_bytes + trains
    )
    report = run_compression("refit", recover=None, steps=None).report
    assert report.settings["recover"] == "refit"
    assert any("not trained" in note for note in report.notes)
    with pytest.raises(prunus.PrunusError, match='recover="refit" needs less'):
        run_compression("refit", recover="distill")


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/", {"memory.max": 2**32}),
        ("0::/job/step", {"job/memory.max": 2**32, "job/step/memory.max": "max"}),
        ("5:cpu:/\n4:memory:/docker/id", {"memory/memory.limit_in_bytes": 2**32}),
        ("4:memory:/job", {"memory/job/memory.limit_in_bytes": 2**32}),
    ],
)
def test_cgroup_limits_bound_the_free_memory(monkeypatch, tmp_path, membership, limits):
    for name, text in {"cgroup": membership, **limits}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "_CGROUP_MEMBERSHIP", tmp_path / "cgroup")
    process = SimpleNamespace(memory_info=lambda: SimpleNamespace(rss=2**32 - 1000))
    monkeypatch.setattr(memory.psutil, "Process", lambda: process)
    assert memory.measure_free_bytes(torch.device("cpu")) == 1000
