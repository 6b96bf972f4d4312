"""Compute the int8 weights and activation ranges of an ONNX graph from its calibration."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from prunus.quantization.activations import select_range
from prunus.quantization.rounding import round_weight
from prunus.runtimes.graph_calibration import Calibration
from prunus.runtimes.graph_editor import get_constant
from prunus.runtimes.graph_int8 import get_max_level
from prunus.runtimes.graph_layers import (
    Activation,
    find_int8_region,
    get_bias,
    get_input,
    read_weight,
    restore_layout,
)
from prunus.runtimes.graph_smoothing import plan_smoothing

_MAX_BIAS_LEVEL = 2**30  # integer kernels hold bias / (input step × weight step) in 32 bits


@dataclass(frozen=True)
class Int8Parameters:
    """What any subset of a graph's layers is quantized with.

    Activations have smoothing `scales`, and `ranges` as (step, zero point). `weights` maps an
    initializer's name to its int8 values and their steps, and `ranks` a value's name to its rank.
    """

    scales: dict[Activation, Tensor]
    ranges: dict[Activation, tuple[float, int]]
    weights: dict[str, tuple[Tensor, Tensor]]
    ranks: dict[str, int]


def compute_parameters(
    graph: Any, layers: Sequence[Any], calibration: Calibration
) -> Int8Parameters:
    """Return the parameters that quantize `layers`, which are nodes of `graph`."""
    smoothings = plan_smoothing(graph, layers, calibration)
    scales = {key: each.scales for key, each in smoothings.items() if (each.scales != 1).any()}
    ranges = {
        key: select_range(statistics, smoothings.get(key))
        for key, statistics in calibration.activations.items()
    }
    region = find_int8_region(graph, {layer for layer in layers if layer.op_type == "Conv"})
    for node, result in region.items():
        if node.op_type == "MaxPool":  # its integer kernel cannot change the range
            ranges[result.name, 1] = ranges[node.inputs[0].name, 1]
    parameters, readers = Int8Parameters(scales, ranges, {}, calibration.ranks), defaultdict(list)
    for layer in layers:
        readers[layer.inputs[1].name].append(layer)
    for name, nodes in readers.items():
        values, steps = _quantize_weight(nodes, parameters, calibration)
        if nodes[0] in region:
            steps /= scales.get((region[nodes[0]].name, 1), 1.0)
        parameters.weights[name] = values, steps
    return parameters


def _quantize_weight(
    readers: Sequence[Any], parameters: Int8Parameters, calibration: Calibration
) -> tuple[Tensor, Tensor]:
    """Return the int8 values and the output channels' steps of the weight of `readers`."""
    layer, max_level = readers[0], get_max_level()
    weight = read_smoothed_weight(layer, parameters.scales)
    steps = (weight.abs().amax((2, 3)).flatten() / max_level).clamp_min(1e-20)
    for reader in readers:
        if (bias := get_constant(get_bias(reader))) is not None and bias.shape == steps.shape:
            input_step = parameters.ranges[get_input(reader)][0]
            steps = steps.maximum(torch.tensor(bias).abs() / input_step / _MAX_BIAS_LEVEL)
    levels = weight.flatten(2) / steps.view(len(weight), -1, 1)
    moments = calibration.moments.get(layer.name)
    # The errors of a shared weight would cancel on the inputs of only one reader.
    if moments is None or not moments.row_count or len(readers) > 1:
        return restore_layout(layer, levels.round().to(torch.int8)), steps
    input_scales = _get_input_scales(layer, weight, parameters.scales)
    column_scales = input_scales.expand(-1, 1, *weight.shape[2:]).flatten(2)
    return restore_layout(layer, round_weight(levels, moments, column_scales, max_level)), steps


def read_smoothed_weight(layer: Any, scales: Mapping[Activation, Tensor]) -> Tensor:
    """Return `read_weight(layer)`, multiplied by the `scales` that divide its input."""
    weight = read_weight(layer)
    return weight * _get_input_scales(layer, weight, scales)


def _get_input_scales(layer: Any, weight: Tensor, scales: Mapping[Activation, Tensor]) -> Tensor:
    ones = torch.ones(len(weight) * weight.shape[2])
    return scales.get(get_input(layer), ones).view(len(weight), 1, -1, 1)
