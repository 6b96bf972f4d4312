"""Budgets on the cost models of a structure, and the greedy selection that meets them."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from prunus.measure.storage import collect_stored_state
from prunus.structure.costs import Cost
from prunus.structure.factoring import is_wide_layer
from prunus.structure.groups import Selection
from prunus.structure.model_structure import Structure

_HEADER_BYTES_PER_TENSOR = 96  # in a safetensors header, besides the tensor's name


@dataclass(frozen=True)
class Budget:
    """An upper `limit` on a `cost`."""

    cost: Cost
    limit: float
    multiples: Sequence[int] = ()  # per group: its unit count should be a multiple of this
    fixed_cost: float = 0.0  # the part of the cost that pruning cannot remove

    @property
    def total_cost(self) -> float:
        """The cost of the unpruned structure."""
        return float(self.cost.amounts.sum())

    def scale_to(self, fraction: float) -> "Budget":
        """Return the budget that keeps `fraction` of the removable cost."""
        return replace(self, limit=self.fixed_cost + fraction * (self.total_cost - self.fixed_cost))

    def compute_fraction(self, amount: float) -> float:
        """Return the fraction of the removable cost that a cost of `amount` keeps."""
        return float((amount - self.fixed_cost) / max(self.total_cost - self.fixed_cost, 1e-30))

    def interpolate_to(self, level: float) -> "Budget":
        """Return the geometric interpolation between the total cost (`level` 0) and this (1)."""
        if level == 1:
            return self
        return self.scale_to(max(self.compute_fraction(self.limit), 1e-9) ** level)


def build_budgets(limits: Mapping[str, float], structure: Structure) -> list[Budget]:
    """Return a budget on `structure` for each of the "macs", "params" and "size" in `limits`."""
    budgets = []
    for name, limit in limits.items():
        if name == "macs":
            budgets.append(Budget(structure.macs, limit))
        elif name == "params":
            counts = {name: p.numel() for name, p in structure.model.named_parameters()}
            budgets.append(Budget(structure.build_storage_cost(counts), limit))
        else:
            sizes = {name: t.nbytes for name, t in collect_stored_state(structure.model)[0].items()}
            header_bytes = sum(len(name) + _HEADER_BYTES_PER_TENSOR for name in sizes)
            # Factoring a layer adds a tensor and lengthens the names.
            header_bytes += sum(
                len(layer.module) + 2 * _HEADER_BYTES_PER_TENSOR
                for layer in structure.layers
                if is_wide_layer(layer)
            )
            budgets.append(Budget(structure.build_storage_cost(sizes), limit - header_bytes))
    return budgets


def select_by_score(
    structure: Structure,
    scores: Sequence[NDArray],
    budgets: Sequence[Budget],
    *,
    max_removed: int | None = None,
    min_counts: Sequence[int] | None = None,
) -> Selection:
    """Remove units in ascending order of `scores` until `budgets` hold or `max_removed` are gone.

    `scores` and `min_counts` have an entry for each group. A unit that scores infinity is kept.
    """
    sizes = np.array(structure.units.sizes, int)
    if not len(sizes):
        return structure.full_selection
    orders = [np.argsort(score, kind="stable") for score in scores]
    removable = np.maximum(sizes - np.maximum(1, min_counts if min_counts is not None else 1), 0)
    groups = zip(scores, orders, removable, strict=True)
    values = np.concatenate([np.asarray(score)[order[:count]] for score, order, count in groups])
    queue = np.repeat(np.arange(len(sizes)), removable)[np.argsort(values, kind="stable")]
    queue = queue[: int((values < np.inf).sum())][:max_removed]

    def count_removed(length: int) -> NDArray:
        return np.bincount(queue[:length], minlength=len(sizes))

    def fits_budgets(length: int) -> bool:
        counts = sizes - count_removed(length)
        return all(budget.cost.compute_terms(counts).sum() <= budget.limit for budget in budgets)

    length = bisect_left(range(len(queue)), True, key=fits_budgets) if budgets else len(queue)
    pairs = zip(orders, count_removed(length), strict=True)
    return Selection(tuple(np.sort(order[count:]) for order, count in pairs))
