"""Store the weights of an ONNX graph in int8, and multiply in integers without calibrated ranges.

Each weight is quantized once, and every consumer reads that one initializer.
"""

import platform
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prunus.quantization.int8 import quantize_tensor
from prunus.runtimes.graph import Node
from prunus.runtimes.graph_editor import GraphEditor, add_initializer, import_ir
from prunus.runtimes.graph_layers import get_bias, has_default_attributes
from prunus.runtimes.graph_weights import WeightUse


def get_max_level() -> int:
    """Return the largest weight for integer kernels. On x86 without VNNI they add in 16 bits."""
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return 63 if is_x86 and not torch.cpu._is_vnni_supported() else 127


class Int8Initializer:
    """The int8 `values` and `scale` that stand for the initializer `name` of `graph`.

    `scale` broadcasts against `values`, and varies along `axis`.
    """

    def __init__(self, graph: Any, name: str, values: Tensor, scale: Tensor, axis: int) -> None:
        self.axis, self.shape = axis, tuple(values.shape)
        self.values = add_initializer(graph, f"{name}_quantized", values.numpy())
        self.scale = add_initializer(graph, f"{name}_scale", scale.numpy())


def quantize_weights(model: Any, nodes: Sequence[Node], *, use_integer_kernels: bool) -> None:
    """Round the weights of `nodes` in `model` to the nearest int8 values.

    With `use_integer_kernels`, matrix products and LSTMs quantize their inputs on each call and
    use ONNX Runtime's integer operators. An embedding dequantizes the rows that it reads, and any
    other operator reads a dequantized weight.
    """
    ir_nodes = {node.name: node for node in model.graph}
    weights: dict[str, Int8Initializer] = {}
    for node in nodes:
        for use in node.weights:
            if use.initializer not in weights:
                max_level = get_max_level() if use_integer_kernels else 127
                weights[use.initializer] = _replace_initializer(model.graph, node, use, max_level)
    for node in nodes:
        ir_node, use = ir_nodes[node.name], node.weights[0]
        editor, weight = GraphEditor(ir_node, node.name), weights[use.initializer]
        if use.axis != weight.axis:
            continue
        if node.op_type == "Gather" and use.axis == 0:
            _rewrite_embedding(editor, ir_node, weight)
        elif use_integer_kernels and _supports_integer_kernel(ir_node, use, weight):
            rewrite_product(ir_node, weight)
        elif use_integer_kernels and node.op_type == "LSTM" and len(node.weights) == 2:
            _rewrite_lstm(editor, ir_node, [weights[use.initializer] for use in node.weights])
            model.graph.opset_imports["com.microsoft"] = 1


def _replace_initializer(graph: Any, node: Node, use: WeightUse, max_level: int) -> Int8Initializer:
    """Replace the float initializer of `use` with its dequantized int8 form, and return that."""
    original = graph.initializers[use.initializer]
    values, scale = quantize_tensor(torch.tensor(original.const_value.numpy()), use.axis, max_level)
    weight = Int8Initializer(graph, original.name, values, scale, use.axis)
    editor = GraphEditor(graph[0], original.name)
    levels = _cast_to_float(editor, weight.values)
    if node.op_type in ("LSTM", "GRU", "RNN"):
        # These need constant weights in OpenVINO, which folds Cast and Mul only if separated.
        levels = editor.add_node("Round", levels)
    dequantized = editor.add_node("Mul", levels, weight.scale)
    import_ir().convenience.replace_all_uses_with(original, dequantized)
    return weight


def _cast_to_float(editor: GraphEditor, value: Any) -> Any:
    return editor.add_node("Cast", value, to=import_ir().DataType.FLOAT)


def _rewrite_embedding(editor: GraphEditor, node: Any, weight: Int8Initializer) -> None:
    rows, scales = (
        editor.add_node("Gather", v, node.inputs[1]) for v in (weight.values, weight.scale)
    )
    editor.replace_anchor(editor.add_node("Mul", _cast_to_float(editor, rows), scales))


def _supports_integer_kernel(node: Any, use: WeightUse, weight: Int8Initializer) -> bool:
    """Return whether `node` computes x @ weight, with an optional bias."""
    is_product = node.op_type in ("MatMul", "Gemm") and use.index == 1
    return is_product and has_default_attributes(node) and len(weight.shape) == 2


def rewrite_product(node: Any, weight: Int8Initializer) -> None:
    """Replace the product `node` with an integer one that quantizes its input on each call."""
    # ONNX Runtime folds the operations on constants, then fuses the rest into one kernel.
    editor, values = GraphEditor(node, node.name), weight.values
    if weight.axis == 0:
        values = editor.add_node("Transpose", values, perm=[1, 0])
    weight_scale = editor.add_node("Reshape", weight.scale, np.array([-1], np.int64))
    inputs, scale, zero_point = editor.add_node(
        "DynamicQuantizeLinear", node.inputs[0], output_count=3
    )
    product = editor.add_node("MatMulInteger", inputs, values, zero_point, np.int8(0))
    scale = editor.add_node("Mul", scale, weight_scale)
    output = editor.add_node("Mul", _cast_to_float(editor, product), scale)
    if (bias := get_bias(node)) is not None:
        output = editor.add_node("Add", output, bias)
    editor.replace_anchor(output)


def _rewrite_lstm(editor: GraphEditor, node: Any, weights: Sequence[Int8Initializer]) -> None:
    operands, parameters = [*node.inputs, *[None] * (8 - len(node.inputs))], []
    for index, weight in enumerate(weights, start=1):
        direction_count, channel_count, _ = weight.shape
        operands[index] = editor.add_node("Transpose", weight.values, perm=[0, 2, 1])
        scale = weight.scale.const_value.numpy().reshape(1, channel_count)
        parameters += [scale.repeat(direction_count, 0), np.zeros(weight.shape[:2], np.int8)]
    outputs = editor.add_node(
        "DynamicQuantizeLSTM",
        *operands,
        *parameters,
        output_count=3,
        domain="com.microsoft",
        **{name: a.value for name, a in node.attributes.items() if name != "layout"},
    )
    editor.replace_anchor(*outputs[: len(node.outputs)])
