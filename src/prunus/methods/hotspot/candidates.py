"""Candidates in which only the screened modules are pruned and quantized."""

import bisect
import math
from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np
from scipy.optimize import isotonic_regression

from prunus.allocation.budget import build_budgets, select_by_score
from prunus.context.record import TIME_BUDGET_OBSTACLE
from prunus.methods.hotspot.ranking import UnitRanker
from prunus.methods.hotspot.training import is_frozen, is_inside_scope
from prunus.quantization.int8 import find_quantizable_layers, quantize_modules
from prunus.search.channels import ChannelPruner, count_units
from prunus.structure.edits import copy_model
from prunus.structure.groups import Selection
from prunus.structure.model_structure import Structure
from prunus.structure.pruning import CompressedModel
from prunus.transforms.importance import get_producers

MAX_LEVEL = 16
_WIDTH_MULTIPLE = 16  # a width between multiples of this can be slower than the unpruned one


class HotspotCandidates:
    """Compresses `modules` of `dense`, from level 0 (unpruned) to `MAX_LEVEL` (goal or floor).

    `ranker` orders the units. Without one, nothing is pruned.
    """

    def __init__(
        self,
        pruner: ChannelPruner,
        dense: CompressedModel,
        ranker: UnitRanker | None,
        modules: Sequence[str],
        *,
        quantize: bool,
    ) -> None:
        self._pruner, self._dense, self._ranker = pruner, dense, ranker
        self.modules, self.quantize = modules, quantize
        self._has_speedup = pruner.context.config.goals.speedup is not None

    def prune_to(self, level: int, *, refit: bool = True) -> CompressedModel:
        """Return the model pruned to `level`, with a `refit` if `recover` allows."""
        if self._ranker is None or not level:
            return self._dense
        structure = self._ranker.structure
        min_counts = self._compute_min_counts(structure)
        if min_counts == structure.units.sizes:
            return self._dense
        limits = {} if self._has_speedup else self._pruner.context.limits.values
        smallest = select_by_score(
            structure, self._scores, build_budgets(limits, structure), min_counts=min_counts
        )
        max_removed = (count_units(structure) - sum(map(len, smallest.kept))) * level // MAX_LEVEL
        positions = select_by_score(
            structure, self._scores, [], max_removed=max_removed, min_counts=min_counts
        )
        kept = []
        for (order, _), part in zip(self._ranker.rankings, positions.kept, strict=True):
            count = len(part)
            if count < len(order):
                count -= count % self._get_multiple(len(order))
            kept.append(np.sort(order[len(order) - count :]))
        selection = Selection(tuple(kept))
        pruned = self._pruner.prune_model(
            self._dense,
            structure,
            selection,
            refit=refit,
            is_frozen=partial(is_frozen, set(self.modules)),
        )
        return pruned or self._dense

    @cached_property
    def _scores(self) -> list[np.ndarray]:
        """Each group's scores in removal order: ascending, and equal within a multiple."""
        assert self._ranker
        scores = []
        for _, values in self._ranker.rankings:
            bins = np.arange(len(values))[::-1] // self._get_multiple(len(values))
            means = np.bincount(bins, values) / np.bincount(bins)
            scores.append(isotonic_regression(means, increasing=False).x[bins])
        return scores

    def _get_multiple(self, size: int) -> int:
        return _WIDTH_MULTIPLE if self._has_speedup and size >= 4 * _WIDTH_MULTIPLE else 1

    def _compute_min_counts(self, structure: Structure) -> list[int]:
        """Return each group's floor, or its size if a layer that produces it was not screened."""
        modules, min_counts = set(self.modules), []
        floors = self._pruner.compute_min_counts(structure)
        for group, floor in zip(structure.groups, floors, strict=True):
            size, multiple = group.unit_count, self._get_multiple(group.unit_count)
            is_screened = all(is_inside_scope(m.tensor, modules) for m in get_producers(group))
            rounded_floor = math.ceil(floor / multiple) * multiple
            min_counts.append(min(size, rounded_floor) if is_screened else size)
        return min_counts

    def apply_quantization(self, pruned: CompressedModel) -> CompressedModel:
        """Return `pruned` with the screened modules in int8, if the method quantizes."""
        if not self.quantize:
            return pruned
        layers = find_quantizable_layers(pruned.model, self.modules)
        return CompressedModel(
            quantize_modules(copy_model(pruned.model), self.modules), pruned.kept, layers
        )

    def find_min_level(self) -> int | None:
        """Return the lowest level that meets the goals, or None. Timing is kept to a minimum."""
        context, goals = self._pruner.context, self._pruner.context.config.goals

        def build_trial(level: int) -> CompressedModel:
            return self.apply_quantization(self.prune_to(level, refit=False))

        def meets_limits(level: int) -> bool:
            return context.limits.compute_excess(build_trial(level).model) <= 1

        def meets_speedup(level: int) -> bool:
            if context.time_budget.sync_expires_within():
                context.record.obstacle = TIME_BUDGET_OBSTACLE
                return level == MAX_LEVEL
            return self._pruner.compute_excess(build_trial(level)) <= 1

        if not goals.to_dict():
            return 0  # the job only quantizes
        if not meets_limits(MAX_LEVEL):
            return None
        # The budgets predict neither latency nor the bytes that int8 saves.
        if not (goals.speedup or (goals.size and self.quantize)):
            return MAX_LEVEL
        level = bisect.bisect_left(range(MAX_LEVEL), True, key=meets_limits)
        if not goals.speedup or meets_speedup(level):
            return level
        if level == MAX_LEVEL or not self._ranker or not meets_speedup(MAX_LEVEL):
            return None
        return bisect.bisect_left(range(MAX_LEVEL), True, level + 1, key=meets_speedup)
