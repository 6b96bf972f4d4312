"""Partition the connected components of labels into pruning groups of interchangeable units."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from prunus.structure.groups import Indices, Selection
from prunus.structure.labels import Components
from prunus.structure.trace import Axis, TracedTensor


class Units:
    """The pruning group index and unit index of each label, or -1 if it is not prunable.

    Two components are units of one group if they occur equally often on every axis. They then have
    the same cost, and keeping one unit of each group leaves no tensor empty.
    """

    def __init__(self, components: Components, values: Iterable[TracedTensor]) -> None:
        self.components = components
        axes = {id(axis): axis for value in values for axis in value.axes if axis is not None}
        # A component's signature is the sum of a random tag per occurrence on an axis.
        tags = np.random.default_rng(0).integers(2**63, size=len(axes), dtype=np.uint64)
        signature = np.zeros(len(components.root), np.uint64)
        for axis, tag in zip(axes.values(), tags, strict=True):
            np.add.at(signature, components.root[axis], tag)
        roots = np.unique(components.root[components.is_prunable])
        _, first, signature_index, count = np.unique(signature[roots], True, True, True)
        members = np.split(roots[np.argsort(signature_index, kind="stable")], np.cumsum(count)[:-1])
        self._roots = [members[k] for k in np.argsort(first) if count[k] > 1]
        self._build_index()

    def _build_index(self) -> None:
        group, unit = np.full((2, len(self.components.root)), -1)
        for index, roots in enumerate(self._roots):
            group[roots], unit[roots] = index, np.arange(len(roots))
        self.group_index, self.unit_index = group[self.components.root], unit[self.components.root]
        self.sizes = [len(roots) for roots in self._roots]

    def remove_groups(self, group_indices: set[int]) -> None:
        """Make the groups at `group_indices` unprunable, and renumber the others."""
        self._roots = [
            roots for index, roots in enumerate(self._roots) if index not in group_indices
        ]
        self._build_index()

    def find_axis_groups(self, axis: Axis) -> list[int]:
        """Return the indices of the pruning groups that have a position on `axis`."""
        groups = () if axis is None else np.unique(self.group_index[axis])
        return [int(group) for group in groups if group >= 0]

    def get_unit_positions(self, axis: Indices, group: int) -> Indices:
        """Return a matrix whose row u lists the positions on `axis` of unit u of `group`."""
        indices = np.flatnonzero(self.group_index[axis] == group)
        order = np.argsort(self.unit_index[axis[indices]], kind="stable")
        return indices[order].reshape(self.sizes[group], -1)

    def compute_keep_mask(self, selection: Selection) -> NDArray[np.bool_]:
        """Return a mask of the labels that `selection` keeps."""
        keep_mask = np.ones(len(self.components.root), bool)
        for roots, kept in zip(self._roots, selection.kept, strict=True):
            keep_mask[np.delete(roots, kept)] = False
        return keep_mask[self.components.root]
