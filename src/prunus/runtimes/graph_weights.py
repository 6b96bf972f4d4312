"""Find the weights of an ONNX graph, and store each as exactly one initializer."""

import ast
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from prunus.errors import import_optional
from prunus.runtimes.graph_editor import (
    GraphEditor,
    add_initializer,
    get_constant,
    import_ir,
    remove_unused_nodes,
)

# For each operator: the input indices that can be weights, and the weight's output channel axis.
_WEIGHT_AXES = {
    "Gather": {0: 0},
    "Conv": {1: 0},
    "ConvTranspose": {1: 1},
    "Gemm": {1: 1},
    "MatMul": {0: -2, 1: -1},
    "LSTM": {1: 1, 2: 1},
    "GRU": {1: 1, 2: 1},
    "RNN": {1: 1, 2: 1},
}


@dataclass(frozen=True)
class WeightUse:
    """Input `index` of a node is `initializer`, or its transpose.

    `axis` is the axis of the initializer that holds the node's output channels.
    """

    initializer: str
    index: int
    axis: int
    is_transposed: bool


def get_scopes(node: Any) -> list[str]:
    """Return the names of the modules that enclose `node`, then the name of its operation."""
    return ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))


def get_module_name(node: Any) -> str:
    """Return the name of the innermost module that produced `node`."""
    scopes = (scope for scope in reversed(get_scopes(node)) if scope.startswith("model."))
    return next(scopes, "").removeprefix("model.")


def _get_weight_axes(node: Any) -> dict[int, int]:
    if node.op_type == "Gather" and not "".join(get_scopes(node)[-1:]).startswith("embedding"):
        return {}
    if node.op_type == "Gemm" and node.attributes.get_int("transB", 0):
        return {1: 0}
    return _WEIGHT_AXES.get(node.op_type, {})


def find_weight_uses(node: Any) -> tuple[WeightUse, ...]:
    """Return the float weights that `node` reads, in a graph whose weights are folded."""
    uses = []
    for index, axis in _get_weight_axes(node).items():
        value = node.inputs[index]
        producer = value.producer()
        is_transposed = producer is not None and producer.op_type == "Transpose"
        value = producer.inputs[0] if is_transposed else value
        if not value.is_initializer() or value.const_value.dtype.numpy() != np.float32:
            continue
        rank = len(value.const_value.shape)
        if rank == 2 or (rank > 2 and not is_transposed):
            axis = 1 - axis % 2 if is_transposed else axis % rank
            uses.append(WeightUse(value.name, index, axis, is_transposed))
    return tuple(uses)


def fold_weights(model: Any) -> bool:
    """Precompute each weight that `model` derives from constants. Return whether there was one.

    These are parametrized weights, such as weight_norm's, and the reordered or split weights of
    recurrent and attention layers. A quantizer recognizes only initializers as weights.
    """
    graph, ir = model.graph, import_ir()
    evaluator_class = import_optional("onnx.reference", "onnx").ReferenceEvaluator
    constants = set(graph.initializers.values())
    for node in graph:
        has_subgraph = any(a.type == ir.AttributeType.GRAPH for a in node.attributes.values())
        is_deterministic = not has_subgraph and not node.op_type.startswith("Random")
        if is_deterministic and constants.issuperset(v for v in node.inputs if v is not None):
            constants.update(node.outputs)

    def evaluate_value(value: Any, arrays: dict[Any, np.ndarray]) -> np.ndarray:
        if (array := get_constant(value)) is not None:
            return array
        if value not in arrays:
            node = value.producer()
            inputs = {v.name: evaluate_value(v, arrays) for v in node.inputs if v is not None}
            evaluator = evaluator_class(ir.to_proto(node), opsets=dict(graph.opset_imports))
            arrays.update(zip(node.outputs, evaluator.run(None, inputs), strict=True))
        return arrays[value]

    has_folded = False
    for position, node in enumerate(list(graph)):
        for index in () if node.outputs[0] in constants else _get_weight_axes(node):
            value = node.inputs[index]
            if value in constants and not value.is_initializer():
                name = f"folded_weight_{position}_{index}"
                weight = add_initializer(graph, name, evaluate_value(value, {}))
                node.replace_input_with(index, weight)
                has_folded = True
    remove_unused_nodes(model)
    return has_folded


def share_weights(model: Any) -> None:
    """Replace each weight of `model` that equals another, or its transpose, with a reference."""
    candidates: dict[Any, list[Any]] = defaultdict(list)

    def get_fingerprint(array: np.ndarray) -> Any:
        return array.shape, array[0].tobytes()

    def find_equal_weight(array: np.ndarray) -> Any:
        matches = candidates[get_fingerprint(array)]
        return next((v for v in matches if np.array_equal(v.const_value.numpy(), array)), None)

    # An embedding comes first, so that its table keeps the layout that Gather needs.
    nodes = sorted(model.graph, key=lambda node: node.op_type != "Gather")
    for position, node in enumerate(nodes):
        for use in find_weight_uses(node):
            value = model.graph.initializers[use.initializer]
            array = value.const_value.numpy()
            if use.is_transposed or not array.size:
                continue
            if (equal := find_equal_weight(array)) is not None:
                node.replace_input_with(use.index, equal)
            elif array.ndim == 2 and (equal := find_equal_weight(array.T)) is not None:
                editor = GraphEditor(node, f"tied_{position}_{use.index}")
                node.replace_input_with(use.index, editor.add_node("Transpose", equal, perm=[1, 0]))
            else:
                candidates[get_fingerprint(array)].append(value)
    remove_unused_nodes(model)
