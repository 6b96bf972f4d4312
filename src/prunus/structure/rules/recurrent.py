"""Rules for recurrent layers and cells."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from prunus.structure.calls import flatten_tree
from prunus.structure.rules.registry import register_operations
from prunus.structure.trace import Axes, Axis, TracedTensor
from prunus.structure.wiring import Product, Wiring


def _tile_axis(axis: Axis, times: int) -> Axis:
    return None if axis is None else np.tile(axis, times)


def _join_cell(
    wiring: Wiring,
    x: TracedTensor,
    inputs: Axis,
    state: list[TracedTensor],
    tensors: Sequence[TracedTensor],
) -> None:
    """Join the weights, biases and optional projection in `tensors` of one layer and direction."""
    hidden, inner = state[0].axes[-1], state[-1].axes[-1]
    input_weight, hidden_weight, *rest = tensors
    gates = _tile_axis(inner, input_weight.shape[0] // state[-1].shape[-1])
    wiring.join(gates, *(t.axes[0] for t in tensors if t.ndim == 1 or t not in rest))
    wiring.join(inputs, input_weight.axes[1])
    wiring.join(hidden, hidden_weight.axes[1])
    for weight in (t for t in tensors if t.ndim == 2):
        if weight in rest:
            wiring.join(hidden, weight.axes[0])
            wiring.join(inner, weight.axes[1])
        wiring.record_product(Product(None, x, weight, None, weight.axes[1], weight.axes[0]))
        wiring.record_macs((math.prod(x.shape[:-1]), *weight.shape), weight.axes)


def _constrain_inputs(wiring: Wiring, x: TracedTensor, state: list[TracedTensor]) -> None:
    """Pin the batch and time axes of `x` and `state`, and hint the size attributes."""
    wiring.mixes("sum")
    wiring.pin(*(axis for value in (x, *state) for axis in value.axes[:-1]))
    if state[0].shape == state[-1].shape:
        wiring.join(*(value.axes[-1] for value in state))
    wiring.hint_attribute("input_size", x.axes[-1])
    wiring.hint_attribute("hidden_size", state[-1].axes[-1])


@register_operations("lstm gru rnn_tanh rnn_relu")
def propagate_recurrent(wiring: Wiring, x: TracedTensor, *args: Any) -> list[Axes]:
    packed = isinstance(args[2], list | tuple)
    hx, weights, _, layers, _, _, bidirectional = args[packed : packed + 7]
    state = flatten_tree(hx, TracedTensor)
    _constrain_inputs(wiring, x, state)
    directions = 2 if bidirectional else 1
    outputs = _tile_axis(state[0].axes[-1], directions)
    tensors_per_cell = len(weights) // (layers * directions)
    for index in range(layers * directions):
        inputs = x.axes[-1] if index < directions else outputs
        _join_cell(
            wiring,
            x,
            inputs,
            state,
            weights[index * tensors_per_cell : (index + 1) * tensors_per_cell],
        )
    return [(*[None] * (x.ndim - 1), outputs), *((None, None, s.axes[-1]) for s in state)]


@register_operations("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
def propagate_cell(wiring: Wiring, x: TracedTensor, hx: Any, *weights: TracedTensor | None) -> Axes:
    state = flatten_tree(hx, TracedTensor)
    _constrain_inputs(wiring, x, state)
    _join_cell(wiring, x, x.axes[-1], state, flatten_tree(weights, TracedTensor))
    return (None, state[0].axes[-1])


@register_operations("_pack_padded_sequence _pad_packed_sequence")
def propagate_packing(wiring: Wiring, x: TracedTensor, *args: Any) -> list[Axes]:
    wiring.pin(*x.axes[:-1])
    return [(*[None] * (wiring.output.ndim - 1), x.axes[-1]), (None,)]
