"""Expose the linear projections inside fused attention and recurrent calls.

A fused call is run in stages, and each projection is passed to a visitor with its input. The
visitor may change the projection's weight in place, which the later stages then use.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from prunus.structure.calls import map_tree
from prunus.structure.layers import DenseLayer

ATTENTION_OP = "multi_head_attention_forward"
RECURRENT_OPS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_ATTENTION_SIGNATURE = inspect.signature(F.multi_head_attention_forward)

# Takes a projection's key, input, weight and bias, and returns its output.
Visitor = Callable[[str, Tensor, Tensor, Tensor | None], Tensor]


@dataclass(frozen=True, eq=False)
class Projection(DenseLayer):
    """The linear map `key` of a fused call. A block (i, n) is part i of n along the first axis."""

    key: str = ""
    weight_block: tuple[int, int] = (0, 1)
    bias_block: tuple[int, int] = (0, 1)
    is_time_major: bool = False  # its residual has shape (tokens, samples, channels)
    # A hidden state depends on the weight being fitted, so the original's is used as the input.
    is_teacher_forced: bool = False

    def get_weight_view(self, state: Mapping[str, Tensor]) -> Tensor:
        return state[self.weight or ""].chunk(self.weight_block[1])[self.weight_block[0]]

    def get_bias_view(self, state: Mapping[str, Tensor]) -> Tensor:
        return state[self.bias or ""].chunk(self.bias_block[1])[self.bias_block[0]]


def bind_attention_arguments(args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of a `multi_head_attention_forward` call by name."""
    return dict(_ATTENTION_SIGNATURE.bind(*args, **kwargs).arguments)


def run_attention(func: Any, args: Any, kwargs: dict[str, Any], visit: Visitor) -> Any:
    """Return `func(*args, **kwargs)`, after passing its four projections to `visit`."""
    arguments = bind_attention_arguments(args, kwargs)
    packed_weight, packed_bias = arguments["in_proj_weight"], arguments["in_proj_bias"]

    def swap_layout(tensor: Tensor) -> Tensor:
        return tensor.transpose(0, -2)  # Padding masks have the sample axis first.

    for index, key in enumerate(("query", "key", "value")):
        weight = arguments.get(f"{key[0]}_proj_weight")
        weight = packed_weight.chunk(3)[index] if weight is None else weight
        bias = None if packed_bias is None else packed_bias.chunk(3)[index]
        visit(key, swap_layout(arguments[key]), weight, bias)
    weight, bias = arguments["out_proj_weight"], arguments["out_proj_bias"]
    identity = torch.eye(len(weight), dtype=weight.dtype, device=weight.device)
    context, scores = func(**arguments | {"out_proj_weight": identity, "out_proj_bias": None})
    return swap_layout(visit("output", swap_layout(context), weight, bias)).contiguous(), scores


class RecurrentArguments:
    """The positional `args` of `torch.lstm` and its relatives, for a padded or packed input."""

    def __init__(self, args: Any) -> None:
        # The index of the initial state, which follows the batch sizes of a packed input.
        self._start = 1 + isinstance(args[3], list | tuple)
        self._args = args
        weights, self._has_bias, self.layer_count, _, _, is_bidirectional = args[
            self._start + 1 : self._start + 7
        ]
        self.direction_count = 2 if is_bidirectional else 1
        size = len(weights) // (self.layer_count * self.direction_count)
        self._cells = [weights[start : start + size] for start in range(0, len(weights), size)]
        self.is_time_major = self._start == 1 and not args[-1]

    def get_parameters(self, layer: int, direction: int, *, hidden: bool) -> tuple[Any, Any]:
        """Return the weight and bias that a cell applies to its input, or its `hidden` state."""
        cell = self._cells[layer * self.direction_count + direction]
        return cell[hidden], cell[2 + hidden] if self._has_bias else None

    def select_layer(self, layer: int, x: Tensor) -> list[Any]:
        """Return the arguments that run only `layer`, on `x`."""
        cells = slice(layer * self.direction_count, (layer + 1) * self.direction_count)
        args = [x, *self._args[1:]]
        args[self._start] = map_tree(args[self._start], Tensor, lambda state: state[cells])
        args[self._start + 1] = [tensor for cell in self._cells[cells] for tensor in cell]
        args[self._start + 3] = 1
        return args


def run_recurrence(func: Any, args: Any, kwargs: dict[str, Any], visit: Visitor) -> Any:
    """Return `func(*args, **kwargs)`, after passing each cell's projections to `visit`.

    The input of a hidden projection is the cell's own output, which it receives one step later.
    """
    arguments, x = RecurrentArguments(args), args[0]

    def run_layer(layer: int) -> Tensor:
        # cuDNN expects the weights of a call to fill one buffer.
        with torch.backends.cudnn.flags(enabled=False):
            return func(*arguments.select_layer(layer, x))[0]

    def visit_cells(key: str, layer: int, inputs: Any) -> None:
        for direction, rows in enumerate(inputs):
            parameters = arguments.get_parameters(layer, direction, hidden=key == "hidden")
            rows = rows.transpose(0, 1) if arguments.is_time_major else rows
            visit(f"{key}.{layer}.{direction}", rows, *parameters)

    for layer in range(arguments.layer_count):
        visit_cells("input", layer, [x] * arguments.direction_count)
        visit_cells("hidden", layer, run_layer(layer).chunk(arguments.direction_count, -1))
        if layer + 1 < arguments.layer_count:
            x = run_layer(layer)
    return func(*args, **kwargs)
