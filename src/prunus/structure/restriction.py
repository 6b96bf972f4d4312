"""Derive the structure of a pruned model from that of its source, without tracing it again."""

import copy
import math
from dataclasses import fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from prunus.structure.groups import Indices, Selection
from prunus.structure.model_structure import Structure
from prunus.structure.trace import Axis, TracedTensor
from prunus.structure.units import Units


class _RestrictedUnits(Units):
    """The units of `source` that `selection` keeps, renumbered within their groups."""

    def __init__(self, source: Units, selection: Selection) -> None:
        self.components, self.label_mask = source.components, source.compute_keep_mask(selection)
        pairs = zip(source._roots, selection.kept, strict=True)
        self._roots = [roots[kept] for roots, kept in pairs]
        self._build_index()

    def compute_keep_mask(self, selection: Selection) -> NDArray[np.bool_]:
        # Size terms still list the labels of earlier rounds, which must count as removed.
        return super().compute_keep_mask(selection) & self.label_mask


def restrict_structure(structure: Structure, selection: Selection, pruned: nn.Module) -> Structure:
    """Return the structure of `pruned`, which is `structure.model` after `selection`.

    Groups keep their indices, and no block is droppable. `selection` must drop and factor nothing.
    The traces are updated in place, so `structure` is invalid afterwards.
    """
    units = _RestrictedUnits(structure.units, selection)
    restricted: dict[int, tuple[Indices, Indices]] = {}  # holds each key's array, to keep its id

    def restrict_axis(axis: Axis) -> Axis:
        if axis is None:
            return None
        if id(axis) not in restricted:
            restricted[id(axis)] = axis, axis[units.label_mask[axis]]
        return restricted[id(axis)][1]

    def restrict_fields(item: Any) -> Any:
        names = [field.name for field in fields(item) if field.name.endswith("_axis")]
        return replace(item, **{name: restrict_axis(getattr(item, name)) for name in names})

    def restrict_term(term: Any) -> Any:
        fraction = math.prod(units.label_mask[a].mean() for a in term.axes if a is not None)
        axes = tuple(map(restrict_axis, term.axes))
        return replace(term, macs=round(term.macs * fraction), axes=axes)

    for value in _collect_tensors(structure):
        value.axes = tuple(map(restrict_axis, value.axes))
        pairs = zip(value.shape, value.axes, strict=True)
        value.shape = tuple(size if axis is None else len(axis) for size, axis in pairs)
    wiring = copy.copy(structure.coupling.wiring)
    wiring.products = [(step, restrict_fields(product)) for step, product in wiring.products]
    wiring.mac_terms = {
        step: list(map(restrict_term, terms)) for step, terms in wiring.mac_terms.items()
    }
    return replace(
        structure,
        model=pruned,
        coupling=replace(structure.coupling, wiring=wiring, units=units),
        layers=tuple(map(restrict_fields, structure.layers)),
        blocks=(),
    )


def _collect_tensors(structure: Structure) -> set[TracedTensor]:
    steps = (step for trace in structure.traces for step in trace.steps)
    values = {value for step in steps for value in (*step.inputs, *step.outputs)}
    return values | set(structure.state.values())
