"""Variants of the original: its weights, run on fewer pixels or tokens."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from torch import nn

from prunus.context.calibration_splits import draw_by_token
from prunus.context.context import Context
from prunus.data.batch import Batch
from prunus.execution.journal import record_observation
from prunus.measure.macs import count_macs
from prunus.search.speed import measure_unpruned_speedup
from prunus.search.training_schedule import estimate_training_gain
from prunus.structure.edits import Edits, create_edited_copy
from prunus.transforms.variant_error import VariantErrorEstimator

logger = logging.getLogger(__name__)

# Maps a model, its training batches and the example to alternative edits, by descending cost.
EditFinder = Callable[[nn.Module, Sequence[Batch], Batch], Sequence[Edits]]


@dataclass(frozen=True)
class _VariantConfig:
    # The samples that errors are measured on: one pass takes this fraction of the remaining time.
    time_fraction: float = 0.012
    min_sample_count: int = 64
    max_sample_count: int = 384


_CONFIG = _VariantConfig()


@dataclass(frozen=True)
class VariantFinders:
    """The sources of edits that keep the outputs (`exact`), and of those that approximate them."""

    exact: Sequence[EditFinder] = ()
    approximate: Sequence[EditFinder] = ()


@dataclass(frozen=True, eq=False)
class Variant:
    """A model that shares the original's weights, and its MACs relative to the exact variant's."""

    model: nn.Module
    macs_fraction: float = 1.0


class VariantSet:
    """The variants that `finders` allow. Each measurement is made once, on first use.

    `exact` has every exact edit. Each of `series` adds one finder's edits, by descending cost.
    """

    def __init__(self, context: Context, finders: VariantFinders) -> None:
        self.context = context
        model, train, example = context.model, context.splits.train, context.splits.example
        for find_edits in finders.exact:
            for edits in find_edits(model, train, example)[-1:]:
                model = create_edited_copy(model, edits, share_weights=True)
        self.exact = Variant(model)
        self.series: list[list[Variant]] = []
        for find_edits in finders.approximate:
            if options := find_edits(context.model, train, example):
                macs = max(count_macs(model, example), 1)
                models = (create_edited_copy(model, each, share_weights=True) for each in options)
                self.series.append([Variant(m, count_macs(m, example) / macs) for m in models])
        self._errors: dict[Variant, float] = {self.exact: 0.0}
        self._speedups: dict[Variant, float] = {}

    def select_variant(self, estimate_pruning_error: Callable[[Variant], float]) -> Variant:
        """Return the variant with the least sum of its own error and `estimate_pruning_error`.

        Distillation from the variant reduces only the second, so that is divided by its gain.
        """
        if not self.series:
            return self.exact
        best_error = estimate_pruning_error(self.exact)  # calibrates, which uses training time
        gain = estimate_training_gain(self.context)
        best, best_error = self.exact, best_error / gain
        for variants in self.series:
            for variant in variants:
                # Errors grow along a series, so no later variant can win either.
                if best_error == 0 or self._measure_error(variant) >= best_error:
                    break
                errors = self._errors[variant], estimate_pruning_error(variant) / gain
                logger.debug("At %.2f of the MACs: errors %s", variant.macs_fraction, errors)
                if sum(errors) < best_error:
                    best, best_error = variant, sum(errors)
                if errors[1] == 0:  # this variant meets the goals without pruning
                    break
        return best

    def measure_speedup(self, variant: Variant) -> float:
        """Return the speedup of `variant` over the original, in the job's runtime and precision."""
        if variant not in self._speedups:
            self._speedups[variant] = measure_unpruned_speedup(self.context, variant.model)
        return self._speedups[variant]

    def estimate_latency_fraction(self, variant: Variant) -> float:
        """Return the latency of `variant` relative to the exact variant's.

        A timing needs an export, so only the ends of a series are timed. The first includes the
        edit's overhead, and the variants between them are interpolated by their MACs.
        """
        if variant is self.exact:
            return 1.0
        variants = next(variants for variants in self.series if variant in variants)
        ends, speedup = (variants[-1], variants[0]), self.measure_speedup(self.exact)
        latencies = [speedup / self.measure_speedup(end) for end in ends]
        return float(np.interp(variant.macs_fraction, [e.macs_fraction for e in ends], latencies))

    def _measure_error(self, variant: Variant) -> float:
        if variant not in self._errors:
            measure = partial(self._error_estimator.measure_error, variant.model)
            self._errors[variant] = record_observation("variant-error", measure)
        return self._errors[variant]

    @cached_property
    def _error_estimator(self) -> VariantErrorEstimator:
        context = self.context
        count = context.time_budget.estimate_sample_count(_CONFIG.time_fraction, context.autocast)
        count = min(max(count, _CONFIG.min_sample_count), _CONFIG.max_sample_count)
        (batches,) = draw_by_token(context.splits.train, [count])
        return VariantErrorEstimator(
            context.task,
            self.exact.model,
            batches,
            context.get_augmentation(),
            context.autocast,
            context.config.seed,
        )
