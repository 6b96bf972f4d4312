"""Joint allocation of group sizes, ranks and dropped blocks, for the least error within budgets."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import isotonic_regression

from prunus.allocation.budget import Budget
from prunus.recovery.low_rank import RANK_STEP
from prunus.structure.costs import Floats
from prunus.structure.edits import is_inside_modules
from prunus.structure.factored_cost import FactoredCost
from prunus.structure.groups import Indices, Selection
from prunus.structure.model_structure import Structure

_MAX_FACTORED_ERROR_RATIO = 0.95  # relative to the error without factorization


@dataclass(frozen=True)
class ErrorCurve:
    """The units of a group in removal order, and the output error that each removal adds."""

    order: Indices
    errors: Floats
    non_dense_errors: Floats  # the part of `errors` that no dense layer's covariance accounts for


@dataclass(frozen=True)
class ErrorCurves:
    """The estimated output error of every pruning option."""

    curves: Sequence[ErrorCurve]
    drops: Mapping[str, float] = field(default_factory=dict)  # by block
    factors: Mapping[int, Floats] = field(default_factory=dict)  # by layer, as in `Spectrum`


def allocate_budgets(
    structure: Structure,
    errors: ErrorCurves,
    budgets: Sequence[Budget],
    excluded: Container[int | str] = (),
) -> Selection:
    """Return the selection s that greedily minimizes Σ error(s) subject to cost(s) ≤ limit.

    There is one constraint for each of `budgets`. Groups and blocks in `excluded` are not pruned.
    This is marginal analysis (Fox, 1966): each step minimizes added error / saved cost.
    """
    return _solve_allocation(structure, errors, budgets, excluded).selection


def estimate_allocation_error(
    structure: Structure, errors: ErrorCurves, budgets: Sequence[Budget]
) -> float:
    """Return Σ error(s) for the s of `allocate_budgets`, or infinity if s exceeds a budget."""
    allocator = _solve_allocation(structure, errors, budgets, ())
    return np.inf if allocator.excess else allocator.error


def _solve_allocation(
    structure: Structure,
    errors: ErrorCurves,
    budgets: Sequence[Budget],
    excluded: Container[int | str],
) -> "_GreedyAllocator":
    """Return the solved allocator with factors if they clearly help, and else the one without."""
    unfactored = _GreedyAllocator(
        structure, replace(errors, factors={}), budgets, excluded
    ).solve_allocation()
    if not errors.factors:
        return unfactored
    factored = _GreedyAllocator(structure, errors, budgets, excluded).solve_allocation()
    is_better = (factored.excess, factored.error) < (
        unfactored.excess,
        _MAX_FACTORED_ERROR_RATIO * unfactored.error,
    )
    return factored if is_better else unfactored


class _GreedyAllocator:
    """Repeatedly takes the step with the least added error per unit of saved cost."""

    def __init__(
        self,
        structure: Structure,
        errors: ErrorCurves,
        budgets: Sequence[Budget],
        excluded: Container[int | str],
    ) -> None:
        self._errors, self._budgets = errors, budgets
        self._counts = np.array(structure.units.sizes, int)
        multiples = next((b.multiples for b in budgets if b.multiples), [1] * len(errors.curves))
        self._steps = [
            [] if group in excluded else _build_steps(curve, multiples[group])
            for group, curve in enumerate(errors.curves)
        ]
        self._next_steps = np.array([s.pop() if s else (0, 0) for s in self._steps], float)
        self._next_steps = self._next_steps.reshape(-1, 2)

        layers = [structure.layers[index] for index in errors.factors]
        self._costs = [FactoredCost(budget.cost, layers) for budget in budgets]
        # One column per rank. Column 0 is the unfactored layer.
        columns = 1 + max(map(len, errors.factors.values()), default=0)
        self._rank_errors = np.full((len(layers), columns), np.inf)
        for row, values in zip(self._rank_errors, errors.factors.values(), strict=True):
            row[: len(values) + 1] = [0, *values]
        self._rank_options = RANK_STEP * np.arange(columns)
        self._ranks = np.zeros(len(layers), int)

        self._blocks = [block for block in errors.drops if block not in excluded]
        self._drop_errors = np.array([errors.drops[block] for block in self._blocks])
        self._dropped = np.zeros(len(self._blocks))
        self._ownership = [cost.build_ownership_matrix(self._blocks) for cost in self._costs]
        # The accumulated error of each group, then each layer, and the blocks that contain them.
        self._accumulated_errors = np.zeros(len(self._counts) + len(layers))
        parts = [[member.tensor for member in group.members] for group in structure.groups]
        self._containment = build_containment_matrix(
            self._blocks, parts + [[f"{layer.module}."] for layer in layers]
        )
        self.excess, self._is_rank_useful = 0.0, np.zeros(len(layers), bool)

    @property
    def error(self) -> float:
        is_kept = self._dropped @ self._containment == 0
        return float(self._accumulated_errors[is_kept].sum() + self._dropped @ self._drop_errors)

    @property
    def selection(self) -> Selection:
        removed = {block for block, flag in zip(self._blocks, self._dropped, strict=True) if flag}
        curves = zip(self._errors.curves, self._counts, strict=True)
        ranks = zip(
            self._errors.factors, (self._ranks * self._is_rank_useful).tolist(), strict=True
        )
        return Selection(
            tuple(np.sort(curve.order[-count:]) for curve, count in curves),
            frozenset(name for name in removed if not is_inside_modules(name, removed)),
            {index: rank for index, rank in ranks if rank},
        )

    def solve_allocation(self) -> Self:
        """Take steps until every budget is met or no step saves cost, and return `self`."""
        group_count, block_count = len(self._counts), len(self._blocks)
        while True:
            savings = self._compute_savings()
            drops = np.maximum(self._drop_errors - self._containment @ self._accumulated_errors, 0)
            by_rank = self._rank_errors - self._accumulated_errors[group_count:, None]
            added_errors = np.concatenate([self._next_steps[:, 1], drops, by_rank.ravel()])
            useful = np.flatnonzero((savings > 0) & (added_errors < np.inf))
            if not len(useful):
                return self
            best = useful[np.argmin(added_errors[useful] / savings[useful])]
            if best < group_count:
                self._counts[best] -= int(self._next_steps[best, 0])
                self._accumulated_errors[best] += self._next_steps[best, 1]
                self._next_steps[best] = self._steps[best].pop() if self._steps[best] else (0, 0)
            elif best < group_count + block_count:
                self._dropped[best - group_count] = 1
            else:
                # After heavy pruning, a layer may be cheaper unfactored (column 0).
                layer, column = divmod(best - group_count - block_count, len(self._rank_options))
                self._ranks[layer] = self._rank_options[column]
                self._accumulated_errors[group_count + layer] = self._rank_errors[layer, column]

    def _compute_savings(self) -> NDArray:
        """Return the fraction of the unmet budgets saved by each group step, drop and rank."""
        savings = np.zeros(len(self._counts) + len(self._blocks) + self._rank_errors.size)
        is_forbidden, self.excess = np.zeros(len(savings), bool), 0.0
        self._is_rank_useful[:] = False  # stays False in a dropped block, which has no cost
        for budget, cost, by_block in zip(self._budgets, self._costs, self._ownership, strict=True):
            terms = cost.compute_terms(self._counts) * (self._dropped @ by_block == 0)
            factored_terms, by_rank = (
                cost.apply_ranks(terms, self._ranks),
                cost.compute_rank_costs(terms, self._rank_options),
            )
            current = by_rank[np.arange(len(by_rank)), self._ranks // RANK_STEP, None]
            self._is_rank_useful |= current[:, 0] < by_rank[:, 0]
            by_group = cost.compute_gradient(self._counts, factored_terms) * self._next_steps[:, 0]
            saved = np.concatenate(
                [by_group, by_block @ factored_terms, (current - by_rank).ravel()]
            )
            is_forbidden |= saved < 0  # guarantees termination: no step reverts another
            total = budget.cost.amounts.sum()
            if (excess := factored_terms.sum() - budget.limit) > 0:
                # Savings beyond the excess have no value.
                savings += np.minimum(saved, excess) / total
                self.excess += excess / total
        return savings * ~is_forbidden


def _list_group_sizes(unit_count: int, multiple: int) -> list[int]:
    """Return the allowed sizes of a group, descending. Kernels are fastest on aligned sizes."""
    step = max(
        multiple,
        16 if unit_count >= 512 else 8 if unit_count >= 96 else 4 if unit_count >= 48 else 1,
    )
    min_size = max(step, min(2, unit_count - 1) if unit_count > 16 else 1)
    return [unit_count, *range((unit_count - 1) // step * step, min_size - 1, -step)]


def _build_steps(curve: ErrorCurve, multiple: int) -> list[tuple[int, float]]:
    """Return the steps along `curve` as (units removed, error added), in reverse order."""
    removed = len(curve.order) - np.array(_list_group_sizes(len(curve.order), multiple))
    sizes = np.diff(removed)
    errors = np.diff(np.concatenate([[0], np.cumsum(curve.errors, dtype=float)])[removed])
    # Errors need not increase along the order, so average each decreasing run.
    errors = isotonic_regression(errors / sizes, weights=sizes).x * sizes
    return list(zip(sizes[::-1], errors[::-1], strict=True))


def build_containment_matrix(blocks: Sequence[str], parts: Sequence[Sequence[str]]) -> Floats:
    """Return a matrix that is 1 where all names of a part (column) are inside a block (row)."""
    table = [[all(n.startswith(f"{block}.") for n in names) for names in parts] for block in blocks]
    return np.array(table, float).reshape(len(blocks), len(parts))
