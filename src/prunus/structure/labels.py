"""Labels for positions along axes, and the sets of labels that must be pruned together."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from prunus.structure.groups import Indices
from prunus.structure.trace import PinCause

FIXED = 0  # the label of a position that is never prunable


@dataclass(frozen=True)
class Components:
    """For each label: its component's minimum label, first pin index or -1, and prunability."""

    root: Indices
    pin: Indices
    is_prunable: NDArray[np.bool_]


class Labels:
    """A graph whose connected components are the sets of labels that are pruned together."""

    def __init__(self) -> None:
        self.count = 1
        self.pins: list[tuple[Indices, PinCause]] = []
        self.producer_labels: list[Indices] = []  # only outputs of layers are pruned
        self._edges: list[tuple[Indices, Indices]] = []

    def allocate_labels(self, length: int) -> Indices:
        """Return `length` new labels."""
        self.count += length
        return np.arange(self.count - length, self.count)

    def pin(self, labels: Indices, cause: PinCause) -> None:
        """Exclude `labels` from pruning because of `cause`."""
        self.pins.append((labels.ravel(), cause))

    def tie(self, a: Indices, b: Indices, cause: PinCause) -> None:
        """Connect `a` and `b` elementwise after broadcasting; `cause` pins ties to FIXED."""
        a, b = np.broadcast_arrays(a, b)
        is_different = a != b
        a, b = a[is_different], b[is_different]
        is_fixed = (a == FIXED) | (b == FIXED)
        if is_fixed.any():
            self.pin(np.maximum(a, b)[is_fixed], cause)
            a, b = a[~is_fixed], b[~is_fixed]
        self._edges.append((a, b))

    def find_components(self) -> Components:
        """Return the connected components of the graph."""
        all_labels = np.arange(self.count)
        endpoints = [
            np.concatenate(side) for side in zip((all_labels,) * 2, *self._edges, strict=True)
        ]
        graph = coo_array((np.ones(len(endpoints[0]), bool), endpoints), shape=(self.count,) * 2)
        _, component = connected_components(graph, directed=False)
        root = np.unique(component, return_index=True)[1][component]
        self._edges = [(all_labels, root)]
        pin = np.full(self.count, -1)
        for index in reversed(range(len(self.pins))):
            pin[root[self.pins[index][0]]] = index
        is_prunable = np.zeros(self.count, bool)
        for labels in self.producer_labels:
            is_prunable[root[labels]] = True
        is_prunable &= pin < 0
        is_prunable[FIXED] = False
        return Components(root, pin[root], is_prunable[root])
