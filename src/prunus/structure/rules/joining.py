"""Rules for operations that concatenate, stack, split or pad tensors."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from prunus.structure.rules.indexing import slice_axis
from prunus.structure.rules.registry import UnsupportedError, register_operations
from prunus.structure.sizes import to_plain_int
from prunus.structure.trace import Axes, Axis, TracedTensor
from prunus.structure.wiring import Wiring


def replace_axis(axes: Axes, dim: int, axis: Axis) -> Axes:
    """Return `axes` with the entry at `dim` replaced by `axis`."""
    dim %= len(axes)
    return (*axes[:dim], axis, *axes[dim + 1 :])


@register_operations("cat concat concatenate")
def propagate_cat(wiring: Wiring, tensors: Sequence[TracedTensor], dim: int = 0) -> Axes:
    parts = [part for part in tensors if part.shape != (0,)] or tensors
    rank = wiring.output.ndim
    return tuple(
        wiring.concatenate_axes((part.shape[d], part.axes[d]) for part in parts)
        if d == dim % rank
        else wiring.join(*(part.axes[d] for part in parts))
        for d in range(rank)
    )


@register_operations("hstack column_stack vstack")
def propagate_named_cat(wiring: Wiring, tensors: Sequence[TracedTensor]) -> Axes:
    if any(part.ndim != wiring.output.ndim for part in tensors):
        raise UnsupportedError
    dim = 0 if wiring.step.site.op == "vstack" or wiring.output.ndim == 1 else 1
    return propagate_cat(wiring, tensors, dim)  # type: ignore[return-value]


@register_operations("stack")
def propagate_stack(wiring: Wiring, tensors: Sequence[TracedTensor], dim: int = 0) -> Axes:
    axes = list(wiring.broadcast_axes(*tensors))
    axes.insert(dim % wiring.output.ndim, None)
    return tuple(axes)


@register_operations("broadcast_tensors")
def propagate_broadcast_tensors(wiring: Wiring, *tensors: TracedTensor) -> Axes:
    return wiring.broadcast_axes(*wiring.step.inputs)


@register_operations("unbind")
def propagate_unbind(wiring: Wiring, input: TracedTensor, dim: int = 0) -> Axes:
    axes = list(input.axes)
    wiring.pin(axes.pop(dim))
    return tuple(axes)


def _split_equally(wiring: Wiring, x: TracedTensor, parts: int, dim: int) -> Axes:
    """Tie the `parts` equal chunks of `x` along `dim`, and return the axes of one chunk."""
    axis = x.axes[dim]
    if axis is None or len(axis) % parts:
        wiring.pin(axis, why="divides it unevenly")
        return replace_axis(x.axes, dim, None)
    return replace_axis(x.axes, dim, wiring.tie_slices(axis, (parts, len(axis) // parts), 1))


@register_operations("chunk")
def propagate_chunk(wiring: Wiring, input: TracedTensor, chunks: int, dim: int = 0) -> Axes:
    return _split_equally(wiring, input, to_plain_int(chunks), dim)


@register_operations("glu")
def propagate_glu(wiring: Wiring, input: TracedTensor, dim: int = -1) -> Axes:
    return _split_equally(wiring, input, 2, dim)


@register_operations("tensor_split")
def propagate_tensor_split(
    wiring: Wiring, input: TracedTensor, indices_or_sections: Any, dim: int = 0
) -> Axes | list[Axes]:
    if isinstance(indices_or_sections, int):
        return _split_equally(wiring, input, to_plain_int(indices_or_sections), dim)
    bounds = zip([None, *indices_or_sections], [*indices_or_sections, None], strict=True)
    return [
        replace_axis(input.axes, dim, slice_axis(wiring, input.axes[dim], slice(*b)))
        for b in bounds
    ]


@register_operations("split split_with_sizes")
def propagate_split(
    wiring: Wiring, x: TracedTensor, sizes: Any = None, dim: int = 0, **kwargs: Any
) -> list[Axes]:
    sizes = next(iter(kwargs.values()), sizes)
    axis, lengths = x.axes[dim], [part.shape[dim] for part in wiring.step.outputs]
    if axis is None:
        return [x.axes] * len(lengths)
    parts = [axis[stop - n : stop] for n, stop in zip(lengths, accumulate(lengths), strict=True)]
    for index, part in enumerate(parts):
        size = sizes if isinstance(sizes, int) else sizes[index]
        if len(part) == size:
            wiring.sized(size, part)
        else:
            wiring.pin(axis if wiring.can_change(size) else None, why="divides it unevenly")
    return [replace_axis(x.axes, dim, part) for part in parts]


@register_operations("pad constant_pad_nd")
def propagate_pad(
    wiring: Wiring, input: TracedTensor, pad: Sequence[Any], mode: Any = "constant", value: Any = 0
) -> Axes:
    axes = list(input.axes)
    for index, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        dim = -1 - index
        if axes[dim] is None or before == after == 0:
            continue
        if mode in ("reflect", "replicate", "circular") or min(before, after) < 0:
            axes[dim] = wiring.join(axes[dim], None)
        else:
            left, right = ((to_plain_int(n), wiring.create_axis(n)) for n in (before, after))
            axes[dim] = wiring.concatenate_axes([left, (input.shape[dim], axes[dim]), right])
    return tuple(axes)
