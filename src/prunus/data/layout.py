"""The position of the sample axis in each part of a batch, and slicing along it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_is_leaf, tree_unflatten

# Path prefixes in the tree (args, kwargs, target).
KWARGS_PATH, TARGET_PATH = "[1]", "[2]"


@dataclass(frozen=True)
class SampleLayout:
    """The sample axis of each part of a batch's (args, kwargs, target), by pytree path.

    A part is a tensor, a packed sequence, or a list with one item per sample. In `axes`, None
    marks a part that all samples share. An unlisted tensor has its samples on axis 0 if that axis
    has the batch's size. `is_sliceable` is False if a slice would not be a valid batch.
    """

    axes: Mapping[str, int | None] = field(default_factory=dict)
    is_sliceable: bool = True

    def get_axis(self, path: str, part: Any, sample_count: int) -> int | None:
        """Return the sample axis of `part` in a batch of `sample_count`, or None if shared."""
        if path in self.axes:
            return None if part is None else self.axes[path]
        if isinstance(part, list) and self.axes:
            return None  # an inferred layout lists every per-sample list
        is_batched = isinstance(part, Tensor | PackedSequence | list)
        return 0 if is_batched and get_shape(part)[:1] == (sample_count,) else None


def get_shape(part: Any) -> tuple[int, ...]:
    """Return a tensor's shape, (item count,) for a sequence of samples, and () for other values."""
    if isinstance(part, PackedSequence):
        return (int(part.batch_sizes[0]),)
    if isinstance(part, Tensor):
        return tuple(part.shape)
    return (len(part),) if isinstance(part, list | tuple) else ()


def map_parts(
    function: Callable[[str, Any], Any],
    tree: Any,
    is_part: Callable[[str, Any], bool],
    path: str = "",
) -> Any:
    """Return `tree` with `function(path, part)` for each leaf and each node that `is_part`."""
    if isinstance(tree, PackedSequence) or tree_is_leaf(tree) or is_part(path, tree):
        return function(path, tree)
    children, spec = tree_flatten_with_path(tree, is_leaf=lambda node: node is not tree)
    mapped = [map_parts(function, child, is_part, path + keystr(key)) for key, child in children]
    return tree_unflatten(mapped, spec)


def collect_parts(tree: Any, is_part: Callable[[str, Any], bool]) -> dict[str, Any]:
    """Return the leaves of `tree` and the nodes that `is_part` accepts, by path."""
    parts: dict[str, Any] = {}
    map_parts(parts.setdefault, tree, is_part)
    return parts


def slice_part(part: Any, axis: int, start: int, stop: int) -> Any:
    """Return samples `start` to `stop` of `part`, whose sample axis is `axis`."""
    if isinstance(part, PackedSequence):
        sequences = unpack_sequence(part)[start:stop]
        return pack_sequence(sequences, enforce_sorted=part.sorted_indices is None)
    return part.narrow(axis, start, stop - start) if isinstance(part, Tensor) else part[start:stop]


def concatenate_parts(parts: Sequence[Any], axis: int) -> Any:
    """Return the samples of all `parts` as one part, joined along `axis`."""
    if isinstance(parts[0], PackedSequence):
        sequences = [sequence for part in parts for sequence in unpack_sequence(part)]
        return pack_sequence(sequences, enforce_sorted=False)
    if isinstance(parts[0], Tensor):
        return torch.cat(list(parts), axis)
    return type(parts[0])(chain(*parts))
