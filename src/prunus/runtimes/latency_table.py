"""Layer latencies at candidate widths, cached on disk for each machine."""

import logging
import platform
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from platformdirs import user_cache_path
from pydantic import BaseModel, PositiveFloat, ValidationError

from prunus.execution.digest import compute_digest
from prunus.execution.journal import record_observation
from prunus.measure.latency import measure_seconds, use_thread_count
from prunus.measure.machine import describe_hardware, get_installed_versions
from prunus.runtimes.interface import Geometry, Probe
from prunus.runtimes.probes import ProbeBuilder

logger = logging.getLogger(__name__)

LayerWidths = tuple[int, int, int]  # inputs, outputs, groups


@dataclass(frozen=True)
class LatencyTableConfig:
    """Repetition limits, and the reference probe's speedup that invalidates a cached row."""

    row_seconds: float = 0.2
    reference_seconds: float = 0.02
    min_rounds: int = 3
    max_rounds: int = 30
    max_reference_speedup: float = 1.2


_CONFIG = LatencyTableConfig()


class _CachedRow(BaseModel):
    """A row, with the latency that its first probe had in isolation when it was measured."""

    latencies_ms: list[PositiveFloat]
    reference_ms: PositiveFloat


class LatencyTable:
    """Measures and caches rows: the latencies of one layer at several widths on `bench`."""

    def __init__(self, bench: ProbeBuilder) -> None:
        self.bench = bench
        cache_key = (platform.node(), describe_hardware(), get_installed_versions(), repr(bench))
        self._directory = user_cache_path("prunus") / "latency" / compute_digest(cache_key)
        self._rows: dict[str, list[float]] = {}

    def measure_layer(self, geometry: Geometry, widths: Sequence[LayerWidths]) -> list[float]:
        """Return the milliseconds of a layer with `geometry` at each of `widths`."""
        return self._get_row(
            [partial(self.bench.build_layer_probe, geometry, *width) for width in widths]
        )

    def measure_pointwise(self, sizes: Sequence[int]) -> list[float]:
        """Return the milliseconds of a pointwise operation at each element count in `sizes`."""
        return self._get_row([partial(self.bench.build_pointwise_probe, size) for size in sizes])

    def _get_row(self, probe_factories: Sequence[partial[Probe]]) -> list[float]:
        key = compute_digest([repr(factory.args) for factory in probe_factories])
        if key not in self._rows:
            load_row = partial(
                _load_or_measure_row, self._directory / f"{key}.json", probe_factories
            )
            with use_thread_count(self.bench.threads), torch.no_grad():
                self._rows[key] = record_observation("layer", load_row)
        return self._rows[key]


def _load_or_measure_row(path: Path, probe_factories: Sequence[Callable[[], Probe]]) -> list[float]:
    """Return the row cached at `path`, unless it is missing or was measured under load.

    Load can only increase a latency. A reference probe that is now faster therefore invalidates
    the row, a slower one does not, and the minimum of two measurements is the better estimate.
    """
    reference_probe = probe_factories[0]()
    time_reference = partial(_measure_min_latencies, [reference_probe], _CONFIG.reference_seconds)
    (reference_ms,) = time_reference()
    cached_row = None
    with suppress(OSError, ValidationError):  # a missing or corrupt row is measured again
        cached_row = _CachedRow.model_validate_json(path.read_bytes())
    if cached_row and cached_row.reference_ms <= _CONFIG.max_reference_speedup * reference_ms:
        return cached_row.latencies_ms

    probes = [reference_probe, *(factory() for factory in probe_factories[1:])]
    latencies_ms = _measure_min_latencies(probes, _CONFIG.row_seconds)
    # The maximum records load that overlapped either the start or the end of the measurement.
    reference_ms = max(reference_ms, *time_reference())
    if cached_row:
        logger.debug("Measured %s again: it was cached under load.", path.name)
        latencies_ms = list(map(min, latencies_ms, cached_row.latencies_ms))
    row = _CachedRow(latencies_ms=latencies_ms, reference_ms=reference_ms)
    with suppress(OSError):  # the cache directory may be read-only
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(row.model_dump_json(), encoding="utf-8")
    return latencies_ms


def _measure_min_latencies(probes: Sequence[Probe], seconds: float) -> list[float]:
    """Return the minimum milliseconds of each of `probes` over about `seconds`.

    Each probe runs once per round, so that it starts with cold caches, as it would in a model.
    """
    rounds: list[list[float]] = []
    while len(rounds) < _CONFIG.min_rounds or (
        len(rounds) < _CONFIG.max_rounds and sum(map(sum, rounds)) < seconds
    ):
        rounds.append([measure_seconds(probe.call) for probe in probes])
    return [
        1000 * min(durations) / probe.repeat_count
        for probe, *durations in zip(probes, *rounds, strict=True)
    ]
