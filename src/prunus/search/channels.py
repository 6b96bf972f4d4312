"""Removal of scored channels towards the goals on MACs, parameters, size and speedup."""

import copy
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from torch import nn

from prunus.allocation.budget import Budget, build_budgets, select_by_score
from prunus.calibration.statistics import Statistics
from prunus.context.context import Context
from prunus.data.batch import Batch, take_samples
from prunus.search.file_size import estimate_size_limit, needs_size_correction
from prunus.search.speed import measure_speedup
from prunus.structure.costs import Cost
from prunus.structure.coupling import get_weight_owner
from prunus.structure.groups import Selection
from prunus.structure.model_structure import Structure
from prunus.structure.pruning import CompressedModel
from prunus.structure.restriction import restrict_structure
from prunus.transforms.structured import analyze_structure, apply_selection, refit_pruned


@dataclass(frozen=True)
class _ChannelConfig:
    speedup_margin: float = 1.05  # for the noise of the final timing
    max_macs_fraction: float = 0.9  # kept by a round that follows a missed speedup
    refit_sample_count: int = 512
    # One pass over a refit's samples takes at most this fraction of the remaining time.
    refit_time_fraction: float = 0.06
    refit_only_time_fraction: float = 0.15  # if no training follows


_CONFIG = _ChannelConfig()


def count_units(structure: Structure) -> int:
    """Return the number of prunable units in `structure`."""
    return sum(group.unit_count for group in structure.groups)


def compute_unit_costs(context: Context, structure: Structure) -> np.ndarray:
    """Return for each group the fraction of the limited costs that one of its units has.

    The costs are those that the goals limit. MACs stand for latency, and for no goal.
    """
    costs: list[Cost] = [b.cost for b in build_budgets(context.limits.values, structure)]
    if not costs or context.config.goals.speedup is not None:
        costs.append(structure.macs)
    sizes = np.array(structure.units.sizes)
    fractions = [c.compute_gradient(sizes, c.amounts) / max(c.amounts.sum(), 1) for c in costs]
    return np.maximum(np.mean(fractions, axis=0), 1e-30)


class ChannelPruner:
    """Prunes in rounds. Each group keeps the fraction `floor` of its size in the first round.

    A refit draws from `batches`.
    """

    def __init__(self, context: Context, floor: float) -> None:
        self.context, self.floor = context, floor
        self.batches: Sequence[Batch] = context.splits.train
        self._last_step: tuple[Structure, Selection, nn.Module] | None = None
        self._initial_sizes: dict[str, int] = {}
        self._invalid_groups: set[str] = set()  # their pruning failed validation
        self._latency_excess = 0.0
        self._limits = dict(context.limits.values)

    def get_structure(self, compressed: CompressedModel) -> Structure:
        """Return the structure of `compressed`, which is analyzed unless it is the last result.

        In that case it is derived from the previous structure, which becomes invalid.
        """
        step, self._last_step = self._last_step, None
        if step and step[2] is compressed.model:
            return restrict_structure(*step)
        return analyze_structure(self.context, compressed)

    def compute_excess(self, compressed: CompressedModel) -> float:
        """Return the factor by which `compressed` exceeds the goals; infinite if none is set."""
        context, goals = self.context, self.context.config.goals
        if not goals.structural:
            return math.inf
        if goals.speedup is not None:
            speedup = measure_speedup(context, compressed)
            self._latency_excess = _CONFIG.speedup_margin * goals.speedup / speedup
        if goals.size and needs_size_correction(context):
            self._limits["size"] = estimate_size_limit(context, compressed, goals.size)
        excess = context.limits.compute_excess(compressed.model, self._limits)
        return max(excess, self._latency_excess)

    def compute_min_counts(self, structure: Structure) -> list[int]:
        """Return the number of units that each group of `structure` must keep."""
        min_counts = []
        for group in structure.groups:
            size = self._initial_sizes.setdefault(group.name, group.unit_count)
            fraction = 1 if group.name in self._invalid_groups else self.floor
            min_counts.append(min(max(1, math.ceil(fraction * size - 1e-9)), group.unit_count))
        return min_counts

    def remove_lowest(
        self,
        compressed: CompressedModel,
        structure: Structure,
        scores: Sequence[np.ndarray],
        ratio: float,
        cap: float = 1.0,
    ) -> CompressedModel | None:
        """Return a copy without the fraction `ratio` of all units with the lowest `scores`.

        Fewer units are removed if that meets the goals, or if a group would lose more than the
        fraction `cap` of its units.
        """
        budgets = build_budgets(self._limits, structure)
        if self._latency_excess > 1:
            # An estimate from the last timing, which the next round's timing corrects.
            fraction = min(_CONFIG.max_macs_fraction, self._latency_excess**-2)
            budgets.append(Budget(structure.macs, fraction * structure.macs.amounts.sum()))
        min_counts = self.compute_min_counts(structure)
        max_removed = max(1, round(ratio * count_units(structure)))
        lowest = select_by_score(
            structure, scores, [], max_removed=max_removed, min_counts=min_counts
        )
        min_counts = [
            max(len(kept), math.floor((1 - cap) * size + 1e-9))
            for kept, size in zip(lowest.kept, structure.units.sizes, strict=True)
        ]
        selection = select_by_score(structure, scores, budgets, min_counts=min_counts)
        return self.prune_model(compressed, structure, selection)

    def prune_model(
        self,
        compressed: CompressedModel,
        structure: Structure,
        selection: Selection,
        *,
        refit: bool = True,
        is_frozen: Callable[[CompressedModel, str], bool] | None = None,
    ) -> CompressedModel | None:
        """Return a copy of `compressed` after `selection`, or None if that removes nothing.

        With `refit`, it is refitted unless `recover` names another kind of recovery. The refit
        skips each module for which `is_frozen(pruned model, module name)` is true.
        """
        if sum(map(len, selection.kept)) == count_units(structure):
            return None
        context, train = self.context, self.batches
        pruned, selection, errors = apply_selection(context, structure, selection)
        self._invalid_groups |= {structure.groups[i].name for i in errors if isinstance(i, int)}
        if refit and context.config.recover in (None, "refit"):
            generator = random.Random(context.config.seed + len(context.record.history))
            time_fraction = (
                _CONFIG.refit_time_fraction
                if context.config.trains
                else _CONFIG.refit_only_time_fraction
            )
            affordable = context.time_budget.estimate_sample_count(time_fraction, context.autocast)
            sample_count = min(_CONFIG.refit_sample_count, affordable)
            batches = take_samples(generator.sample(train, len(train)), sample_count)
            scope = _omit_layers(structure, partial(is_frozen, pruned)) if is_frozen else structure
            refit_pruned(context, pruned, scope, selection, Statistics(), batches)
        self._last_step = structure, selection, pruned.model
        return compressed.compose_with(pruned)


def _omit_layers(structure: Structure, is_omitted: Callable[[str], bool]) -> Structure:
    """Return `structure`, for a refit only, without the layers whose module `is_omitted`."""
    wiring = copy.copy(structure.coupling.wiring)
    wiring.products = [
        (step, product)
        for step, product in wiring.products
        if not is_omitted(get_weight_owner(step, product.weight))
    ]
    layers = tuple(layer for layer in structure.layers if not is_omitted(layer.module))
    return replace(structure, coupling=replace(structure.coupling, wiring=wiring), layers=layers)
