"""The baseline: the same fraction of every group, by L1 norm (Li et al., arXiv:1608.08710)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from prunus.allocation.budget import Budget, select_by_score
from prunus.allocation.solver import ErrorCurve, ErrorCurves
from prunus.context.context import Context
from prunus.methods.interface import ALL_GOALS
from prunus.methods.uniform import compress_uniformly
from prunus.search.one_shot import compress_one_shot
from prunus.structure.groups import Selection
from prunus.structure.pruning import CompressedModel
from prunus.transforms.importance import compute_magnitude_scores, sum_unit_scores
from prunus.transforms.pruner import Pruner
from prunus.transforms.sparse import sparsify_magnitude


@dataclass(frozen=True)
class Magnitude:
    """Rank the units of each group by the L1 norm of the filters that produce them."""

    is_one_shot: ClassVar[bool] = True

    def get_supported_goals(self) -> frozenset[str]:
        return ALL_GOALS

    def compress_model(self, context: Context) -> CompressedModel:
        compress = compress_uniformly if context.config.uniform else compress_one_shot
        return compress(context, _MagnitudePruner, sparsify_magnitude)


class _MagnitudePruner(Pruner):
    @cached_property
    def _norms(self) -> list[np.ndarray]:
        magnitudes = compute_magnitude_scores(self.structure.model)
        return [sum_unit_scores(magnitudes, group) for group in self.structure.groups]

    def select_units(self, budgets: Sequence[Budget]) -> Selection:
        if self._shapes:
            curves = [ErrorCurve(n.argsort(), np.sort(n), np.zeros(len(n))) for n in self._norms]
            return self._allocate_budgets(ErrorCurves(curves), budgets, self.validation_errors)
        quantiles = [(norm.argsort().argsort() + 0.5) / len(norm) for norm in self._norms]
        sizes = enumerate(self.structure.units.sizes)
        min_counts = [size if index in self.validation_errors else 1 for index, size in sizes]
        return select_by_score(self.structure, quantiles, budgets, min_counts=min_counts)
