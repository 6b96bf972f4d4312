"""Rules for operations that select or move positions by index."""

from typing import Any

import numpy as np
import torch

from prunus.structure.calls import flatten_tree
from prunus.structure.rules.registry import UnsupportedError, normalize_dims, register_operations
from prunus.structure.sizes import to_plain_int
from prunus.structure.token_matching import MATCH_TOKENS_OP
from prunus.structure.trace import Axes, Axis, TracedTensor
from prunus.structure.wiring import Wiring

_BY_INDEX = "picks positions along it by index"


def _constrain_bound(wiring: Wiring, axis: Any, index: int) -> None:
    """Require the slice bound `index` to refer to the same position of `axis` after pruning."""
    if 0 < index <= len(axis):
        wiring.sized(index, axis[: to_plain_int(index)])
    elif -len(axis) <= index < 0:
        wiring.sized(-index, axis[to_plain_int(index) :])
        wiring.sized_arguments[id(index)] += 1


def slice_axis(wiring: Wiring, axis: Axis, part: slice) -> Axis:
    """Return `axis[part]`, and constrain the bounds of `part`."""
    if axis is None or (part.start is part.stop is part.step is None):
        return axis
    if not all(isinstance(n, int | None) for n in (part.start, part.stop, part.step)):
        wiring.pin(axis, why=_BY_INDEX)
        return None
    start, stop, step = part.indices(len(axis))
    if step > 1:
        # Pruning blocks of `step` positions preserves the offset of the others.
        if len(axis) % step or start >= step or stop < len(axis):
            wiring.pin(axis, why=_BY_INDEX)
            return None
        return wiring.tie_slices(axis, (len(axis) // step, step), 0)
    for bound in (part.start, part.stop):
        if bound is not None:
            _constrain_bound(wiring, axis, bound)
    return axis[start:stop]


def _pin_index(wiring: Wiring, axis: Axis, index: int) -> None:
    """Pin the positions of `axis` whose removal would shift the position at `index`."""
    if axis is not None:
        wiring.pin(axis[: index + 1] if index >= 0 else axis[index:], why=_BY_INDEX)


def _count_indexed_axes(item: Any) -> int:
    if item is None or item is Ellipsis or isinstance(item, bool):
        return 0
    return item.ndim if isinstance(item, TracedTensor) and item.dtype == torch.bool else 1


def _index_axes(wiring: Wiring, x: TracedTensor, index: Any) -> tuple[list[Axis], int | None]:
    """Return the axes of `x[index]`, and the dimension at which advanced indices insert theirs."""
    nested = isinstance(index, list) and bool(flatten_tree(index, slice | TracedTensor))  # type: ignore[arg-type]
    items = list(index) if isinstance(index, tuple) or nested else [index]
    skipped = [slice(None)] * (x.ndim - sum(map(_count_indexed_axes, items)))
    insert_index = next((i for i, item in enumerate(items) if item is Ellipsis), len(items))
    items[insert_index : insert_index + 1] = skipped
    source = iter(x.axes)
    axes: list[Axis] = []
    advanced: list[int] = []
    for item in items:
        if item is None or isinstance(item, bool):
            axes.append(None)
        elif isinstance(item, slice):
            axes.append(slice_axis(wiring, next(source), item))
        elif isinstance(item, int):
            _pin_index(wiring, next(source), to_plain_int(item))
        else:
            wiring.pin(*(next(source) for _ in range(_count_indexed_axes(item))), why=_BY_INDEX)
            if not isinstance(item, TracedTensor) or item.ndim:
                advanced.append(len(axes))
            wiring.pin(
                *(axis for value in flatten_tree(item, TracedTensor) for axis in value.axes),
                why=_BY_INDEX,
            )
    if not advanced:
        return axes, None
    return axes, advanced[0] if len(set(advanced)) == 1 else 0


@register_operations("getitem")
def propagate_getitem(wiring: Wiring, x: TracedTensor, index: Any) -> Axes:
    axes, insert_index = _index_axes(wiring, x, index)
    if insert_index is not None:
        axes[insert_index:insert_index] = [None] * (wiring.output.ndim - len(axes))
    return tuple(axes)


@register_operations("setitem")
def propagate_setitem(wiring: Wiring, x: TracedTensor, index: Any, value: Any) -> Axes:
    axes, insert_index = _index_axes(wiring, x, index)
    if not isinstance(value, TracedTensor):
        return ()
    if insert_index is not None:
        if any(axis is not None for axis in axes[:insert_index]):
            raise UnsupportedError
        axes = axes[insert_index:]
    for dim in range(-value.ndim, 0):
        if value.shape[dim] != 1:
            wiring.join(value.axes[dim], axes[dim] if -dim <= len(axes) else None)
    return ()


@register_operations("select")
def propagate_select(wiring: Wiring, input: TracedTensor, dim: int, index: int) -> Axes:
    axes = list(input.axes)
    _pin_index(wiring, axes.pop(dim), to_plain_int(index))
    return tuple(axes)


@register_operations("narrow")
def propagate_narrow(
    wiring: Wiring, input: TracedTensor, dim: int, start: int, length: int
) -> Axes:
    axes = list(input.axes)
    axis = axes[dim] = slice_axis(wiring, axes[dim], slice(start, None))
    if axis is not None:
        axes[dim] = axis[: to_plain_int(length)]
        wiring.sized(length, axes[dim])
    return tuple(axes)


def join_except_dims(wiring: Wiring, dims: list[int]) -> Axes:
    """Pin the inputs' axes at `dims`, join their other axes, and return the output's axes."""
    rank = wiring.step.inputs[0].ndim
    same_rank_values = [value for value in wiring.step.inputs if value.ndim == rank]
    wiring.pin(*(axis for value in wiring.step.inputs if value.ndim != rank for axis in value.axes))
    axes: list[Axis] = []
    for dim in range(rank):
        parts = [value for value in same_rank_values if value.shape[dim] != 1]
        is_pinned = dim in dims or len({value.shape[dim] for value in parts}) > 1
        if is_pinned and wiring.is_dead(wiring.step) and len(wiring.step.inputs) == 1:
            # The values of a dead result are irrelevant, so only its shape constrains the input.
            (source,) = wiring.step.inputs
            if wiring.step.site.op == "topk" and (axis := source.axes[dim]) is not None:
                wiring.pin(axis[: wiring.output.shape[dim]], why="needs at least k positions")
                axes.append(None)
                continue
            is_pinned = wiring.output.shape != source.shape
        if is_pinned:
            wiring.pin(*(value.axes[dim] for value in parts))
        axes.append(None if is_pinned else wiring.join(*(value.axes[dim] for value in parts)))
    return tuple(axes)


@register_operations(
    "softmax log_softmax softmin cumsum cumprod cummax cummin logcumsumexp sort argsort gather "
    "scatter scatter_add scatter_reduce index_select index_add index_copy index_fill"
)
def propagate_dim_operation(
    wiring: Wiring, input: TracedTensor, dim: int | None = None, *args: Any, **kwargs: Any
) -> Axes:
    return join_except_dims(
        wiring,
        normalize_dims(-1 if dim is None and "sort" in wiring.step.site.op else dim, input.ndim),
    )


@register_operations("topk diff fft_fft fft_ifft fft_rfft fft_irfft")
def propagate_second_argument_dim(
    wiring: Wiring, input: TracedTensor, _: Any = None, dim: int = -1, *a: Any, **k: Any
) -> Axes:
    return join_except_dims(wiring, normalize_dims(dim, input.ndim))


@register_operations("take_along_dim")
def propagate_take_along_dim(
    wiring: Wiring, input: TracedTensor, indices: TracedTensor, dim: int | None = None
) -> Axes:
    return join_except_dims(wiring, normalize_dims(dim, input.ndim))


@register_operations(MATCH_TOKENS_OP)
def propagate_match_tokens(wiring: Wiring, x: TracedTensor, *args: Any) -> Axes:
    wiring.pin(*x.axes[:2], why=_BY_INDEX)
    wiring.record_macs([wiring.step.measured_macs], x.axes[2:])
    return (None, None)


@register_operations("prunus::merge_tokens")
def propagate_merge_tokens(wiring: Wiring, x: TracedTensor, *args: Any) -> Axes:
    return (None, None, x.axes[2])


@register_operations("local_response_norm")
def propagate_local_response_norm(
    wiring: Wiring, input: TracedTensor, *args: Any, **kwargs: Any
) -> Axes:
    return join_except_dims(wiring, [1])


@register_operations("roll")
def propagate_roll(wiring: Wiring, input: TracedTensor, shifts: Any, dims: Any) -> Axes:
    axes = list(input.axes)
    shifts = [shifts] if isinstance(shifts, int) else shifts
    for shift, dim in zip(shifts, normalize_dims(dims, input.ndim), strict=True):
        if (axis := axes[dim]) is not None:
            if abs(shift) >= len(axis):
                raise UnsupportedError
            _constrain_bound(wiring, axis, -shift)
            wiring.sized_arguments[id(shift)] += 1
            axes[dim] = np.roll(axis, to_plain_int(shift))
    return tuple(axes)


@register_operations("triu tril fft_fft2 fft_ifft2 fft_rfft2 fft_irfft2")
def propagate_last_two_dims(
    wiring: Wiring, input: TracedTensor, *args: Any, dim: Any = (-2, -1), **kwargs: Any
) -> Axes:
    if len(args) > 1:
        raise UnsupportedError
    return join_except_dims(wiring, normalize_dims(dim, input.ndim))
