"""Store the weights of an ONNX graph as a packed PyTorch model does, and multiply by MatMulNBits.

OpenVINO converts that operator to its own compressed weights.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from prunus.quantization.groups import GROUP_SIZES, pack_levels, pad_columns
from prunus.quantization.packed import PackedWeight, find_packed_layers, get_matrix
from prunus.runtimes.graph import Node
from prunus.runtimes.graph_editor import GraphEditor, add_initializer, import_ir
from prunus.runtimes.graph_layers import get_bias, has_default_attributes

_INT8_ACCURACY_LEVEL = 4  # the kernel rounds each block of its input to int8


class _PackedInitializer:
    """The `blocks` of integers and the `scales` of `layer`, as initializers of `graph`."""

    def __init__(self, graph: Any, name: str, layer: PackedWeight) -> None:
        self.bits, self.shape = layer.weight_format.bits, layer.matrix_shape
        divisors = (size for size in GROUP_SIZES if self.shape[1] % size == 0)
        self.block_size = layer.weight_format.group_size or max(divisors, default=GROUP_SIZES[0])
        levels = pad_columns(layer.get_levels().cpu(), self.block_size)
        self.padded_count = levels.shape[1]
        block_count = self.padded_count // self.block_size
        blocks = pack_levels(levels, self.bits).view(torch.uint8).unflatten(1, (block_count, -1))
        self.blocks = add_initializer(graph, f"{name}_packed", blocks.numpy())
        scales = layer.weight_scale.float().cpu().expand(-1, block_count).numpy()
        data_type = import_ir().DataType
        stored = add_initializer(graph, f"{name}_scale", scales.astype(data_type.BFLOAT16.numpy()))
        self.scales = GraphEditor(graph[0], name).add_node("Cast", stored, to=data_type.FLOAT)


def write_packed_weights(
    model: Any, nodes: Sequence[Node], float_model: nn.Module, packed_model: nn.Module
) -> list[Node]:
    """Give `nodes` of `model`, an export of `float_model`, the weights of `packed_model`.

    Return the nodes that were rewritten. Weights are matched by value, because the exporter renames
    and transposes them.
    """
    candidates = defaultdict(list)
    for name, layer in find_packed_layers(packed_model).items():
        candidates[layer.matrix_shape].append((get_matrix(float_model.get_submodule(name)), layer))
    ir_nodes, readers = {node.name: node for node in model.graph}, defaultdict(list)
    for node in nodes:
        if len(node.weights) == 1:
            readers[node.weights[0].initializer].append(node)
    rewritten = []
    for name, group in readers.items():
        matrix = model.graph.initializers[name].const_value.numpy()
        if matrix.ndim != 2 or not _can_rewrite(group, ir_nodes):
            continue
        matrix = matrix.T if group[0].weights[0].axis else matrix
        matches = (layer for weight, layer in candidates[matrix.shape] if _is_equal(weight, matrix))
        if (match := next(matches, None)) is None:
            continue
        weight = _PackedInitializer(model.graph, name, match)
        for node in group:
            rewrite = _rewrite_embedding if node.op_type == "Gather" else _rewrite_product
            rewrite(ir_nodes[node.name], weight)
        rewritten += group
        model.graph.opset_imports["com.microsoft"] = 1
    return rewritten


def _can_rewrite(readers: Sequence[Node], ir_nodes: Mapping[str, Any]) -> bool:
    """Return whether all `readers` of a matrix are embeddings or products with the same axes."""
    return len({node.weights[0].axis for node in readers}) == 1 and all(
        node.op_type == "Gather"
        or (node.weights[0].index == 1 and has_default_attributes(ir_nodes[node.name]))
        for node in readers
    )


def _is_equal(weight: torch.Tensor, matrix: np.ndarray) -> bool:
    return all(np.array_equal(weight[:n].float().cpu(), matrix[:n]) for n in (1, len(matrix)))


def _rewrite_product(node: Any, weight: _PackedInitializer) -> None:
    editor, x = GraphEditor(node, node.name), node.inputs[0]
    if padding := weight.padded_count - weight.shape[1]:
        # OpenVINO would decompress a weight with a partial block when it loads the file.
        x = editor.add_node("Pad", x, np.array([0, padding]), np.float32(0), np.array([-1]))
    output = editor.add_node(
        "MatMulNBits",
        x,
        weight.blocks,
        weight.scales,
        domain="com.microsoft",
        K=weight.padded_count,
        N=weight.shape[0],
        bits=weight.bits,
        block_size=weight.block_size,
        accuracy_level=_INT8_ACCURACY_LEVEL,
    )
    if (bias := get_bias(node)) is not None:
        output = editor.add_node("Add", output, bias)
    editor.replace_anchor(output)


def _rewrite_embedding(node: Any, weight: _PackedInitializer) -> None:
    """Dequantize only the rows that `node` reads from `weight`, which has 8 bits."""
    editor, indices = GraphEditor(node, node.name), node.inputs[1]
    levels = editor.add_node("Gather", weight.blocks, indices)
    levels = editor.add_node("Cast", levels, to=import_ir().DataType.FLOAT)
    scales = editor.add_node("Gather", weight.scales, indices)
    scales = editor.add_node("Unsqueeze", scales, np.array([-1]))
    rows = editor.add_node("Mul", editor.add_node("Sub", levels, np.float32(128)), scales)
    row_shape = np.array([weight.padded_count])
    shape = editor.add_node("Concat", editor.add_node("Shape", indices), row_shape, axis=0)
    rows = editor.add_node("Reshape", rows, shape)
    if weight.padded_count != weight.shape[1]:
        rows = editor.add_node("Slice", rows, *np.array([[0], [weight.shape[1]], [-1]]))
    editor.replace_anchor(rows)
