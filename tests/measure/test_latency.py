from types import SimpleNamespace

import pytest
import torch
from torch import nn

from prunus import PrunusError
from prunus.data.batch import Batch
from prunus.measure import latency
from prunus.measure.latency import (
    Latency,
    Profiler,
    TimingConfig,
    measure_interleaved_latencies,
    measure_module_latencies,
    measure_seconds,
    summarize_samples,
)
from prunus.measure.machine import describe_hardware


class Delay(nn.Module):
    def __init__(self, clock, milliseconds):
        super().__init__()
        self.clock, self.milliseconds = clock, milliseconds

    def forward(self, x=None):
        self.clock.seconds += self.milliseconds / 1000
        return x


@pytest.fixture
def clock(monkeypatch):
    """A manually advanced clock, with the default repetition limits."""
    clock = SimpleNamespace(seconds=1.0)
    monkeypatch.setattr(latency, "perf_counter", lambda: clock.seconds)
    monkeypatch.setattr(latency, "_CONFIG", TimingConfig())
    return clock


def test_interleaving_preserves_ratio_under_increasing_load(clock):
    def advance_clock(milliseconds):
        clock.seconds += milliseconds / 1000 * clock.seconds

    slow, fast = measure_interleaved_latencies(
        [lambda: advance_clock(2), lambda: advance_clock(1)], seconds=1
    )
    assert slow.median_ms / fast.median_ms == pytest.approx(2, rel=0.05)


def test_thread_count_is_restored():
    thread_count, observed_counts = torch.get_num_threads(), set()
    measure_interleaved_latencies(
        [lambda: observed_counts.add(torch.get_num_threads())], threads=thread_count + 1
    )
    assert (observed_counts, torch.get_num_threads()) == ({thread_count + 1}, thread_count)


def test_interval_of_100_samples_spans_40th_to_61st():
    assert summarize_samples(range(1, 101)) == Latency(50.5, 40, 61)


@pytest.mark.parametrize(
    "device", [torch.device("cuda:1"), torch.device("xpu:2"), torch.device("mps:0")]
)
def test_timing_synchronizes_only_the_device_in_use(monkeypatch, clock, device):
    queue = SimpleNamespace(seconds=0.0)  # kernels that were launched but have not finished
    backend = SimpleNamespace(device_count=lambda: 1)
    if device.type != "mps":
        backend.device_count = lambda: 3
        backend.memory_reserved = lambda index: 1024 * (index == device.index)
        backend.get_device_name = str

    def synchronize_device(synchronized_device):
        assert synchronized_device == device
        clock.seconds, queue.seconds = clock.seconds + queue.seconds, 0.0

    monkeypatch.setattr(
        torch.accelerator, "current_accelerator", lambda **_: torch.device(device.type)
    )
    monkeypatch.setattr(torch.accelerator, "synchronize", synchronize_device)
    monkeypatch.setattr(torch, "get_device_module", lambda _: backend)
    kernel = Delay(queue, 5)
    kernel()  # earlier work must not be counted
    assert measure_seconds(kernel) == pytest.approx(0.005)
    assert measure_interleaved_latencies([kernel])[0].median_ms == pytest.approx(5)
    assert measure_module_latencies(nn.Sequential(kernel), Batch((0,)), ["0"]) == pytest.approx(
        {"0": 5}
    )
    assert describe_hardware().get("gpu") == (None if device.type == "mps" else str(device))


def test_profiler_reports_time_per_call_and_removes_hooks(tmp_path, clock):
    model = nn.Sequential(Delay(clock, 1), nn.Sequential(Delay(clock, 2), Delay(clock, 4)))
    with Profiler(model) as profiler:
        model(0), model(0)
    assert profiler.times == pytest.approx({"0": 1, "1": 6, "1.0": 2, "1.1": 4})
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    assert measure_module_latencies(model, Batch((0,)), ["1"]) == pytest.approx({"1": 6})
    profiler.save(tmp_path / "profile.json")
    assert Profiler.load(tmp_path / "profile.json") == profiler.times
    with pytest.raises(PrunusError, match="not a saved profile"):
        Profiler.load(tmp_path)
