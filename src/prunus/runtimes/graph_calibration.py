"""Collect the activation statistics of an ONNX graph in one pass over the calibration inputs."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from prunus.quantization.activations import ActivationStatistics
from prunus.quantization.rounding import InputMoments
from prunus.runtimes.file_model import Feed, Session, TemporaryDirectory
from prunus.runtimes.graph import ONNX_FILE
from prunus.runtimes.graph_editor import import_ir
from prunus.runtimes.graph_layers import Activation, find_int8_region, get_input

_MOMENT_ROW_COUNT = 4096  # input rows of each layer, over all feeds
_MAX_SAMPLES_PER_FEED = 4


@dataclass
class Calibration:
    """The statistics of `activations`, and by name each value's rank and each layer's moments."""

    activations: dict[Activation, ActivationStatistics]
    ranks: dict[str, int] = field(default_factory=dict)
    moments: dict[str, InputMoments] = field(default_factory=dict)


def calibrate_graph(
    model: Any,
    layers: Collection[Any],
    feeds: Sequence[Feed],
    open_session: Callable[[Path], Session],
    *,
    collects_moments: bool,
    has_external_data: bool,
) -> Calibration:
    """Run `model` on `feeds`, and return the statistics that quantizing `layers` needs."""
    region = find_int8_region(model.graph, {node for node in layers if node.op_type == "Conv"})
    values = {get_input(layer): layer.inputs[0] for layer in layers}
    values |= {(value.name, 1): value for value in region.values()}
    calibration = Calibration({activation: ActivationStatistics() for activation in values})
    readers = defaultdict(list)  # products that read one activation share its moments
    for layer in layers if collects_moments else ():
        readers[layer.name if layer.op_type == "Conv" else get_input(layer)].append(layer)
    for group in readers.values():
        calibration.moments |= dict.fromkeys((layer.name for layer in group), InputMoments())

    directory, outputs = TemporaryDirectory(), model.graph.outputs
    output_count, file = len(outputs), directory.path / ONNX_FILE
    outputs.extend(
        value
        for value in dict.fromkeys(values.values())
        if not (value.is_graph_output() or value.is_graph_input())
    )
    names = [value.name for value in outputs]
    import_ir().save(model, file, external_data=f"{ONNX_FILE}.data" if has_external_data else None)
    while len(outputs) > output_count:
        outputs.pop()

    session, generator = open_session(file), torch.Generator().manual_seed(0)
    row_count = math.ceil(_MOMENT_ROW_COUNT / len(feeds))
    for feed in feeds:
        arrays = feed | dict(zip(names, session.run(feed), strict=True))
        for (name, axis), statistics in calibration.activations.items():
            calibration.ranks[name] = arrays[name].ndim
            statistics.add_batch(_group_by_channel(torch.from_numpy(arrays[name]), axis))
        for layer, *_ in readers.values():
            inputs = torch.from_numpy(arrays[layer.inputs[0].name])
            if inputs.numel():
                rows = _sample_rows(layer, inputs, row_count, generator)
                calibration.moments[layer.name].add_rows(rows)
        del arrays
    return calibration


def _group_by_channel(values: Tensor, axis: int) -> Tensor:
    """Return `values`, whose channel axis is `axis`, as (samples, channels, positions)."""
    if axis == 1:
        return values.flatten(2)
    # A product's input has no known sample axis, so equal slices of its rows stand for samples.
    row_count = math.prod(values.shape[:-1])
    sample_count = math.gcd(row_count, _MAX_SAMPLES_PER_FEED)
    return values.reshape(sample_count, row_count // sample_count, values.shape[-1]).mT


def _sample_rows(layer: Any, inputs: Tensor, row_count: int, generator: torch.Generator) -> Tensor:
    """Return up to `row_count` vectors that the weight multiplies, as (groups, rows, inputs)."""
    if layer.op_type == "Conv":
        patches, position_rank = _unfold_patches(layer, inputs), inputs.ndim - 1
    else:
        patches, position_rank = inputs.reshape(-1, inputs.shape[-1]), 1
    positions = patches.shape[:position_rank]
    indices = torch.randperm(math.prod(positions), generator=generator)[:row_count]
    rows = patches[torch.unravel_index(indices, positions)]
    return rows.reshape(len(indices), layer.attributes.get_int("group", 1), -1).transpose(0, 1)


def _unfold_patches(layer: Any, inputs: Tensor) -> Tensor:
    """Return the patches that the convolution `layer` reads, as (N, *positions, C, *kernel)."""
    kernel = tuple(layer.inputs[1].shape)[2:]
    rank, get_ints = len(kernel), layer.attributes.get_ints
    pads, strides = get_ints("pads", [0] * 2 * rank), get_ints("strides", [1] * rank)
    dilations = get_ints("dilations", [1] * rank)
    extents = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
    padding = []
    for axis in reversed(range(rank)):
        # With auto_pad, `pads` is absent and the input may be smaller than the kernel.
        shortfall = extents[axis] - inputs.shape[2 + axis] - pads[axis]
        padding += [pads[axis], max(pads[rank + axis], shortfall)]
    patches = F.pad(inputs, padding) if any(padding) else inputs
    for axis in range(rank):
        patches = patches.unfold(2 + axis, extents[axis], strides[axis])[..., :: dilations[axis]]
    return patches.movedim(1, 1 + rank)
