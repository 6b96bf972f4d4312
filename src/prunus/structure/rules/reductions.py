"""Rules for reductions, pooling and normalization."""

from collections.abc import Sequence
from typing import Any

from prunus.structure.rules.indexing import join_except_dims
from prunus.structure.rules.registry import normalize_dims, register_operations
from prunus.structure.sizes import to_plain_int
from prunus.structure.trace import Axes, TracedTensor
from prunus.structure.wiring import Wiring


def _reduce_axes(wiring: Wiring, x: TracedTensor, dim: Any) -> Axes:
    dims = normalize_dims(None if isinstance(dim, bool) else dim, x.ndim)
    if any(x.axes[d] is not None for d in dims if x.ndim):
        wiring.mixes("statistic")
    if wiring.output.ndim == x.ndim:
        return tuple(None if d in dims else axis for d, axis in enumerate(x.axes))
    return tuple(axis for d, axis in enumerate(x.axes) if d not in dims)


@register_operations(
    "sum nansum mean nanmean var std var_mean std_mean amax amin logsumexp prod any all"
)
def propagate_reduce(
    wiring: Wiring, input: TracedTensor, dim: Any = None, *args: Any, **kwargs: Any
) -> Axes:
    return _reduce_axes(wiring, input, dim)


@register_operations("norm linalg_norm linalg_vector_norm")
def propagate_norm(
    wiring: Wiring, input: TracedTensor, p: Any = 2, dim: Any = None, *args: Any, **kwargs: Any
) -> Axes:
    return _reduce_axes(wiring, input, dim)


@register_operations("max min median argmax argmin")
def propagate_extremum(
    wiring: Wiring, input: TracedTensor, dim: Any = None, *args: Any, **kwargs: Any
) -> Axes:
    if len(wiring.step.inputs) > 1:
        return wiring.broadcast_axes(*wiring.step.inputs)
    indices = wiring.step.outputs[-1]
    if indices.dtype != input.dtype and wiring.is_live(indices):
        wiring.pin(
            *(input.axes[d] for d in normalize_dims(dim, input.ndim)),
            why="returns an index into it",
        )
    return _reduce_axes(wiring, input, dim)


@register_operations("normalize")
def propagate_normalize(wiring: Wiring, input: TracedTensor, *args: Any, **kwargs: Any) -> Axes:
    wiring.mixes("statistic")
    return input.axes


@register_operations("cosine_similarity")
def propagate_cosine_similarity(
    wiring: Wiring, x1: TracedTensor, x2: TracedTensor, dim: int = 1, eps: float = 0
) -> Axes:
    wiring.mixes("statistic")
    axes = list(wiring.broadcast_axes(x1, x2))
    del axes[dim]
    return tuple(axes)


@register_operations(
    " ".join(
        f"{kind}{rank}d{suffix}"
        for kind in ("max_pool", "avg_pool", "lp_pool", "adaptive_max_pool", "adaptive_avg_pool")
        for rank in (1, 2, 3)
        for suffix in ("", "_with_indices")
    )
    + " max_unpool1d max_unpool2d max_unpool3d"
)
def propagate_pool(wiring: Wiring, input: TracedTensor, *args: Any, **kwargs: Any) -> Axes:
    rank = int(wiring.step.site.op.removesuffix("_with_indices")[-2])
    return join_except_dims(wiring, list(range(input.ndim - rank, input.ndim)))


@register_operations("interpolate upsample upsample_nearest upsample_bilinear")
def propagate_interpolate(wiring: Wiring, input: TracedTensor, *args: Any, **kwargs: Any) -> Axes:
    return join_except_dims(wiring, list(range(2, input.ndim)))


@register_operations("grid_sample torchvision::roi_align torchvision::roi_pool")
def propagate_resample(
    wiring: Wiring, input: TracedTensor, coordinates: TracedTensor, *args: Any, **kwargs: Any
) -> Axes:
    batch, channels, *space = input.axes
    wiring.pin(*space, *coordinates.axes[1:])
    batch = wiring.join(
        batch, coordinates.axes[0] if wiring.step.site.op == "grid_sample" else None
    )
    return (batch, channels, *[None] * len(space))


@register_operations("unfold")
def propagate_unfold(wiring: Wiring, input: TracedTensor, *args: Any, **kwargs: Any) -> Axes:
    if wiring.output.ndim > input.ndim:  # the method; torch.nn.functional's has the same name
        dim = (args[0] if args else kwargs["dimension"]) % input.ndim
        return (*join_except_dims(wiring, [dim]), None)
    *batch, channels, height, width = input.axes
    wiring.pin(height, width)
    kernel_size = wiring.output.shape[-2] // input.shape[-3]
    return (*batch, None if channels is None else channels.repeat(kernel_size), None)


@register_operations("fold")
def propagate_fold(wiring: Wiring, input: TracedTensor, *args: Any, **kwargs: Any) -> Axes:
    *batch, columns, blocks = input.axes
    wiring.pin(blocks)
    channels = (
        None if columns is None else wiring.tie_slices(columns, (wiring.output.shape[-3], -1), 0)
    )
    return (*batch, channels, None, None)


def _join_channel_vectors(wiring: Wiring, x: TracedTensor) -> Axes:
    vectors = (value.axes[0] for value in wiring.step.inputs[1:])
    return (x.axes[0], wiring.join(x.axes[1], *vectors), *x.axes[2:])


@register_operations("batch_norm instance_norm")
def propagate_batch_norm(wiring: Wiring, input: TracedTensor, *args: Any, **kwargs: Any) -> Axes:
    axes = _join_channel_vectors(wiring, input)
    wiring.hint_attribute("num_features", axes[1])
    if any(axis is not None for axis in (axes[0], *axes[2:])):
        wiring.mixes("statistic")
    return axes


@register_operations("group_norm")
def propagate_group_norm(
    wiring: Wiring, input: TracedTensor, num_groups: int, *args: Any, **kwargs: Any
) -> Axes:
    axes = _join_channel_vectors(wiring, input)
    wiring.mixes("statistic")
    wiring.hint_attribute("num_channels", channels := axes[1])
    if channels is not None:
        grid = (to_plain_int(num_groups), len(channels) // to_plain_int(num_groups))
        if wiring.prunes_whole_groups(num_groups, grid[1]):
            wiring.sized(num_groups, unit := wiring.tie_slices(channels, grid, 0))
        else:
            unit = wiring.tie_slices(channels, grid, 1)
        wiring.record_alternative(unit)
    return axes


@register_operations("layer_norm rms_norm")
def propagate_layer_norm(
    wiring: Wiring, input: TracedTensor, normalized_shape: Sequence[int], *a: Any, **k: Any
) -> Axes:
    axes = wiring.broadcast_axes(*wiring.step.inputs)
    wiring.mixes("statistic")
    for size, axis in zip(reversed(normalized_shape), reversed(axes), strict=False):
        wiring.sized(size, axis)
    return axes
