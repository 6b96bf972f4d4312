"""Write the int8 forms of one ONNX graph, for any runtime, from a single calibration.

Calibrated layers are marked with QuantizeLinear and DequantizeLinear nodes. Each runtime's
compiler fuses those into its own integer kernels.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from prunus.quantization.int8 import find_quantized_layers
from prunus.quantization.plan import PackedSource, QuantizationPlan
from prunus.runtimes.file_model import Feed, Session, TemporaryDirectory
from prunus.runtimes.graph import ONNX_FILE, Graph, Node
from prunus.runtimes.graph_calibration import calibrate_graph
from prunus.runtimes.graph_editor import GraphEditor, get_constant, import_ir, remove_unused_nodes
from prunus.runtimes.graph_int8 import (
    Int8Initializer,
    quantize_weights,
    rewrite_product,
)
from prunus.runtimes.graph_layers import (
    Activation,
    find_int8_region,
    get_bias,
    get_input,
    get_weight_axis,
    has_default_attributes,
    restore_layout,
)
from prunus.runtimes.graph_packed import write_packed_weights
from prunus.runtimes.graph_parameters import (
    Int8Parameters,
    compute_parameters,
    read_smoothed_weight,
)
from prunus.runtimes.graph_smoothing import (
    divide_channels,
    replace_constant,
    restore_channels,
)


@dataclass(frozen=True)
class Int8Target:
    """What a runtime's integer kernels can do."""

    has_dynamic_kernels: bool  # ONNX Runtime's operators that compute a range on each call
    has_float_convolution_output: bool


class GraphQuantizer:
    """Quantizes any subset of the layers of `graph` for `target`. It calibrates once, on `feeds`.

    Without `compensates_rounding`, weights round to the nearest value, which is faster.
    """

    def __init__(
        self,
        graph: Graph,
        target: Int8Target,
        feeds: Sequence[Feed],
        open_session: Callable[[Path], Session],
        *,
        compensates_rounding: bool,
    ) -> None:
        self._graph, self._target, self._feeds = graph, target, feeds
        self._open_session, self._compensates_rounding = open_session, compensates_rounding

    def quantize_graph(self, plan: QuantizationPlan) -> tuple[Graph, list[str]]:
        """Return a new graph with `plan` applied, and the layers that are quantized in it."""
        if plan.packed:
            return self._write_packed_weights(plan.packed)
        nodes = [node for group in self._graph.select_nodes(plan.layers) for node in group]
        # Calibration loads its own copy of the graph, which is released before the next one.
        parameters = self._parameters
        model = import_ir().load(self._graph.file)
        calibrated, names = self._find_calibrated_layers(model), {node.name for node in nodes}
        layers = [layer for layer in calibrated if layer.name in names]
        others = names - {layer.name for layer in layers}
        _GraphWriter(model.graph, parameters, self._target, calibrated).write_layers(
            layers, is_dynamic=plan.scheme == "dynamic"
        )
        quantize_weights(
            model,
            [node for node in nodes if node.name in others],
            use_integer_kernels=self._target.has_dynamic_kernels,
        )
        return self._save_graph(model, nodes)

    def _write_packed_weights(self, source: PackedSource) -> tuple[Graph, list[str]]:
        model = import_ir().load(self._graph.file)
        nodes = write_packed_weights(model, self._graph.nodes, *source)
        # Other kinds of layer, and matrices that the export modified, round to int8.
        layers = find_quantized_layers(source.packed_model)
        groups, rewritten = self._graph.select_nodes(layers), set(nodes)
        others = [node for group in groups for node in group if node not in rewritten]
        quantize_weights(model, others, use_integer_kernels=False)
        return self._save_graph(model, nodes + others)

    def _save_graph(self, model: Any, nodes: Sequence[Node]) -> tuple[Graph, list[str]]:
        """Return `model` as a new file, and the layers whose weights all belong to `nodes`."""
        remove_unused_nodes(model)
        model.graph.sort()
        directory = TemporaryDirectory()
        external_data = f"{ONNX_FILE}.data" if self._graph.has_external_data else None
        import_ir().save(model, directory.path / ONNX_FILE, external_data=external_data)
        initializers = {use.initializer for node in nodes for use in node.weights}
        return replace(self._graph, directory=directory), self._graph.find_int8_layers(initializers)

    def _find_calibrated_layers(self, model: Any) -> list[Any]:
        names = {node.name for node in self._graph.select_nodes(self._graph.layers)[0]}
        nodes = [node for node in model.graph if node.name in names]
        irregular = {
            node.inputs[1]
            for node in nodes
            if not has_default_attributes(node)
            or (node.op_type != "Conv" and len(node.inputs[1].shape) != 2)
        }
        return [node for node in nodes if node.inputs[1] not in irregular]

    @cached_property
    def _parameters(self) -> Int8Parameters:
        model = import_ir().load(self._graph.file)
        if not (layers := self._find_calibrated_layers(model)):
            return Int8Parameters({}, {}, {}, {})
        calibration = calibrate_graph(
            model,
            layers,
            self._feeds,
            self._open_session,
            collects_moments=self._compensates_rounding,
            has_external_data=self._graph.has_external_data,
        )
        return compute_parameters(model.graph, layers, calibration)


class _GraphWriter:
    """Applies `parameters`, which were calibrated for the layers `calibrated`, to `graph`."""

    def __init__(
        self, graph: Any, parameters: Int8Parameters, target: Int8Target, calibrated: Sequence[Any]
    ) -> None:
        self._graph, self._parameters, self._target = graph, parameters, target
        self._convolutions = [layer for layer in calibrated if layer.op_type == "Conv"]
        self._weights: dict[str, Int8Initializer] = {}

    def write_layers(self, layers: Sequence[Any], *, is_dynamic: bool) -> None:
        """Quantize `layers`. With `is_dynamic`, products compute their range on each call."""
        readers = defaultdict(list)
        for layer in layers:
            readers[get_input(layer)].append(layer)
        if convolutions := [layer for layer in layers if layer.op_type == "Conv"]:
            region = find_int8_region(self._graph, set(convolutions))
            self._equalize_convolutions(convolutions)
            self._quantize_region(region, convolutions)
        for activation, products in readers.items():
            if activation[1] == -1:
                self._quantize_products(activation, products, is_dynamic)

    def _equalize_convolutions(self, int8_convolutions: Collection[Any]) -> None:
        """Fold the scales into the biases, and into the weights that stay in float."""
        scales = self._parameters.scales
        region = find_int8_region(self._graph, set(self._convolutions))
        for layer in self._convolutions:
            output_scales = scales.get((region[layer].name, 1))
            if output_scales is not None and (bias := get_constant(get_bias(layer))) is not None:
                replace_constant(layer, 2, bias / output_scales.numpy())
            is_scaled = output_scales is not None or get_input(layer) in scales
            if is_scaled and layer not in int8_convolutions:
                weight = read_smoothed_weight(layer, scales)
                if output_scales is not None:
                    weight /= output_scales.view(len(weight), -1, 1, 1)
                replace_constant(layer, 1, restore_layout(layer, weight).numpy())
        for result in region.values():
            if (output_scales := scales.get((result.name, 1))) is not None:
                restore_channels(result, output_scales, region, self._parameters.ranks[result.name])

    def _quantize_region(self, region: dict[Any, Any], convolutions: Sequence[Any]) -> None:
        results = set(region.values())
        for value in dict.fromkeys([*region.values(), *(node.inputs[0] for node in convolutions)]):
            int8_readers = [node for node in value.consumers() if node in region]
            parameters = self._parameters.ranges[value.name, 1]
            if value not in results:
                _insert_rounding(value, parameters, int8_readers)
            elif int8_readers or not self._target.has_float_convolution_output:
                _insert_rounding(value, parameters, None)
        for layer in convolutions:
            self._dequantize_weight(layer)

    def _quantize_products(
        self, activation: Activation, products: Sequence[Any], is_dynamic: bool
    ) -> None:
        if activation in self._parameters.scales:
            divide_channels(products[0].inputs[0], self._parameters.scales[activation], products)
        if not is_dynamic:
            _insert_rounding(products[0].inputs[0], self._parameters.ranges[activation], products)
        for layer in products:
            if is_dynamic:
                rewrite_product(layer, self._add_weight(layer))
            else:
                self._dequantize_bias(layer, self._parameters.ranges[activation][0])
                self._dequantize_weight(layer)

    def _dequantize_bias(self, layer: Any, input_step: float) -> None:
        """Store the bias of `layer` in int32. ONNX Runtime does so itself only for convolutions."""
        steps = self._parameters.weights[layer.inputs[1].name][1].numpy() * np.float32(input_step)
        if (bias := get_constant(get_bias(layer))) is not None and bias.shape == steps.shape:
            editor, levels = GraphEditor(layer, f"{layer.name}/bias"), np.rint(bias / steps)
            bias = editor.add_node("DequantizeLinear", levels.astype(np.int32), steps, axis=0)
            layer.replace_input_with(2, bias)

    def _add_weight(self, layer: Any) -> Int8Initializer:
        if (name := layer.inputs[1].name) not in self._weights:
            values, step = self._parameters.weights[name]
            axis = get_weight_axis(layer)
            self._weights[name] = Int8Initializer(self._graph, name, values, step, axis)
        return self._weights[name]

    def _dequantize_weight(self, layer: Any) -> None:
        weight, editor = self._add_weight(layer), GraphEditor(layer, layer.name)
        operands = [weight.values, weight.scale]
        if layer.op_type == "Gemm":  # ONNX Runtime fuses it only with explicit zero points
            operands.append(np.zeros(weight.shape[weight.axis], np.int8))
        values = editor.add_node("DequantizeLinear", *operands, axis=weight.axis)
        layer.replace_input_with(1, values)


def _insert_rounding(
    value: Any, parameters: tuple[float, int], readers: Sequence[Any] | None
) -> None:
    """Round `value` to uint8 for `readers`, or for all its consumers if that is None."""
    uses = [use for use in value.uses() if readers is None or use.node in readers]
    anchor = readers[0] if readers else value.producer()
    editor = GraphEditor(anchor, f"{anchor.name}/{value.name}")
    quantized = editor.add_node(
        "QuantizeLinear", value, np.float32(parameters[0]), np.uint8(parameters[1])
    )
    rounded = editor.add_node("DequantizeLinear", quantized, *quantized.producer().inputs[1:])
    for node, index in uses:
        node.replace_input_with(index, rounded)
    if readers is None and value.is_graph_output():
        rounded.name, value.name = value.name, rounded.name
        rounded.type, rounded.shape = value.type, value.shape
        outputs = anchor.graph.outputs
        outputs[:] = [rounded if output is value else output for output in outputs]
