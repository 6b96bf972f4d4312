"""The cost of a model in which some linear layers are replaced by low-rank factors."""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from prunus.structure.costs import Cost, Floats
from prunus.structure.groups import Selection
from prunus.structure.layers import DenseLayer
from prunus.structure.model_structure import Structure
from prunus.structure.trace import Axes


class _TermKind(IntEnum):
    """The condition under which a term contributes to the cost."""

    ALWAYS = 0
    IF_UNFACTORED = 1
    IF_FACTORED = 2
    PER_RANK = 3


class FactoredCost(Cost):
    """A cost in which each of `layers` may be factored. Rank 0 means not factored.

    Terms proportional to inputs × outputs become proportional to rank × (inputs + outputs), and
    constant terms, such as the overhead of a call, are counted twice.
    """

    def __init__(self, cost: Cost, layers: Sequence[DenseLayer]) -> None:
        layer_indices = {layer.module: index for index, layer in enumerate(layers)}
        table: list[tuple[str, float, Axes, _TermKind]] = []
        for name, amount, axes in cost.input_terms:
            order = sum(axis is not None for axis in axes) if name in layer_indices else 1
            table.append(
                (name, amount, axes, _TermKind.IF_UNFACTORED if order > 1 else _TermKind.ALWAYS)
            )
            if order == 0:
                table.append((name, amount, (), _TermKind.IF_FACTORED))
            elif order > 1:
                input_axis, output_axis = (
                    layers[layer_indices[name]].input_axis,
                    layers[layer_indices[name]].output_axis,
                )
                assert input_axis is not None and output_axis is not None
                table.append((name, amount / len(output_axis), (input_axis,), _TermKind.PER_RANK))
                table.append((name, amount / len(input_axis), (output_axis,), _TermKind.PER_RANK))
        super().__init__((row[:3] for row in table), cost.units)
        self._kinds = np.array([row[3] for row in table], int)
        self._layer_indices = np.array(
            [layer_indices.get(name, len(layers)) for name in self.names], int
        )
        self._layer_count = len(layers)

    def apply_ranks(self, terms: Floats, ranks: NDArray) -> Floats:
        """Return the value of each of `terms` when the layers have `ranks`."""
        rank = np.append(ranks, 0)[self._layer_indices]
        return terms * np.choose(self._kinds, [1, rank == 0, rank > 0, rank])

    def compute_rank_costs(self, terms: Floats, ranks: NDArray) -> Floats:
        """Return the rank-dependent part of `terms` for each layer (row) at each of its `ranks`."""
        slots = len(_TermKind) * self._layer_indices + self._kinds
        sums = np.bincount(slots, terms, len(_TermKind) * (self._layer_count + 1))
        _, unfactored, fixed, per_rank = sums.reshape(-1, len(_TermKind))[:-1].T[..., None]
        return np.where(ranks > 0, fixed + per_rank * ranks, unfactored)


def compute_selection_cost(cost: Cost, structure: Structure, selection: Selection) -> float:
    """Return the total of `cost` after `selection` is applied to `structure`."""
    factored = FactoredCost(cost, [structure.layers[index] for index in selection.factored])
    ranks = np.array(list(selection.factored.values()), int)
    return float(factored.apply_ranks(factored.compute_selected_terms(selection), ranks).sum())
