"""Rescale the channels of an ONNX graph's activations, without changing what it computes."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from scipy.cluster.hierarchy import DisjointSet
from torch import Tensor

from prunus.quantization.activations import (
    Consumer,
    Smoothing,
    select_smoothing,
)
from prunus.runtimes.graph_calibration import Calibration
from prunus.runtimes.graph_editor import GraphEditor, add_initializer, get_constant
from prunus.runtimes.graph_layers import (
    Activation,
    find_int8_region,
    get_bias,
    get_input,
    get_operands,
    read_weight,
)

# f(x s) = f(x) s for a positive scale s of each channel.
_HOMOGENEOUS_OPS = ("Add", "Relu", "MaxPool", "AveragePool", "GlobalAveragePool")
# The predicted error must fall by this factor to justify a multiplication at run time.
_MIN_GAIN_OF_MULTIPLICATION = 1.5


def plan_smoothing(
    graph: Any, layers: Sequence[Any], calibration: Calibration
) -> dict[Activation, Smoothing]:
    """Return the smoothing of each activation of `calibration` that can have one.

    A matrix product's input is scaled on its own. Between convolutions, the activations that
    pooling, Relu and residual additions connect share scales, which fold into the weights on both
    sides (cross-layer equalization, Nagel et al. 2019).
    """
    activations = calibration.activations

    def describe_consumers(nodes: Iterable[Any]) -> list[Consumer]:
        return [Consumer(activations[get_input(node)], read_weight(node)) for node in nodes]

    # A weight that several nodes read cannot absorb the scales of each.
    scalable = [layer for layer in layers if len(layer.inputs[1].uses()) == 1]
    readers, smoothings = defaultdict(list), {}
    for layer in layers:
        readers[get_input(layer)].append(layer)
    for activation, nodes in readers.items():
        if activation[1] == -1 and all(node in scalable for node in nodes):
            smoothings[activation] = select_smoothing(
                [activations[activation]], describe_consumers(nodes), _MIN_GAIN_OF_MULTIPLICATION
            )

    region = find_int8_region(graph, {layer for layer in layers if layer.op_type == "Conv"})
    producers = {result.name: node for node, result in region.items()}
    groups = DisjointSet(name for name, axis in activations if axis == 1)
    for node, result in region.items():
        for operand in get_operands(node) if node.op_type in _HOMOGENEOUS_OPS else ():
            groups.merge(result.name, operand.name)

    def commutes_with_scales(node: Any) -> bool:
        has_fixed_bias = node.op_type == "Conv" and get_constant(get_bias(node)) is not None
        is_foldable = node in scalable and (has_fixed_bias or get_bias(node) is None)
        return is_foldable or node.op_type in _HOMOGENEOUS_OPS

    for names in map(sorted, groups.subsets()):
        if not all(name in producers and commutes_with_scales(producers[name]) for name in names):
            continue
        results = [region[producers[name]] for name in names]
        statistics = [activations[name, 1] for name in names]
        consumers = [node for result in results for node in result.consumers()]
        convolutions = [node for name in names for node in readers.get((name, 1), ())]
        shapes = {(calibration.ranks[n], len(activations[n, 1].get_mean_squares())) for n in names}
        if (
            convolutions
            and all(commutes_with_scales(node) for node in consumers if node in region)
            and not any(v.is_graph_output() or v.producer().op_type == "Clip" for v in results)
            and len(shapes) == 1  # no addition broadcasts across channels
        ):
            is_folded = all(node in region for node in consumers)
            min_gain = 1.0 if is_folded else _MIN_GAIN_OF_MULTIPLICATION
            smoothing = select_smoothing(statistics, describe_consumers(convolutions), min_gain)
            smoothings |= {(name, 1): smoothing for name in names}
    return smoothings


def divide_channels(value: Any, scales: Tensor, products: Sequence[Any]) -> None:
    """Make `products` read `value` with its last axis divided by `scales`."""
    producer = value.producer()
    if set(value.consumers()) == set(products) and not value.is_graph_output():
        is_norm = producer is not None and producer.op_type == "LayerNormalization"
        parameters = [get_constant(v) for v in producer.inputs[1:]] if is_norm else [None]
        if all(array is not None for array in parameters):
            for index, array in enumerate(parameters, start=1):
                replace_constant(producer, index, array / scales.numpy())
            return
    editor = GraphEditor(products[0], f"{products[0].name}/smooth")
    smoothed = editor.add_node("Mul", value, scales.reciprocal().numpy())
    for node in products:
        node.replace_input_with(0, smoothed)


def restore_channels(value: Any, scales: Tensor, region: Collection[Any], rank: int) -> None:
    """Multiply axis 1 of `value`, which has `rank` axes, by `scales` for nodes outside `region`."""
    if uses := [(node, index) for node, index in value.uses() if node not in region]:
        editor = GraphEditor(uses[0][0], f"{value.name}/restore")
        restored = editor.add_node("Mul", value, scales.view(-1, *[1] * (rank - 2)).numpy())
        for node, index in uses:
            node.replace_input_with(index, restored)


def replace_constant(node: Any, index: int, array: Any) -> None:
    """Make `node` read `array` as input `index`. Other nodes may share the old constant."""
    node.replace_input_with(index, add_initializer(node.graph, f"{node.name}/input_{index}", array))
