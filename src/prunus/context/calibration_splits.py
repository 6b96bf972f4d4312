"""The training samples that each stage of one-shot pruning reads."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from prunus.config.compression import CompressionConfig
from prunus.data.batch import Batch, compute_mean_token_count


class _Stage(NamedTuple):
    fraction: float
    bfloat16_fraction: float
    min_sample_count: int


@dataclass(frozen=True)
class _SplitConfig:
    stages: tuple[_Stage, ...] = (
        _Stage(0.11, 0.3, 128),
        _Stage(0.05, 0.1, 96),
        _Stage(0.5, 0.6, 512),
    )
    base_sample_count: int = 2048  # what the fractions refer to, if training follows
    passes_per_sample: int = 4  # the cost of any stage, in forward passes
    # Up to this multiple, more refit samples gain more than the same time spent on training.
    max_refit_multiplier: float = 4.0
    search_time_fraction: float = 0.2
    training_time_fraction: float = 0.5
    refit_only_time_fraction: float = 0.85


_CONFIG = _SplitConfig()


@dataclass(frozen=True)
class CalibrationSplits:
    """The batches of each stage. They are disjoint if there are enough samples."""

    ranking: list[Batch]
    error_measurement: list[Batch]
    refit: list[Batch]
    refit_multiplier: float  # the refit's sample count, as a multiple of its default


def draw_calibration_splits(
    train: Sequence[Batch],
    config: CompressionConfig,
    estimate_sample_count: Callable[[float], float],
    *,
    bfloat16: bool = False,
) -> CalibrationSplits:
    """Return the batches of `train` for each stage, fewer if the time budget is short.

    `estimate_sample_count` maps a fraction of the remaining time to a number of forward passes.
    """
    available = sum(batch.size for batch in train)
    base_count = min(available, _CONFIG.base_sample_count) if config.trains else available
    counts = [
        min(available, max(min_count, base_count * (bfloat16_fraction if bfloat16 else fraction)))
        for fraction, bfloat16_fraction, min_count in _CONFIG.stages
    ]
    searches = config.goals.max_drop is not None
    if searches:
        time_fraction = _CONFIG.search_time_fraction
    elif config.trains:
        time_fraction = _CONFIG.training_time_fraction
    else:
        time_fraction = _CONFIG.refit_only_time_fraction
    affordable = estimate_sample_count(time_fraction) / _CONFIG.passes_per_sample
    scale, multiplier = min(1.0, affordable / sum(counts)), 1.0
    if config.trains and not searches and config.steps is None:
        surplus = max(min(affordable, available) - sum(counts), 0)
        multiplier = min(1 + surplus / counts[-1], _CONFIG.max_refit_multiplier)
    counts[-1] *= multiplier
    ranking, error_measurement, refit = draw_by_token(train, [scale * count for count in counts])
    return CalibrationSplits(ranking, error_measurement, refit, multiplier)


def draw_by_token(batches: Sequence[Batch], sample_counts: Sequence[float]) -> list[list[Batch]]:
    """Return a subset of the shuffled `batches` for each of `sample_counts`.

    Counts are in samples of the mean length, and every token is equally likely to be drawn.
    Drawing by sample could return only short texts from batches that are grouped by length.
    """
    lengths, typical_length = (
        [batch.mean_token_count for batch in batches],
        compute_mean_token_count(batches),
    )
    # Exponential arrival times, with the shuffled index as quantile and the length as rate.
    times = [-math.log1p(-(i + 0.5) / len(batches)) / length for i, length in enumerate(lengths)]
    order, subsets = sorted(range(len(batches)), key=times.__getitem__), []
    for remaining in sample_counts:
        count = 0
        while count < len(order) and (remaining > 0 or not count):
            remaining -= batches[order[count]].size * lengths[order[count]] / typical_length
            count += 1
        subsets.append([batches[index] for index in order[:count]])
        order = order[count:] + order[:count]
    return subsets
