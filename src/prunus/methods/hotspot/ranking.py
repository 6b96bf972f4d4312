"""The order in which the units of the screened modules are removed."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from prunus.allocation.budget import Budget
from prunus.allocation.solver import ErrorCurve
from prunus.context.context import Context
from prunus.search.channels import compute_unit_costs
from prunus.transforms.importance import (
    Importance,
    compute_validated_scores,
    get_producer_names,
    sum_unit_scores,
)
from prunus.transforms.pruner import SecondOrderPruner

_TRIAL_MACS_FRACTION = 0.75  # at which the predicted errors are rescaled to measured ones


class UnitRanker(SecondOrderPruner):
    """Ranks the original's units as the default method does, or by a custom `importance`."""

    def __init__(self, context: Context, importance: Importance | None) -> None:
        super().__init__(context)
        self.structure, self._importance = replace(self.structure, blocks=()), importance

    @cached_property
    def rankings(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each group's units in removal order, and their scores, which compare across groups."""
        context, structure = self.context, self.structure
        if self._importance is None:
            pairs = zip(self._compute_curves(), compute_unit_costs(context, structure), strict=True)
            return [(curve.order, curve.errors / cost) for curve, cost in pairs]
        scores = compute_validated_scores(
            self._importance, structure.model, context.splits.train, get_producer_names(structure)
        )
        # Custom scores of different layers may differ in scale, so each loses the same fraction.
        orders = [sum_unit_scores(scores, g).argsort(kind="stable") for g in structure.groups]
        return [(order, np.arange(1, len(order) + 1) / len(order)) for order in orders]

    def _compute_curves(self) -> Sequence[ErrorCurve]:
        macs = self.structure.macs
        self.select_units([Budget(macs, _TRIAL_MACS_FRACTION * macs.amounts.sum())])
        return self._errors.curves if self._errors else []
