"""Latency of whole calls and of individual modules."""

import json
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any, Self

import torch
from pydantic import NonNegativeFloat, TypeAdapter, ValidationError
from torch import nn

from prunus.data.batch import Batch
from prunus.errors import PrunusError, summarize_error
from prunus.execution.journal import record_observation
from prunus.execution.progress import track_stage
from prunus.measure.machine import find_active_devices


@dataclass(frozen=True)
class TimingConfig:
    """Repetition limits. A burst is a run of consecutive calls that yields one sample."""

    burst_seconds: float = 0.03
    max_burst_calls: int = 9
    min_rounds: int = 5
    min_slow_rounds: int = 3  # applies once the calls have taken `slow_seconds`
    slow_seconds: float = 8.0
    min_converged_rounds: int = 15
    max_rounds: int = 60
    converged_relative_width: float = 0.02  # of the confidence interval, relative to the median
    profile_seconds: float = 0.5
    min_profile_runs: int = 3
    max_profile_runs: int = 15


_CONFIG = TimingConfig()


@dataclass(frozen=True)
class Latency:
    """The median duration of a call, with the 95% confidence interval of that median."""

    median_ms: float
    low_ms: float
    high_ms: float


@contextmanager
def use_thread_count(threads: int | None) -> Iterator[None]:
    """Set PyTorch's thread count to `threads` within the context, unless it is None."""
    previous_count = torch.get_num_threads()
    if threads is not None and threads != previous_count:
        torch.set_num_threads(threads)
    try:
        yield
    finally:
        if torch.get_num_threads() != previous_count:
            torch.set_num_threads(previous_count)


@track_stage("Timing")
def measure_interleaved_latencies(
    calls: Sequence[Callable[[], Any]], *, threads: int | None = None, seconds: float = 2.0
) -> list[Latency]:
    """Return the latency of each of `calls`, run on `threads` threads without gradients.

    The calls run in short bursts in rotating order, so background load affects them equally. The
    median of a burst is one sample, which excludes the cache misses of its first call. Sampling
    stops after about `seconds` or when the medians converge, but not before a few rounds.
    """
    samples_ms = record_observation("timing", partial(_collect_samples, calls, threads, seconds))
    return [summarize_samples(samples) for samples in samples_ms]


def _collect_samples(
    calls: Sequence[Callable[[], Any]], threads: int | None, seconds: float
) -> list[list[float]]:
    samples_ms: list[list[float]] = [[] for _ in calls]
    devices = find_active_devices()
    with use_thread_count(threads), torch.no_grad():
        for call in calls:  # warm-up
            _time_burst(call, devices)
        start = perf_counter()
        for round_count in range(1, _CONFIG.max_rounds + 1):
            for offset in range(len(calls)):
                index = (round_count + offset) % len(calls)
                samples_ms[index].append(_time_burst(calls[index], devices))
            elapsed = perf_counter() - start
            is_slow = elapsed > _CONFIG.slow_seconds
            min_rounds = _CONFIG.min_slow_rounds if is_slow else _CONFIG.min_rounds
            if round_count >= min_rounds and elapsed > seconds:
                break
            if round_count >= _CONFIG.min_converged_rounds and all(map(_has_converged, samples_ms)):
                break
    return samples_ms


def summarize_samples(samples_ms: Sequence[float]) -> Latency:
    """Return the median of `samples_ms`, bounded by the order statistics n/2 ± 0.98 √n."""
    ordered, sample_count = sorted(samples_ms), len(samples_ms)
    low_index = max(0, math.floor(sample_count / 2 - 0.98 * math.sqrt(sample_count)) - 1)
    return Latency(median(ordered), ordered[low_index], ordered[-1 - low_index])


def _has_converged(samples_ms: Sequence[float]) -> bool:
    latency = summarize_samples(samples_ms)
    return latency.high_ms - latency.low_ms <= _CONFIG.converged_relative_width * latency.median_ms


def _time_burst(call: Callable[[], Any], devices: Sequence[torch.device]) -> float:
    """Return the median milliseconds of consecutive runs of `call`."""
    durations: list[float] = []
    while len(durations) < _CONFIG.max_burst_calls and sum(durations) < _CONFIG.burst_seconds:
        durations.append(_time_call(call, devices))
    return 1000 * median(durations)


def measure_seconds(call: Callable[[], Any]) -> float:
    """Return the seconds that one run of `call` takes, including its accelerator kernels."""
    return _time_call(call, find_active_devices())


def _time_call(call: Callable[[], Any], devices: Sequence[torch.device]) -> float:
    start = _read_synchronized_clock(devices)
    call()
    return _read_synchronized_clock(devices) - start


def _read_synchronized_clock(devices: Sequence[torch.device]) -> float:
    for device in devices:
        torch.accelerator.synchronize(device)
    return perf_counter()


class Profiler:
    """Times the modules of `model` during its calls, and removes its hooks on exit.

        with Profiler(model) as profiler:
            serve(model)
        profiler.save("profile.json")

    `names` defaults to every module. A module's time includes that of its children.
    """

    def __init__(self, model: nn.Module, names: Iterable[str] | None = None) -> None:
        modules = dict(model.named_modules(remove_duplicate=False))
        self._names = [name for name in modules if name] if names is None else list(names)
        if unknown_names := [name for name in self._names if name not in modules]:
            raise PrunusError(f"names: the model has no module named {unknown_names[0]!r}.")
        self._modules = {name: modules[name] for name in ["", *self._names]}
        self._seconds = dict.fromkeys(self._modules, 0.0)
        self._start_times: dict[tuple[int, str], list[float]] = {}
        self._lock = threading.Lock()
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []
        self._devices: list[torch.device] = []
        self.calls = 0

    def __enter__(self) -> Self:
        self._devices = find_active_devices()
        for name, module in self._modules.items():
            self._hooks += [
                module.register_forward_pre_hook(partial(self._start_timer, name)),
                module.register_forward_hook(partial(self._stop_timer, name), always_call=True),
            ]
        return self

    def __exit__(self, *_: object) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    @property
    def times(self) -> dict[str, float]:
        """The mean milliseconds of each module per call of the model."""
        return {name: 1000 * self._seconds[name] / max(self.calls, 1) for name in self._names}

    def save(self, path: str | Path) -> None:
        """Write `times` to `path` as JSON."""
        Path(path).write_text(json.dumps(self.times, indent=1), encoding="utf-8")

    @staticmethod
    def load(path: str | Path) -> dict[str, float]:
        """Return the `times` of the profile saved at `path`."""
        try:
            return TypeAdapter(dict[str, NonNegativeFloat]).validate_json(Path(path).read_bytes())
        except (OSError, ValidationError) as error:
            raise PrunusError(
                f"{path} is not a saved profile ({summarize_error(error)})."
            ) from error

    def _start_timer(self, name: str, *_: Any) -> None:
        start_times = self._start_times.setdefault((threading.get_ident(), name), [])
        start_times.append(_read_synchronized_clock(self._devices))

    def _stop_timer(self, name: str, *_: Any) -> None:
        end, key = _read_synchronized_clock(self._devices), (threading.get_ident(), name)
        start_times = self._start_times.get(key)
        if not start_times:  # the call began before the hooks were registered
            return
        start = start_times.pop()
        if not start_times:  # only the outermost call of a recursive module counts
            del self._start_times[key]
            with self._lock:
                self._seconds[name] += end - start
                self.calls += name == ""


def measure_module_latencies(
    model: nn.Module, example: Batch, names: Iterable[str], *, threads: int | None = None
) -> dict[str, float]:
    """Return the median milliseconds on `example` of each module of `model` in `names`."""
    return record_observation(
        "profile", partial(_profile_modules, model, example, list(names), threads)
    )


def _profile_modules(
    model: nn.Module, example: Batch, names: list[str], threads: int | None
) -> dict[str, float]:
    profiles: list[dict[str, float]] = []
    elapsed_seconds = 0.0
    with use_thread_count(threads), torch.no_grad():
        example.call_model(model)  # warm-up
        while len(profiles) < _CONFIG.min_profile_runs or (
            len(profiles) < _CONFIG.max_profile_runs and elapsed_seconds < _CONFIG.profile_seconds
        ):
            with Profiler(model, names) as profiler:
                elapsed_seconds += measure_seconds(partial(example.call_model, model))
            profiles.append(profiler.times)
    return {name: median(profile[name] for profile in profiles) for name in names}
