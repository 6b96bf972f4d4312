"""Rules for operations that rearrange a tensor's axes."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from prunus.structure.rules.registry import (
    UnsupportedError,
    normalize_dims,
    parse_integers,
    register_operations,
)
from prunus.structure.sizes import AxisLength, SymbolicSize, to_plain_int
from prunus.structure.trace import Axes, Axis, TracedTensor
from prunus.structure.wiring import Wiring

_INFERRED = -1
HEAD_COUNT_PATTERN = r".*heads|n_?head|num_head"


def get_symbolic_shape(value: TracedTensor) -> list[int]:
    """Return the shape of `value` as symbolic sizes."""
    return [SymbolicSize(n, AxisLength(value, dim)) for dim, n in enumerate(value.shape)]


def _match_spans(
    before: Sequence[int], after: Sequence[int]
) -> Iterator[tuple[list[int], list[int]]]:
    """Yield the minimal runs of axes in `before` and `after` that hold the same elements."""
    input_dims, output_dims = (
        iter(d for d, n in enumerate(shape) if n != 1) for shape in (before, after)
    )
    for first in input_dims:
        source, target = [first], [next(output_dims)]
        while difference := math.prod(before[d] for d in source) - math.prod(
            after[d] for d in target
        ):
            if difference < 0:
                source.append(next(input_dims))
            else:
                target.append(next(output_dims))
        yield source, target


def _reshape_axes(wiring: Wiring, x: TracedTensor, sizes: Sequence[Any]) -> Axes:
    """Return the axes of `x` reshaped to `sizes`. One output axis per span is prunable."""
    shape = wiring.output.shape
    if 0 in shape:
        return (None,) * len(shape)
    axes: list[Axis] = [None] * len(shape)
    for source, target in _match_spans(x.shape, shape):
        labeled = [(d, axis) for d in source if (axis := x.axes[d]) is not None]
        if not labeled:
            continue
        (dim, labels), *others = labeled
        wiring.pin(*(axis for _, axis in others), why="merges it with another prunable axis")
        if len(source) > 1:
            spread = labels.reshape([-1 if d == dim else 1 for d in source])
            labels = np.broadcast_to(spread, [x.shape[d] for d in source]).ravel()
        prunable_dim = target[0]
        if len(target) > 1:
            options = _rank_prunable_dims(wiring, labels, target, sizes)
            if not options:
                wiring.pin(labels, why="splits it into axes of fixed sizes")
                continue
            prunable_dim = options[wiring.get_attempt_count() % len(options)]
            labels = wiring.tie_slices(
                labels, [shape[d] for d in target], target.index(prunable_dim)
            )
            if len(options) > 1:
                wiring.record_alternative(labels)
            if wiring.in_attention:
                wiring.hint_attribute(HEAD_COUNT_PATTERN, labels)
        axes[prunable_dim] = labels
        if sizes[prunable_dim] != _INFERRED:
            wiring.sized(sizes[prunable_dim], labels)
    return tuple(axes)


def _rank_prunable_dims(
    wiring: Wiring, labels: Any, target: list[int], sizes: Sequence[Any]
) -> list[int]:
    """Return the dimensions in `target` that could carry `labels`, in order of preference."""
    shape = wiring.output.shape
    grid = labels.reshape([shape[d] for d in target])

    def get_priority(dim: int) -> tuple[bool, int]:
        slices = np.moveaxis(grid, target.index(dim), 0).reshape(shape[dim], -1)
        reverses_merge = bool((slices == slices[:, :1]).all())
        # Prefer heads to their features, and otherwise the longer axis for finer granularity.
        return reverses_merge, -dim if wiring.in_attention else shape[dim]

    candidates = [d for d in target if sizes[d] == _INFERRED or wiring.can_change(sizes[d])]
    return sorted(candidates, key=get_priority, reverse=True)


@register_operations("view reshape")
def propagate_reshape(wiring: Wiring, input: TracedTensor, *args: Any, **kwargs: Any) -> Axes:
    sizes = parse_integers(args, kwargs, "shape", "size")
    if not all(isinstance(size, int | np.integer | TracedTensor) for size in sizes):
        raise UnsupportedError
    return _reshape_axes(wiring, input, [size if isinstance(size, int) else 0 for size in sizes])


@register_operations("view_as reshape_as")
def propagate_reshape_as(wiring: Wiring, input: TracedTensor, other: TracedTensor) -> Axes:
    return _reshape_axes(wiring, input, get_symbolic_shape(other))


@register_operations("flatten ravel squeeze unsqueeze atleast_1d atleast_2d atleast_3d")
def propagate_merge_or_insert(
    wiring: Wiring, input: TracedTensor, *args: Any, **kwargs: Any
) -> Axes:
    return _reshape_axes(wiring, input, [_INFERRED] * wiring.output.ndim)


@register_operations("unflatten")
def propagate_unflatten(
    wiring: Wiring, input: TracedTensor, dim: int, sizes: Sequence[int]
) -> Axes:
    dim %= input.ndim
    return _reshape_axes(
        wiring, input, [_INFERRED] * dim + [*sizes] + [_INFERRED] * (input.ndim - dim - 1)
    )


@register_operations("permute")
def propagate_permute(wiring: Wiring, input: TracedTensor, *args: Any, **kwargs: Any) -> Axes:
    return tuple(input.axes[dim] for dim in parse_integers(args, kwargs, "dims"))


@register_operations("transpose swapaxes swapdims mT mH")
def propagate_transpose(
    wiring: Wiring, input: TracedTensor, dim0: int = -2, dim1: int = -1
) -> Axes:
    axes = list(input.axes)
    axes[dim0], axes[dim1] = axes[dim1], axes[dim0]
    return tuple(axes)


@register_operations("t T H")
def propagate_reverse_axes(wiring: Wiring, input: TracedTensor) -> Axes:
    return input.axes[::-1]


@register_operations("movedim moveaxis")
def propagate_movedim(wiring: Wiring, input: TracedTensor, source: Any, destination: Any) -> Axes:
    moves = dict(zip(*(normalize_dims(d, input.ndim) for d in (destination, source)), strict=True))
    rest = (dim for dim in range(input.ndim) if dim not in moves.values())
    return tuple(input.axes[moves[d] if d in moves else next(rest)] for d in range(input.ndim))


def _pad_rank(x: TracedTensor, rank: int) -> list[tuple[int, Axis]]:
    return [(1, None)] * (rank - x.ndim) + list(zip(x.shape, x.axes, strict=True))


@register_operations("expand broadcast_to")
def propagate_expand(wiring: Wiring, input: TracedTensor, *args: Any, **kwargs: Any) -> Axes:
    axes = []
    sizes = parse_integers(args, kwargs, "size")
    for size, (length, axis) in zip(sizes, _pad_rank(input, len(sizes)), strict=True):
        if length != 1 and size != _INFERRED:
            wiring.sized(size, axis)
        axes.append(wiring.create_axis(size) if length == 1 else axis)
    return tuple(axes)


@register_operations("expand_as")
def propagate_expand_as(wiring: Wiring, input: TracedTensor, other: TracedTensor) -> Axes:
    return wiring.broadcast_axes(other, input)


@register_operations("repeat tile")
def propagate_repeat(wiring: Wiring, input: TracedTensor, *args: Any, **kwargs: Any) -> Axes:
    times = parse_integers(args, kwargs, "repeats", "dims")
    times = [1] * (wiring.output.ndim - len(times)) + times
    return tuple(
        wiring.create_axis(n)
        if length == 1
        else None
        if axis is None
        else np.tile(axis, to_plain_int(n))
        for n, (length, axis) in zip(times, _pad_rank(input, len(times)), strict=True)
    )


@register_operations("repeat_interleave")
def propagate_repeat_interleave(
    wiring: Wiring, input: TracedTensor, repeats: Any, dim: int, **kwargs: Any
) -> Axes:
    axes = list(input.axes)
    axis = axes[dim]
    if isinstance(repeats, TracedTensor):
        axes[dim] = wiring.join(axis, *repeats.axes, None)
    elif input.shape[dim] == 1:
        axes[dim] = wiring.create_axis(repeats)
    elif axis is not None:
        axes[dim] = np.repeat(axis, to_plain_int(repeats))
    return tuple(axes)


@register_operations("flip")
def propagate_flip(wiring: Wiring, input: TracedTensor, *args: Any, **kwargs: Any) -> Axes:
    dims = normalize_dims(parse_integers(args, kwargs, "dims"), input.ndim)
    return tuple(a[::-1] if d in dims and a is not None else a for d, a in enumerate(input.axes))


@register_operations("pixel_shuffle pixel_unshuffle")
def propagate_pixel_shuffle(wiring: Wiring, input: TracedTensor, *args: Any, **kwargs: Any) -> Axes:
    *batch, channels, height, width = input.axes
    wiring.pin(height, width)
    before, after = input.shape[-3], wiring.output.shape[-3]
    if channels is not None:
        reduces_channels = after < before
        channels = (
            wiring.tie_slices(channels, (after, -1), 0)
            if reduces_channels
            else channels.repeat(after // before)
        )
    return (*batch, channels, None, None)


@register_operations("channel_shuffle native_channel_shuffle")
def propagate_channel_shuffle(wiring: Wiring, input: TracedTensor, groups: int) -> Axes:
    batch, channels, *rest = input.axes
    if channels is not None:
        groups = to_plain_int(groups)
        channels = wiring.tie_slices(channels, (groups, len(channels) // groups), 1).repeat(groups)
    return (batch, channels, *rest)
