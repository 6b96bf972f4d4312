"""MACs, parameters, bytes and latency as functions of the unit count of each pruning group."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from prunus.structure.groups import Selection
from prunus.structure.trace import Axes
from prunus.structure.units import Units

Floats = NDArray[np.float64]


class Cost:
    """A sum of terms, each an amount times the remaining fraction of each of its axes."""

    def __init__(self, terms: Iterable[tuple[str, float, Axes]], units: Units) -> None:
        self.input_terms, self.units = list(terms), units
        names, amounts = [], []
        axes: list[list[int]] = []
        rows: dict[int, int] = {}
        fractions, row_indices, group_indices = [], [], []
        for name, amount, term_axes in self.input_terms:
            names.append(name)
            amounts.append(amount)
            axes.append([])
            for axis in term_axes:
                if axis is None:
                    continue
                if id(axis) not in rows:
                    rows[id(axis)] = len(rows) + 1  # row 0 is constant padding
                    groups, counts = np.unique(units.group_index[axis], return_counts=True)
                    for group, count in zip(groups[groups >= 0], counts[groups >= 0], strict=True):
                        fractions.append(count / units.sizes[group] / len(axis))
                        row_indices.append(len(rows))
                        group_indices.append(group)
                axes[-1].append(rows[id(axis)])
        rank = max(map(len, axes), default=0)
        self.names = names
        self.amounts = np.array(amounts, float)
        self._axes = np.array([a + [0] * (rank - len(a)) for a in axes], np.int64).reshape(
            len(axes), rank
        )
        self._full_counts = np.array(units.sizes, float)
        shape = (len(rows) + 1, len(units.sizes))
        self._unit_fractions = csr_array(
            (fractions, (row_indices, group_indices)), shape=shape, dtype=float
        )
        self._unit_fractions_by_group = self._unit_fractions.T.tocsr()

    def _compute_remaining_fractions(self, counts: NDArray) -> Floats:
        return 1 - self._unit_fractions @ (self._full_counts - counts)

    def compute_terms(self, counts: NDArray) -> Floats:
        """Return the value of each term when group i keeps `counts[i]` units."""
        return self.amounts * self._compute_remaining_fractions(counts)[self._axes].prod(1)

    def compute_selected_terms(self, selection: Selection) -> Floats:
        """Return the value of each term under `selection`, which is 0 in dropped modules."""
        terms = self.compute_terms(np.array([len(kept) for kept in selection.kept]))
        return terms * (self.build_ownership_matrix(list(selection.dropped)).sum(0) == 0)

    def build_ownership_matrix(self, modules: Sequence[str]) -> Floats:
        """Return a matrix that is 1 where a term (column) belongs to one of `modules` (row)."""
        table = [[f"{name}.".startswith(f"{module}.") for name in self.names] for module in modules]
        return np.array(table, float).reshape(len(modules), len(self.names))

    def compute_gradient(self, counts: NDArray, terms: Floats) -> Floats:
        """Return the derivative of the sum of `terms` with respect to each of `counts`."""
        remaining = self._compute_remaining_fractions(counts)
        axis_derivatives = (terms[:, None] / remaining[self._axes]).ravel()
        return self._unit_fractions_by_group @ np.bincount(
            self._axes.ravel(), axis_derivatives, len(remaining)
        )
