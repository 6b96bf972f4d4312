"""The results of analysis: pruning groups, pins and selections."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Role = Literal["producer", "consumer", "passthrough"]
Indices = NDArray[np.int64]


@dataclass(frozen=True)
class GroupMember:
    """One axis of a parameter or buffer that belongs to a pruning group.

    `positions[u]` lists the indices along `axis` that are removed with unit `u`. `role` tells
    whether the tensor is the weight of a producer, the weight of a consumer, or neither.
    """

    tensor: str
    axis: int
    positions: Indices
    role: Role

    @property
    def is_producer(self) -> bool:
        return self.role == "producer"

    @property
    def is_consumer(self) -> bool:
        return self.role == "consumer"


@dataclass(frozen=True)
class PruningGroup:
    """Interchangeable units (channels, neurons or heads), of which any but one can be pruned."""

    name: str
    unit_count: int
    members: tuple[GroupMember, ...]


@dataclass(frozen=True)
class Pin:
    """The reason that `size` outputs of the layer `module` cannot be pruned."""

    module: str
    size: int
    reason: str
    where: str  # "file:line", relative to the model's package, or "" if no line applies


@dataclass(frozen=True)
class Selection:
    """The ascending indices of the units kept in each group, and the dropped modules.

    `factored` maps an index into `Structure.layers` to that layer's rank after pruning.
    """

    kept: tuple[Indices, ...]
    dropped: frozenset[str] = field(default_factory=frozenset)
    factored: dict[int, int] = field(default_factory=dict)
