"""Find the input shapes on which an exported file equals PyTorch.

Many of torch.export's guards only select between equivalent kernels. Each guard is therefore
tested on inputs that violate it, and is kept unless the file is correct there.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np
import sympy
import torch
from torch import Tensor

from prunus.runtimes.comparison import compute_relative_error
from prunus.runtimes.shape_constraints import (
    DynamicAxis,
    can_enforce,
    evaluate_constraint,
    fix_axes,
)

logger = logging.getLogger(__name__)

Sizes = dict[sympy.Symbol, int]


@dataclass(frozen=True)
class _CheckConfig:
    min_tolerance: float = 1e-4
    tolerance_factor: float = 10.0  # times the error at the traced shape
    # A test input's axis is at most the larger of these. A guard beyond that is kept untested.
    max_test_size: int = 40
    max_test_growth: int = 2


_CONFIG = _CheckConfig()
_DENSE_SCAN_SIZE = 2**13
_SCANNED_SIZES = np.concatenate([np.arange(1, _DENSE_SCAN_SIZE), 2 ** np.arange(13, 25)])


class _ComparisonOutcome(Enum):
    EQUAL = auto()
    DIFFERENT = auto()  # or only the file fails
    ONLY_PYTORCH_FAILS = auto()
    BOTH_FAIL = auto()


class ShapeChecker:
    """Compares `run_file` with `run_pytorch` on resized copies of the traced `inputs`."""

    def __init__(
        self,
        run_file: Callable[[Mapping[str, Tensor]], Any],
        run_pytorch: Callable[[Mapping[str, Tensor]], Any],
        inputs: Mapping[str, Tensor],
        axes: Mapping[sympy.Symbol, DynamicAxis],
    ) -> None:
        self._run_file, self._run_pytorch = run_file, run_pytorch
        self._inputs, self._axes = inputs, axes
        self._traced_sizes = {symbol: axis.traced_size for symbol, axis in axes.items()}
        self._outcomes: dict[tuple[int, ...], _ComparisonOutcome] = {}
        traced_error = compute_relative_error(run_file(inputs), run_pytorch(inputs))
        self._tolerance = max(_CONFIG.min_tolerance, _CONFIG.tolerance_factor * traced_error)
        # Axes of different inputs that match in index and size, such as the batch, vary together.
        groups, keys = defaultdict(list), dict[str, Any]()
        for symbol, axis in axes.items():
            groups[keys.setdefault(axis.label, (axis.index, axis.traced_size))].append(symbol)
        self._groups = list(groups.values())

    def select_constraints(self, candidates: Sequence[Any]) -> list[Any]:
        """Return the `candidates` that are necessary, and any others that the tests reveal."""
        constraints = []
        for candidate in candidates:
            if self._is_necessary(candidate, candidates):
                constraints += self._simplify_constraint(candidate)
        # An operator's translation can also be valid only at the traced size, with no guard.
        for group in self._groups:
            traced_size = self._traced_sizes[group[0]]
            is_valid = traced_size < _SCANNED_SIZES
            for constraint in constraints:
                is_valid &= self._scan_constraint(constraint, group)
            valid_sizes = _SCANNED_SIZES[is_valid][:1]
            if _ComparisonOutcome.DIFFERENT in self._test_sizes(group, valid_sizes):
                constraints += fix_axes(group[:1], self._axes)
        return self._remove_redundant(list(dict.fromkeys(constraints)))

    def _simplify_constraint(self, constraint: Any) -> list[Any]:
        """Return enforceable constraints that imply `constraint`, as plain bounds if possible."""
        symbol, *others = constraint.free_symbols
        sizes = _SCANNED_SIZES[self._scan_constraint(constraint, [symbol])]
        if not others and len(sizes) and sizes[-1] - sizes[0] + 1 == len(sizes):
            lower, upper = int(sizes[0]), int(sizes[-1])
            if lower == upper:
                return [sympy.Eq(symbol, lower)]
            if upper < _DENSE_SCAN_SIZE - 1:
                return [symbol >= lower, symbol <= upper][lower == 1 :]
        if can_enforce(constraint):
            return [constraint]
        return fix_axes(constraint.free_symbols, self._axes)

    def _scan_constraint(self, constraint: Any, symbols: Sequence[Any]) -> np.ndarray:
        """Return whether `constraint` holds as `symbols` take each of the scanned sizes."""
        sizes = self._traced_sizes | dict.fromkeys(symbols, _SCANNED_SIZES)
        return np.broadcast_to(evaluate_constraint(constraint, sizes), _SCANNED_SIZES.shape)

    def _find_violations(self, constraint: Any) -> Iterator[tuple[list[Any], np.ndarray]]:
        """Yield symbols to vary together, with a mask of the sizes that violate `constraint`."""
        related = [group for group in self._groups if constraint.free_symbols & set(group)]
        single_symbols = [[s] for s in self._axes if s in constraint.free_symbols][-1:]
        all_symbols = [[symbol for group in related for symbol in group]]
        for variations in (related, all_symbols, single_symbols):
            scans = [(s, ~self._scan_constraint(constraint, s)) for s in variations]
            if violations := [(symbols, mask) for symbols, mask in scans if mask.any()]:
                yield from violations
                return

    def _is_necessary(self, constraint: Any, candidates: Sequence[Any]) -> bool:
        harmless = {_ComparisonOutcome.EQUAL, _ComparisonOutcome.BOTH_FAIL}
        if isinstance(constraint, sympy.Eq) and all(side.is_Symbol for side in constraint.args):
            harmless.add(
                _ComparisonOutcome.ONLY_PYTORCH_FAILS
            )  # the model itself needs the sizes to agree
        for symbols, is_violated in self._find_violations(constraint):
            is_below = self._traced_sizes[symbols[0]] > _SCANNED_SIZES
            is_testable = self._get_max_size(symbols) >= _SCANNED_SIZES
            counts = sum(~self._scan_constraint(other, symbols) for other in candidates)
            for side in (is_violated & is_below, is_violated & ~is_below):
                if not side.any():
                    continue
                if not (side := side & is_testable).any():
                    return True
                # A failure is attributable to `constraint` where the fewest others are violated.
                sizes = _SCANNED_SIZES[side & (counts == np.min(counts, where=side, initial=2**30))]
                sizes = sizes[sizes <= _CONFIG.max_test_growth * sizes[0]]
                if not harmless.issuperset(self._test_sizes(symbols, [sizes[0], sizes[-1]])):
                    return True
        return False

    def _get_max_size(self, symbols: Sequence[Any]) -> int:
        return max(_CONFIG.max_test_size, _CONFIG.max_test_growth * self._traced_sizes[symbols[0]])

    def _test_sizes(self, symbols: Sequence[Any], sizes: Any) -> Iterator[_ComparisonOutcome]:
        for size in sizes:
            if size <= self._get_max_size(symbols):
                all_sizes = self._traced_sizes | dict.fromkeys(symbols, int(size))
                key = tuple(all_sizes.values())
                if key not in self._outcomes:
                    self._outcomes[key] = self._compare_outputs(all_sizes)
                    logger.debug("Export check at %s: %s", all_sizes, self._outcomes[key].name)
                yield self._outcomes[key]

    def _compare_outputs(self, sizes: Sizes) -> _ComparisonOutcome:
        inputs, results = dict(self._inputs), []
        for symbol, axis in self._axes.items():
            indices = torch.arange(sizes[symbol]) % axis.traced_size
            inputs[axis.input_name] = inputs[axis.input_name].index_select(axis.index, indices)
        for run in (self._run_file, self._run_pytorch):
            try:
                results.append(run(inputs))
            except Exception:
                results.append(None)
        actual, expected = results
        if expected is None:
            return (
                _ComparisonOutcome.BOTH_FAIL
                if actual is None
                else _ComparisonOutcome.ONLY_PYTORCH_FAILS
            )
        is_comparable = actual is not None and len(actual) == len(expected)
        is_equal = is_comparable and compute_relative_error(actual, expected) <= self._tolerance
        return _ComparisonOutcome.EQUAL if is_equal else _ComparisonOutcome.DIFFERENT

    def _remove_redundant(self, constraints: list[Any]) -> list[Any]:
        """Drop each constraint on a single axis that the other constraints on that axis imply."""
        for constraint in sorted(constraints, key=lambda c: -len(str(c))):
            symbols = list(constraint.free_symbols)
            others = [c for c in constraints if c != constraint and c.free_symbols == {symbols[0]}]
            if len(symbols) == 1 and others:
                is_allowed = np.all([self._scan_constraint(c, symbols) for c in others], axis=0)
                if self._scan_constraint(constraint, symbols)[is_allowed].all():
                    constraints.remove(constraint)
        return constraints
