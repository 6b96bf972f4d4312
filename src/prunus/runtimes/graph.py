"""Export a model to ONNX, the form that both file runtimes start from."""

import gc
import logging
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from io import StringIO
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from prunus.errors import PrunusError, summarize_error
from prunus.runtimes.attention import remove_empty_masks, translate_attention
from prunus.runtimes.file_model import TemporaryDirectory
from prunus.runtimes.folding import fold_affine
from prunus.runtimes.graph_editor import import_ir
from prunus.runtimes.graph_weights import (
    WeightUse,
    find_weight_uses,
    fold_weights,
    get_module_name,
    share_weights,
)
from prunus.runtimes.interface import MIN_REPORTED_WEIGHT_SIZE
from prunus.runtimes.shape_constraints import enforce_constraints, read_constraints

ONNX_FILE = "model.onnx"

_PROTOBUF_MAX_BYTES = 1_800_000_000
_CALIBRATED_OPS = ("Conv", "Gemm", "MatMul")
_FOLDING_OPS = ("Conv", "ConvTranspose", "Gemm")
_DEPENDENCY_LOGGERS = ("torch", "onnx", "onnx_ir", "onnxscript", "onnxruntime", "openvino")


@dataclass(frozen=True)
class Node:
    """An ONNX node and its source `module`. `inputs` excludes constants."""

    name: str
    op_type: str
    module: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    weights: tuple[WeightUse, ...]


@dataclass(frozen=True)
class Graph:
    """A float32 ONNX file. `unsupported_weights` names the large constants of no layer."""

    directory: TemporaryDirectory
    nodes: list[Node]
    input_names: list[str]
    unsupported_weights: list[str]
    has_external_data: bool

    @property
    def file(self) -> Path:
        return self.directory.path / ONNX_FILE

    @property
    def layers(self) -> list[str]:
        return list(dict.fromkeys(node.module for node in self.nodes if node.weights))

    def select_nodes(self, layers: Collection[str]) -> tuple[list[Node], list[Node]]:
        """Return the nodes of `layers` that a calibrating quantizer handles, and the others.

        A weight that a layer outside `layers` also reads stays in float, so it is stored once.
        """
        consumers = defaultdict(list)
        for node in self.nodes:
            for use in node.weights:
                consumers[use.initializer].append(node)
        calibrated, uncalibrated = list[Node](), list[Node]()
        for node in (node for node in self.nodes if node.weights):
            tied = [other for use in node.weights for other in consumers[use.initializer]]
            if all(other.module in layers for other in tied):
                use = node.weights[0]
                is_uniform = all((n.op_type, n.weights) == (node.op_type, (use,)) for n in tied)
                is_plain = node.op_type in _CALIBRATED_OPS and use.index and not use.is_transposed
                (calibrated if is_uniform and is_plain else uncalibrated).append(node)
        return calibrated, uncalibrated

    def find_int8_layers(self, int8_initializers: Collection[str]) -> list[str]:
        """Return the layers whose weights are all among `int8_initializers`."""
        float_layers = {
            node.module
            for node in self.nodes
            if any(use.initializer not in int8_initializers for use in node.weights)
        }
        return [layer for layer in self.layers if layer not in float_layers]

    def fix_input_shapes(self, shapes: Mapping[str, Sequence[int]]) -> "Graph":
        """Return a copy whose inputs have the static `shapes`. The runtimes propagate them."""
        ir, directory = import_ir(), TemporaryDirectory()
        model, sizes = ir.load(self.file), dict[str, int]()
        for value in model.graph.inputs:
            sizes.update(zip(map(str, value.shape), shapes[value.name], strict=True))
            value.shape = ir.Shape(shapes[value.name])
        for value in (output for node in model.graph for output in node.outputs):
            if value.shape is not None:
                value.shape = ir.Shape([sizes.get(str(size), size) for size in value.shape])
        external_data = f"{ONNX_FILE}.data" if self.has_external_data else None
        ir.save(model, directory.path / ONNX_FILE, external_data=external_data)
        return replace(self, directory=directory)


@contextmanager
def silence_dependencies() -> Iterator[None]:
    """Silence the warnings, printing and loggers of the exporters and quantizers."""

    def is_from_other_code(record: logging.LogRecord) -> bool:
        return "onnxruntime" not in Path(record.pathname).parts

    with ExitStack() as stack:
        for name in {*_DEPENDENCY_LOGGERS, *logging.root.manager.loggerDict}:
            if name.partition(".")[0] in _DEPENDENCY_LOGGERS:
                logger = logging.getLogger(name)
                stack.callback(logger.setLevel, logger.level)
                logger.setLevel(logging.CRITICAL)
        # ONNX Runtime's quantizer logs to the root logger, and configures it if it has no handler.
        logging.root.addFilter(is_from_other_code)
        stack.callback(logging.root.removeFilter, is_from_other_code)
        logging.root.addHandler(handler := logging.NullHandler())
        stack.callback(logging.root.removeHandler, handler)
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(redirect_stdout(StringIO()))
        stack.enter_context(redirect_stderr(StringIO()))
        yield


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Tracing creates many small objects, which trigger repeated scans of the whole heap."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class OnnxTrace:
    """`model` traced on `inputs`, with the `dynamic_axes` that it allows.

    `axes` are those that stayed dynamic, and `guards` are the conditions that the trace assumed.
    `sample_axis` is the batch axis of the first input.
    """

    _program: Any

    def __init__(
        self,
        model: nn.Module,
        inputs: Mapping[str, Tensor],
        output_names: Sequence[str],
        dynamic_axes: Mapping[str, Sequence[int]],
        sample_axis: int,
    ) -> None:
        shapes = tuple(
            dict.fromkeys(dynamic_axes[n], torch.export.Dim.AUTO) or None for n in inputs
        )
        try:
            with silence_dependencies(), _pause_garbage_collection(), torch.no_grad():
                self._program = torch.onnx.export(
                    model,
                    tuple(inputs.values()),
                    input_names=list(inputs),
                    output_names=[f"{n}_out" if n in inputs else n for n in output_names],
                    dynamic_shapes=(shapes,),
                    dynamo=True,
                    verbose=False,
                    custom_translation_table={
                        torch.ops.aten.scaled_dot_product_attention.default: translate_attention
                    },
                )
                remove_empty_masks(self._program.model)
                if fold_weights(self._program.model):
                    self._program.optimize()  # folds BatchNorm into the new initializers
        except Exception as error:
            raise PrunusError(
                f"The ONNX export failed ({summarize_error(error.__cause__ or error)}). "
                'runtime="torch" needs no export.'
            ) from error
        onnx_model, exported = self._program.model, self._program.exported_program
        values = {node.name: node.meta.get("val") for node in exported.graph.nodes}
        traced_shapes = [values[name].shape for name in exported.graph_signature.user_inputs]
        named_shapes = dict(zip(inputs, traced_shapes, strict=True))
        self.axes, self.guards = read_constraints(named_shapes, sample_axis)
        modules = _find_modules(onnx_model.graph, exported.graph)
        fold_affine(onnx_model.graph)
        share_weights(onnx_model)
        self._nodes = _name_nodes(onnx_model.graph, modules)
        self._name_axes(onnx_model.graph)
        _clear_metadata(onnx_model)

    @property
    def graph(self) -> Any:
        """The `onnx_ir` graph that `save_graph` writes."""
        return self._program.model.graph

    def save_graph(self, constraints: Sequence[Any] = (), *, external_data: bool = False) -> Graph:
        """Write a temporary file, which rejects any input that violates `constraints`.

        `external_data` puts the weights in a second file at any size, which is faster to write.
        """
        model, directory = self._program.model.clone(), TemporaryDirectory()
        graph = model.graph
        if constraints:
            enforce_constraints(graph, self.axes, constraints)
        tensors = {name: value.const_value for name, value in graph.initializers.items()}
        weight_bytes = sum(tensor.nbytes for tensor in tensors.values())
        has_external_data = external_data or weight_bytes > _PROTOBUF_MAX_BYTES
        data_file = f"{ONNX_FILE}.data" if has_external_data else None
        import_ir().save(model, directory.path / ONNX_FILE, external_data=data_file)
        layer_names = {node.name for node in self._nodes if node.weights}
        operands = {v.name for node in graph if node.name in layer_names for v in node.inputs if v}
        weights = operands | {use.initializer for node in self._nodes for use in node.weights}
        unsupported = [
            name.removeprefix("model.")
            for name, tensor in tensors.items()
            if name not in weights and tensor.dtype.is_floating_point()
            if tensor.size >= MIN_REPORTED_WEIGHT_SIZE and tensor.size > max(tensor.shape.numpy())
        ]
        input_names = [value.name for value in graph.inputs]
        return Graph(directory, self._nodes, input_names, unsupported, has_external_data)

    def _name_axes(self, graph: Any) -> None:
        shapes = {value.name: value.shape for value in graph.inputs}
        sizes = {axis.label: shapes[axis.input_name][axis.index] for axis in self.axes.values()}
        names = {str(size): label for label, size in sizes.items() if not isinstance(size, int)}
        for value in (*graph.inputs, *(output for node in graph for output in node.outputs)):
            if value.shape is not None:
                value.shape = type(value.shape)([names.get(str(s), s) for s in value.shape])


def _find_modules(graph: Any, fx_graph: torch.fx.Graph) -> dict[Any, str]:
    """Return the name of the module that each node of `graph` belongs to."""

    def get_fx_module_name(node: Any) -> str:
        path, _ = next(reversed(node.meta.get("nn_module_stack", {}).values()), ("", None))
        return path.partition(".")[2]

    # A layer with a folded BatchNorm has the norm's scope.
    producers = {
        get_fx_module_name(node): get_fx_module_name(node.args[0])
        for node in fx_graph.nodes
        if node.op == "call_function" and "batch_norm" in str(node.target)
    }
    return {
        node: producers.get(name, name) if node.op_type in _FOLDING_OPS else name
        for node, name in zip(graph, map(get_module_name, graph), strict=True)
    }


def _name_nodes(graph: Any, modules: Mapping[Any, str]) -> list[Node]:
    """Name each node of `graph` after its entry in `modules`, and return their descriptions."""
    nodes, variables = [], {value.name for value in graph.inputs}
    for index, node in enumerate(graph):
        module = modules.get(node, "")
        node.name = f"{module}:{node.op_type}_{index}"
        inputs = tuple(v.name for v in node.inputs if v is not None and v.name in variables)
        outputs = tuple(value.name for value in node.outputs)
        variables.update(outputs if inputs else ())
        weights = find_weight_uses(node) if inputs else ()
        nodes.append(Node(node.name, node.op_type, module, inputs, outputs, weights))
    return nodes


def _clear_metadata(model: Any) -> None:
    """Remove the exporter's annotations, whose stack traces contain absolute paths."""
    for graph in (*model.graphs(), *model.functions.values()):
        values = [*graph.inputs, *(output for node in graph for output in node.outputs)]
        for annotated in (graph, *graph, *values, *getattr(graph, "initializers", {}).values()):
            annotated.metadata_props.clear()
            annotated.doc_string = None
