"""The export of the original, and the choice of runtime for `runtime="auto"`."""

import logging
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from prunus.config.compression import AUTO_RUNTIME, CompressionConfig
from prunus.context.deployer import OriginalExport
from prunus.context.splits import DataSplits
from prunus.context.time_budget import TimeBudget
from prunus.errors import PrunusError
from prunus.execution.journal import sync_clock
from prunus.execution.progress import track_stage
from prunus.measure.latency import measure_interleaved_latencies
from prunus.runtimes.deployed import DeployedModel
from prunus.runtimes.generation_request import create_timed_call, find_generation_request
from prunus.runtimes.interface import MAX_CALIBRATION_SAMPLES, Runtime
from prunus.runtimes.mixed_precision import deploy_trial
from prunus.runtimes.registry import RUNTIMES, get_runtime

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _SelectionConfig:
    int8_time_fraction: float = 0.008  # for one pass over the int8 calibration samples
    min_int8_sample_count: int = 32
    # Pruning can reverse the order of two runtimes that are this close on the original.
    max_latency_ratio: float = 1.2


_CONFIG = _SelectionConfig()


def check_runtime(name: str) -> None:
    """Raise a `PrunusError` if the runtime `name` is unknown or not installed."""
    if name != AUTO_RUNTIME:
        get_runtime(name).check_available()


@track_stage("Exporting")
def export_original(
    model: nn.Module, splits: DataSplits, config: CompressionConfig, time_budget: TimeBudget
) -> list[OriginalExport]:
    """Return `model` in each runtime that may serve the result. The search uses the first.

    For "auto", those are the fastest runtime at the job's precision and any that come close.
    """

    traces: dict[int, Any] = {}

    def export_to(runtime: Runtime) -> OriginalExport:
        start = sync_clock()
        count = (
            0 if runtime.is_eager else time_budget.estimate_sample_count(_CONFIG.int8_time_fraction)
        )
        count = int(min(max(count, _CONFIG.min_int8_sample_count), MAX_CALIBRATION_SAMPLES))
        exported = runtime.export_model(
            model,
            splits.example,
            splits.train,
            config.threads,
            sample_count=count,
            static_shapes=config.static_shapes,
            traces=traces,
        )
        return OriginalExport(runtime, exported, sync_clock() - start, count)

    if request := find_generation_request(model, splits.example):
        replace(request, new_token_count=1).call_model(model)  # fails now, not in the last timing
    if config.runtime != AUTO_RUNTIME:
        return [export_to(get_runtime(config.runtime))]
    trials: list[tuple[OriginalExport, DeployedModel]] = []
    for runtime in RUNTIMES.values():
        try:
            runtime.check_available()
            export = export_to(runtime)
            if config.precision not in ("int8", "int4"):
                trials.append((export, export.exported.float_model))
            if config.quantizes:
                precision = "int4" if config.precision == "int4" else "int8"
                trials.append((export, deploy_trial(export.exported, precision=precision)))
        except PrunusError as error:
            logger.info("The runtime %s is left out: %s", runtime.name, error)
    traces.clear()
    # A result's export has no trace to share.
    seconds = max(export.seconds for export, _ in trials)
    calls = [create_timed_call(deployed, splits.example) for _, deployed in trials]
    latencies = measure_interleaved_latencies(calls, threads=config.threads, seconds=2)
    best_ms: dict[OriginalExport, float] = {}
    for (export, _), latency in sorted(
        zip(trials, latencies, strict=True), key=lambda p: p[1].median_ms
    ):
        best_ms.setdefault(export, latency.median_ms)
    logger.info(
        "The original takes %s.",
        ", ".join(f"{ms:.3g} ms in {e.runtime.name}" for e, ms in best_ms.items()),
    )
    max_ms = _CONFIG.max_latency_ratio * min(best_ms.values())
    close = [
        export if export.runtime.is_eager else replace(export, seconds=seconds)
        for export, ms in best_ms.items()
        if ms <= max_ms
    ]
    # These goals are met by a search in one runtime, and need not hold in another.
    return close[:1] if config.goals.speedup or config.goals.size else close
