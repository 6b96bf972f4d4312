"""Measure how much time int8 saves in each layer."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from prunus.runtimes.generation_request import create_timed_call
from prunus.runtimes.interface import ExportedModel, Geometry
from prunus.runtimes.latency_table import LatencyTable, LayerWidths
from prunus.runtimes.probes import ProbeBuilder
from prunus.structure.edits import copy_model
from prunus.structure.windows import compute_windows

# Of a layer's float latency. A layer that int8 does not speed up still becomes smaller.
_MIN_SAVED_FRACTION = 0.1


def measure_int8_savings(exported: ExportedModel, layers: Sequence[str]) -> dict[str, float]:
    """Return the milliseconds that int8 saves in the timed call, for `layers` that have a probe.

    Those are the linear layers and convolutions. This is a collective.
    """
    source, model = exported.source, copy_model(exported.float_model.model, share_weights=True)
    calls: list[tuple[str, Geometry, LayerWidths]] = []

    def record_call(name: str, layer: Any, args: Any) -> None:
        if not (args and args[0].numel()) or args[0].is_nested:
            return
        shape = args[0].shape
        if isinstance(layer, nn.Linear):
            widths = layer.in_features, layer.out_features, 1
            calls.append((name, Geometry((math.prod(shape[:-1]),)), widths))
        elif len(shape) == len(kernel := layer.kernel_size) + 2:
            options = {key: getattr(layer, key) for key in ("stride", "padding", "dilation")}
            strides, dilations, _, pads = zip(*compute_windows((), options, kernel), strict=True)
            positions = (shape[0], *shape[2:])
            geometry = Geometry(positions, kernel, strides, tuple(map(max, pads)), dilations)
            calls.append((name, geometry, (layer.in_channels, layer.out_channels, layer.groups)))

    for name in layers:
        layer = model.get_submodule(name)
        if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d):
            layer.register_forward_pre_hook(partial(record_call, name))
    with torch.no_grad():
        create_timed_call(model, source.example)()

    parameter, threads = next(model.parameters()), source.threads or torch.get_num_threads()
    runtime, device, dtype = exported.float_model.runtime, parameter.device, parameter.dtype
    tables = [
        LatencyTable(ProbeBuilder(runtime, is_int8, threads, device, dtype))
        for is_int8 in (False, True)
    ]
    savings: dict[str, float] = {}
    for name, geometry, widths in calls:
        float_ms, int8_ms = (table.measure_layer(geometry, [widths])[0] for table in tables)
        saved_ms = max(float_ms - int8_ms, _MIN_SAVED_FRACTION * float_ms)
        savings[name] = savings.get(name, 0.0) + saved_ms
    return savings
