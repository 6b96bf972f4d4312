"""Build latency probes directly as ONNX graphs. Exporting each from PyTorch would take seconds."""

import math
from typing import Any

import numpy as np

from prunus.errors import import_optional
from prunus.runtimes.interface import LayerSpec

INPUT_NAME = "x"

# A small layer is repeated on one input. That amortizes the call overhead and the conversion to
# the runtime's memory layout, neither of which a layer inside a model pays.
_SMALL_LAYER_REPEAT_COUNT, _SMALL_LAYER_MACS, _SMALL_LAYER_WEIGHTS = 4, 2e8, 1e6
_POINTWISE_REPEAT_COUNT = 16


def build_probe_graph(spec: LayerSpec) -> tuple[bytes, int]:
    """Return a serialized ONNX model for `spec`, and how many times it repeats the operation."""
    builder, geometry = _GraphBuilder(spec.input_shape), spec.geometry
    if spec.output_count is None:
        value = INPUT_NAME
        for _ in range(_POINTWISE_REPEAT_COUNT):
            scale = builder.add_weight((spec.input_count,), is_int8=False)
            value = builder.add_node("LayerNormalization", value, scale)
        return builder.serialize_model([value]), _POINTWISE_REPEAT_COUNT

    shape = (spec.output_count, spec.input_count // spec.groups, *geometry.kernel)
    macs = math.prod(shape) * math.prod(geometry.input_positions) / math.prod(geometry.stride)
    is_small = macs < _SMALL_LAYER_MACS and math.prod(shape) < _SMALL_LAYER_WEIGHTS
    quantize = builder.add_qdq_pair if spec.is_int8 else str
    inputs, outputs = quantize(INPUT_NAME), []
    for _ in range(_SMALL_LAYER_REPEAT_COUNT if is_small else 1):
        if geometry.kernel:
            value = builder.add_node(
                "Conv",
                inputs,
                builder.add_weight(shape, spec.is_int8),
                strides=geometry.stride,
                pads=geometry.padding * 2,
                dilations=geometry.dilation,
                group=spec.groups,
            )
            # Pooling makes the cost of converting and copying the output negligible.
            outputs.append(quantize(builder.add_node("GlobalAveragePool", quantize(value))))
        else:
            weight = builder.add_weight(shape[::-1], spec.is_int8)
            outputs.append(builder.add_node("MatMul", inputs, weight))
    return builder.serialize_model(outputs), len(outputs)


class _GraphBuilder:
    """An ONNX graph with one float input. Each `add_` method returns the new value's name."""

    def __init__(self, input_shape: tuple[int, ...]) -> None:
        self._input_shape = input_shape
        self._onnx = import_optional("onnx", "onnx")
        self._nodes, self._constants = list[Any](), list[Any]()
        self._generator = np.random.default_rng(0)

    def add_node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        output = f"value{len(self._nodes)}"
        self._nodes.append(self._onnx.helper.make_node(op_type, inputs, [output], **attributes))
        return output

    def add_constant(self, value: Any) -> str:
        name = f"constant{len(self._constants)}"
        self._constants.append(self._onnx.numpy_helper.from_array(np.asarray(value), name))
        return name

    def add_weight(self, shape: tuple[int, ...], is_int8: bool) -> str:
        # Random values prevent the runtime from merging the repeated layers.
        values = self._generator.integers(-63, 64, shape, np.int8)
        if not is_int8:
            return self.add_constant(values * np.float32(0.001))
        operands = (values, np.float32(0.001), np.int8(0))
        return self.add_node("DequantizeLinear", *map(self.add_constant, operands))

    def add_qdq_pair(self, value: str) -> str:
        """Quantize and dequantize `value`, which makes the runtimes select integer kernels."""
        scale, zero_point = self.add_constant(np.float32(0.05)), self.add_constant(np.uint8(0))
        quantized = self.add_node("QuantizeLinear", value, scale, zero_point)
        return self.add_node("DequantizeLinear", quantized, scale, zero_point)

    def serialize_model(self, output_names: list[str]) -> bytes:
        helper, float_type = self._onnx.helper, self._onnx.TensorProto.FLOAT
        inputs = [helper.make_tensor_value_info(INPUT_NAME, float_type, self._input_shape)]
        outputs = [helper.make_tensor_value_info(name, float_type, None) for name in output_names]
        graph = helper.make_graph(self._nodes, "probe", inputs, outputs, self._constants)
        model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 18)])
        return model.SerializeToString()
