"""Allocation in which groups shrink together, and only whole layers are dropped."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from itertools import combinations, product

import numpy as np

from prunus.allocation.budget import Budget
from prunus.allocation.solver import ErrorCurves, build_containment_matrix
from prunus.structure.groups import Selection
from prunus.structure.model_structure import Structure

_MAX_JOINT_OPTION_COUNT = 2**14

Fractions = tuple[Fraction, ...]


@dataclass(frozen=True)
class UniformOptions:
    """The shapes to choose from.

    Width i keeps one of `fractions[i]`, which starts with 1, of the units in each of `groups[i]`.
    `is_valid` accepts one fraction per width. Each of `layer_runs` is dropped as a whole or kept.
    `can_drop` accepts the names of all dropped layers.
    """

    groups: Sequence[Sequence[int]]
    fractions: Sequence[Sequence[Fraction]]
    layer_runs: Sequence[Sequence[str]]
    is_valid: Callable[[Fractions], bool]
    can_drop: Callable[[Sequence[str]], bool]


def allocate_uniformly(
    structure: Structure, errors: ErrorCurves, budgets: Sequence[Budget], options: UniformOptions
) -> Selection:
    """Return the selection s among `options` that minimizes Σ error(s) subject to cost(s) ≤ limit.

    If none meets `budgets`, it has the least excess. Few widths are searched exhaustively, and
    many by block coordinate descent on pairs.
    """
    objective = _Objective(structure, errors, budgets, options)
    evaluate, is_valid = cache(objective.evaluate_widths), cache(options.is_valid)
    indices = range(len(options.fractions))
    is_small = math.prod(map(len, options.fractions)) <= _MAX_JOINT_OPTION_COUNT
    blocks = list(combinations(indices, len(indices) if is_small else 2))
    best: Fractions = (Fraction(1),) * len(indices)
    previous = None
    while best != previous:
        previous = best
        for block in blocks:
            trials = product(*(options.fractions[i] if i in block else [best[i]] for i in indices))
            better = sorted((t for t in trials if evaluate(t) < evaluate(best)), key=evaluate)
            best = next(filter(is_valid, better), best)
    curves = zip(errors.curves, objective.compute_counts(best), strict=True)
    dropped = objective.layer_runs[: evaluate(best)[2]]
    return Selection(
        tuple(np.sort(curve.order[-count:]) for curve, count in curves),
        frozenset(name for run in dropped for name in run),
    )


def _order_runs(
    runs: Sequence[Sequence[str]], ranking: list[int], can_drop: Callable[[Sequence[str]], bool]
) -> list[int]:
    """Return the indices into `runs` in `ranking`, each deferred until `can_drop` accepts it."""
    order: list[int] = []
    dropped: list[str] = []
    while True:
        valid = (i for i in ranking if i not in order and can_drop([*dropped, *runs[i]]))
        if (index := next(valid, None)) is None:
            return order
        order.append(index)
        dropped += runs[index]


class _Objective:
    """Evaluates widths at every depth at once. Row k of a matrix drops k of `layer_runs`."""

    def __init__(
        self,
        structure: Structure,
        errors: ErrorCurves,
        budgets: Sequence[Budget],
        options: UniformOptions,
    ) -> None:
        self._budgets, self._groups = budgets, options.groups
        self._sizes = np.array(structure.units.sizes, int)
        self._cumulative_errors = np.zeros((len(self._sizes), max(self._sizes, default=0) + 1))
        for row, curve in zip(self._cumulative_errors, errors.curves, strict=True):
            row[1 : len(curve.errors) + 1] = np.cumsum(curve.errors, dtype=float)

        runs = [run for run in options.layer_runs if all(name in errors.drops for name in run)]
        names = [name for run in runs for name in run]
        membership = np.array([[name in run for name in names] for run in runs], float)
        membership = membership.reshape(len(runs), len(names))
        members = [[member.tensor for member in group.members] for group in structure.groups]
        contained = build_containment_matrix(names, members)
        # The measurement covers dense layers only, and the curves also cover stacked experts.
        non_dense = contained @ np.array([curve.non_dense_errors.sum() for curve in errors.curves])
        run_errors = membership @ (np.array([errors.drops[name] for name in names]) + non_dense)
        owned = [membership @ budget.cost.build_ownership_matrix(names) for budget in budgets]
        pairs = zip(owned, budgets, strict=True)
        savings = sum(terms @ budget.cost.amounts / budget.total_cost for terms, budget in pairs)
        ranking = np.argsort(run_errors / np.maximum(savings, 1e-30), kind="stable")
        order = _order_runs(runs, ranking.tolist(), options.can_drop)
        self.layer_runs = [runs[index] for index in order]
        is_dropped = np.tri(len(order) + 1, len(order), -1)
        self._drop_errors = is_dropped @ run_errors[order]
        self._kept_groups = 1 - is_dropped @ (membership @ contained)[order]
        self._kept_terms = [1 - is_dropped @ terms[order] for terms in owned]

    def compute_counts(self, fractions: Fractions) -> np.ndarray:
        """Return the number of units that `fractions` keeps in each group."""
        counts = self._sizes.copy()
        for groups, fraction in zip(self._groups, fractions, strict=True):
            counts[groups] = counts[groups] * fraction.numerator // fraction.denominator
        return counts

    def evaluate_widths(self, fractions: Fractions) -> tuple[float, float, int]:
        """Return the least (excess, error, number of dropped runs) of any depth at `fractions`."""
        counts = self.compute_counts(fractions)
        group_errors = self._cumulative_errors[np.arange(len(counts)), self._sizes - counts]
        errors = self._kept_groups @ group_errors + self._drop_errors
        excess = np.zeros(len(errors))
        for budget, kept_terms in zip(self._budgets, self._kept_terms, strict=True):
            costs = kept_terms @ budget.cost.compute_terms(counts)
            excess += np.maximum(costs - budget.limit, 0) / budget.total_cost
        best = int(np.lexsort((errors, excess))[0])
        return float(excess[best]), float(errors[best]), best
