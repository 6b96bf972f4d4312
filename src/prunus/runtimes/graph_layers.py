"""The convolutions and matrix products of an `onnx_ir` graph, and the operations between them."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from prunus.runtimes.graph_editor import get_constant

Activation = tuple[str, int]  # a value's name and its channel axis

# Between int8 convolutions these can stay in int8, which avoids two conversions.
_PASS_THROUGH_OPS = ("Add", "Relu", "Clip", "Concat", "MaxPool", "AveragePool", "GlobalAveragePool")


def has_default_attributes(node: Any) -> bool:
    """Return whether `node` neither scales its operands nor transposes its input, as Gemm can."""
    defaults = {"alpha": 1.0, "beta": 1.0, "transA": 0}
    return all(a.value == defaults.get(name, a.value) for name, a in node.attributes.items())


def get_input(layer: Any) -> Activation:
    """Return the activation that `layer` reads."""
    return layer.inputs[0].name, 1 if layer.op_type == "Conv" else -1


def get_bias(layer: Any) -> Any:
    """Return the bias value of `layer`, or None."""
    return layer.inputs[2] if len(layer.inputs) > 2 else None


def get_weight_axis(layer: Any) -> int:
    """Return the output channel axis of the weight of `layer`."""
    return int(layer.op_type != "Conv" and not layer.attributes.get_int("transB", 0))


def read_weight(layer: Any) -> Tensor:
    """Return a copy of the weight of `layer` as (groups, outputs, inputs, kernel size)."""
    weight = torch.tensor(get_constant(layer.inputs[1])).transpose(0, get_weight_axis(layer))
    group_count = layer.attributes.get_int("group", 1)
    return weight.reshape(group_count, len(weight) // group_count, weight.shape[1], -1)


def restore_layout(layer: Any, weight: Tensor) -> Tensor:
    """Return `weight`, in the layout of `read_weight`, in the layout that `layer` reads."""
    matrix = weight.flatten(0, 1).flatten(1).transpose(0, get_weight_axis(layer))
    return matrix.reshape(tuple(layer.inputs[1].shape))


def get_operands(node: Any) -> list[Any]:
    """Return the inputs of a convolution or pass-through `node` that are activations."""
    return list(node.inputs if node.op_type in ("Add", "Concat") else node.inputs[:1])


def find_int8_region(graph: Any, convolutions: Collection[Any]) -> dict[Any, Any]:
    """Return `convolutions` and the nodes that stay in int8 between them, each with its result.

    The result follows a Relu or Clip that alone reads the node, as an integer kernel includes it.
    """
    inputs, results, region = {node.inputs[0] for node in convolutions}, set[Any](), {}
    for node in graph:
        operands = set(get_operands(node))
        reads_int8 = not results.isdisjoint(operands) and operands - inputs <= results
        if node in convolutions or (node.op_type in _PASS_THROUGH_OPS and reads_int8):
            result, consumers = node.outputs[0], node.outputs[0].consumers()
            is_fused = [each.op_type for each in consumers] in (["Relu"], ["Clip"])
            if is_fused and not result.is_graph_output():
                result = consumers[0].outputs[0]
            region[node] = result
            results.add(result)
    return region
