"""Rules for dense, grouped, depthwise and transposed convolutions of any rank."""

from typing import Any

import numpy as np

from prunus.structure.rules.registry import register_operations
from prunus.structure.sizes import to_plain_int
from prunus.structure.trace import Axes, Axis, TracedTensor
from prunus.structure.wiring import Product, Wiring

_GROUPS_ARGUMENT_INDEX = 3  # counted after the bias, also in transposed convolutions


@register_operations("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
def propagate_convolution(
    wiring: Wiring,
    input: TracedTensor,
    weight: TracedTensor,
    bias: TracedTensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Axes:
    transposed = "transpose" in wiring.step.site.op
    groups = (
        args[_GROUPS_ARGUMENT_INDEX]
        if len(args) > _GROUPS_ARGUMENT_INDEX
        else kwargs.get("groups", 1)
    )
    dim = input.ndim - weight.ndim + 1
    wiring.pin(*weight.axes[2:], *input.axes[dim + 1 :], why="slides along this axis")
    wiring.mixes("sum")

    # The weight's first axis spans all groups on one side; its second, one group on the other.
    all_groups_axis, one_group_axis = weight.axes[:2]
    input_channels, whole_groups = input.axes[dim], False
    if groups == 1:
        output_channels = one_group_axis if transposed else all_groups_axis
        wiring.join(input_channels, all_groups_axis if transposed else one_group_axis)
    else:
        whole_groups = wiring.prunes_whole_groups(groups, input.shape[dim] // to_plain_int(groups))
        grouped_channels = _constrain_groups(wiring, weight, groups, whole_groups)
        output_channels = grouped_channels if transposed else all_groups_axis
        wiring.join(input_channels, all_groups_axis if transposed else grouped_channels)
        if not whole_groups or weight.shape[1] > 1:
            wiring.record_alternative(output_channels)
    if bias is not None:
        output_channels = wiring.join(output_channels, bias.axes[0])

    strided_tensor = input if transposed else wiring.output
    position_shape = (*strided_tensor.shape[:dim], *strided_tensor.shape[dim + 1 :])
    wiring.record_macs(
        (*position_shape, *weight.shape), (*input.axes[:dim], all_groups_axis, one_group_axis)
    )
    if not weight.dynamic:
        input_axis = None if whole_groups else all_groups_axis if transposed else one_group_axis
        kind = "conv" if groups == 1 and not transposed and dim == 1 else None
        wiring.record_product(Product(kind, input, weight, bias, input_axis, output_channels, dim))  # type: ignore[arg-type]
        wiring.hint_attribute("in_channels", input_channels)
        wiring.hint_attribute("out_channels", output_channels)
    return (*input.axes[:dim], output_channels, *[None] * (weight.ndim - 2))


def _constrain_groups(
    wiring: Wiring, weight: TracedTensor, groups: int, whole_groups: bool
) -> Axis:
    """Keep `groups` equal in size, and return the channels that axis 1 of `weight` spans."""
    all_groups_axis, one_group_axis = weight.axes[:2]
    count = to_plain_int(groups)
    if all_groups_axis is None:
        wiring.pin(one_group_axis)
        return None
    grid = (count, len(all_groups_axis) // count)
    if whole_groups:
        wiring.pin(one_group_axis, why="keeps the size of its groups")
        units = wiring.tie_slices(all_groups_axis, grid, 0)
        wiring.sized(groups, units)
        return units.repeat(weight.shape[1])
    wiring.tie_slices(all_groups_axis, grid, 1)
    return None if one_group_axis is None else np.tile(one_group_axis, count)
