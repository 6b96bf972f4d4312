"""The shared implementation of the runtimes that execute a file converted from ONNX."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from prunus.data.batch import Batch, concatenate_batches
from prunus.errors import PrunusError, import_optional, wrap_errors
from prunus.quantization.int8 import dequantize_model
from prunus.runtimes.comparison import compute_output_error
from prunus.runtimes.deployed import DeployedModel
from prunus.runtimes.exported_graph import ExportedGraph
from prunus.runtimes.file_model import (
    FileModel,
    Session,
    TemporaryDirectory,
    list_files,
)
from prunus.runtimes.generation_cache import PAST, select_entries
from prunus.runtimes.generation_model import GenerativeFileModel
from prunus.runtimes.generation_parts import CAUSAL, PARTS
from prunus.runtimes.generation_request import find_generation_request
from prunus.runtimes.generation_trace import trace_generator
from prunus.runtimes.graph import ONNX_FILE, Graph, OnnxTrace
from prunus.runtimes.graph_quantizer import Int8Target
from prunus.runtimes.interface import (
    MAX_CALIBRATION_SAMPLES,
    ExportedModel,
    ExportSource,
    LayerSpec,
    Probe,
    select_calibration_batches,
)
from prunus.runtimes.probe_graph import INPUT_NAME, build_probe_graph
from prunus.runtimes.shape_check import ShapeChecker
from prunus.runtimes.shape_constraints import format_constraint
from prunus.runtimes.signature import FlatModel, InputSignature, flatten_outputs
from prunus.serialization.directory import resolve_file
from prunus.serialization.manifest import Export
from prunus.structure.edits import copy_model

_MAX_EXPORT_ERROR, _MAX_HALF_PRECISION_EXPORT_ERROR = 0.01, 0.1


class FileRuntime(ABC):
    """A `Runtime` whose `file_names` start with the file to open. `extra` installs it.

    A generative model has a file for each of its parts instead, named by `part_file_format`.
    """

    name: str
    extra: str
    file_names: tuple[str, ...]
    part_file_format: str
    int8_target: Int8Target
    is_eager = False

    @abstractmethod
    def open_session(self, file: Path, threads: int | None) -> Session:
        """Load `file`, which is the runtime's own format or ONNX."""

    @abstractmethod
    def convert_graph(self, graph: Graph) -> TemporaryDirectory:
        """Return a directory with `graph` in the runtime's own format."""

    @abstractmethod
    def convert_parts(self, directory: TemporaryDirectory) -> TemporaryDirectory:
        """Return a directory with each ONNX file of `directory` in the runtime's own format."""

    @abstractmethod
    def list_schemes(self, graph: Graph) -> tuple[str, ...]:
        """Return the quantization schemes to try on `graph`, the preferred one first."""

    def check_available(self) -> None:
        import_optional(self.name, self.extra)
        import_optional("onnxscript", self.extra)

    def export_model(
        self,
        model: nn.Module,
        example: Batch,
        batches: Sequence[Batch],
        threads: int | None,
        *,
        sample_count: int = MAX_CALIBRATION_SAMPLES,
        reference: ExportedModel | None = None,
        static_shapes: bool = False,
        traces: dict[int, Any] | None = None,
    ) -> ExportedModel:
        self.check_available()
        calibration_batches = select_calibration_batches(batches, sample_count) or [example]
        float_model = dequantize_model(model)
        if reference is None:
            varying_axes = _find_varying_axes(float_model, chain([example], batches))
        else:
            varying_axes = reference.source.varying_axes
            static_shapes |= reference.source.static_shapes
        source = ExportSource(
            model, example, calibration_batches, threads, varying_axes, static_shapes
        )
        cpu_model = copy_model(float_model, share_weights=True).to("cpu", torch.float32).eval()
        trace_batches = _generate_trace_batches(cpu_model, [calibration_batches[0], example])

        def get_trace(index: int, create_trace: Callable[[], Any]) -> Any:
            if traces is None:
                return create_trace()
            if index not in traces:
                traces[index] = create_trace()
            return traces[index]

        if find_generation_request(float_model, example):
            if static_shapes:
                raise PrunusError(
                    "static_shapes=True cannot export a generative model, whose key-value cache "
                    "grows with each token. Omit static_shapes."
                )
            create_graph = partial(trace_generator, cpu_model, next(trace_batches), varying_axes)
            return self._export_generator(source, float_model, get_trace(0, create_graph))
        for index, batch in enumerate(trace_batches):
            graph, session, limits = self._export_on_batch(
                source, cpu_model, batch, partial(get_trace, index)
            )
            inputs = InputSignature(float_model).flatten_inputs(example.args, example.kwargs)
            with wrap_errors(f"The exported model does not run in {self.name}"):
                if limits and not session.accepts_inputs(inputs):
                    continue
            deployed = FileModel(float_model, self.name, session, graph.directory)
            self._verify_outputs(source, deployed)
            with wrap_errors(f"The exported model does not run in {self.name}"):
                return ExportedGraph(self, source, float_model, graph, limits)
        raise PrunusError(f"The model exported to {self.name} rejects the shape of the example.")

    def _export_generator(
        self, source: ExportSource, model: nn.Module, graph: Graph
    ) -> ExportedModel:
        """Open `graph`, which is `model` with its cache, and verify its decoding steps."""
        batches = (source.example, source.calibration_batches[-1].slice_samples(0, 2))
        with wrap_errors(f"The exported model does not run in {self.name}"):
            exported = ExportedGraph(self, source, model, graph, ())
            deployed = cast(GenerativeFileModel, exported.float_model)
            error = max(map(deployed.compute_decoding_error, batches))
        self._check_error(error, deployed)
        return exported

    def _export_on_batch(
        self,
        source: ExportSource,
        cpu_model: nn.Module,
        batch: Batch,
        get_trace: Callable[[Callable[[], OnnxTrace]], OnnxTrace],
    ) -> tuple[Graph, Session, list[str]]:
        """Trace `cpu_model` on `batch`, and restrict the graph to the shapes where it is correct.

        `get_trace` may return a cached trace in place of calling its argument.
        Return the graph, a session on it, and the conditions that its inputs must meet.
        """
        flat_model = FlatModel(cpu_model, batch).eval()
        inputs = InputSignature(cpu_model).flatten_inputs(batch.args, batch.kwargs)
        # An image keeps its height and width unless they vary: static shapes run faster.
        dynamic_axes = {
            name: [
                i for i in range(t.ndim) if not i or t.ndim <= 3 or (name, i) in source.varying_axes
            ]
            for name, t in inputs.items()
        }
        with torch.no_grad():
            output_names = list(flatten_outputs(batch.call_model(cpu_model)))
        first_input = next(iter(inputs.values()))
        sample_axis = next((axis for part, axis in batch.get_parts() if part is first_input), 0)
        trace = get_trace(
            partial(OnnxTrace, flat_model, inputs, output_names, dynamic_axes, sample_axis or 0)
        )
        with wrap_errors(f"The exported model does not run in {self.name}"), torch.no_grad():
            unguarded = trace.save_graph(external_data=True)
            session = self.open_session(unguarded.file, source.threads)
            checker = ShapeChecker(
                session.compute_outputs,
                lambda tensors: flat_model(*(tensor.clone() for tensor in tensors.values())),
                inputs,
                trace.axes,
            )
            constraints = checker.select_constraints(trace.guards)
            del checker, session  # frees the runtime's copy of the weights
            graph = trace.save_graph(constraints)
            session = self.open_session(graph.file, source.threads)
        fixed_sizes = [
            f"{name}.shape[{index}] == {size}"
            for name, shape in session.input_shapes.items()
            for index, size in enumerate(shape)
            if size is not None and (index == 0 or (name, index) in source.varying_axes)
        ]
        return graph, session, [*map(format_constraint, constraints), *fixed_sizes]

    def _verify_outputs(self, source: ExportSource, deployed: FileModel) -> None:
        batches = (source.example, source.calibration_batches[-1].slice_samples(0, 2))
        with wrap_errors(f"The exported model does not run in {self.name}"):
            error = max(compute_output_error(deployed, deployed.model, b) for b in batches)
        self._check_error(error, deployed)

    def _check_error(self, error: float, deployed: FileModel) -> None:
        dtypes = {parameter.dtype for parameter in deployed.model.parameters()}
        is_half = deployed.session.lowered_dtype or dtypes & {torch.float16, torch.bfloat16}
        if error > (_MAX_HALF_PRECISION_EXPORT_ERROR if is_half else _MAX_EXPORT_ERROR):
            raise PrunusError(
                f"In {self.name} the exported model's outputs differ from PyTorch's by "
                f'{error:.1%}. runtime="torch" needs no export.'
            )

    def load_model(
        self, directory: Path, export: Export, model: nn.Module, threads: int | None
    ) -> DeployedModel:
        files = [resolve_file(directory, name) for name in export.files]
        return self.open_files(files, model, export.int8_layers, threads)

    def open_files(
        self,
        files: TemporaryDirectory | Sequence[Path],
        model: nn.Module,
        layers: Sequence[str],
        threads: int | None,
    ) -> FileModel:
        """Return the model that executes `files`, in which `layers` are quantized."""
        paths = {path.name: path for path in list_files(files)}
        sessions = {
            part: self.open_session(paths[name], threads)
            for part in PARTS
            if (name := self.part_file_format.format(part)) in paths
        }
        if any(select_entries(session.input_shapes, PAST) for session in sessions.values()):
            return GenerativeFileModel(model, self.name, sessions, files, layers)
        if missing := [name for name in self.file_names if name not in paths]:
            raise PrunusError(f"{missing[0]} is missing.")
        session = sessions.get(CAUSAL) or self.open_session(paths[self.file_names[0]], threads)
        return FileModel(model, self.name, session, files, layers)

    def build_probe(self, spec: LayerSpec) -> Probe:
        content, repeat_count = build_probe_graph(spec)
        directory = TemporaryDirectory()
        (file := directory.path / ONNX_FILE).write_bytes(content)
        session = self.open_session(file, spec.threads)
        inputs = {INPUT_NAME: np.ones(spec.input_shape, np.float32)}
        return Probe(partial(session.run, inputs), repeat_count)


def _find_varying_axes(model: nn.Module, batches: Iterable[Batch]) -> frozenset[tuple[str, int]]:
    """Return the (input name, axis) pairs whose size differs among `batches`."""
    signature, sizes = InputSignature(model), defaultdict(set)
    for batch in batches:
        for name, tensor in signature.flatten_inputs(batch.args, batch.kwargs).items():
            for index, size in enumerate(tensor.shape):
                sizes[name, index].add(size)
    return frozenset(axis for axis, axis_sizes in sizes.items() if len(axis_sizes) > 1)


def _generate_trace_batches(model: nn.Module, batches: Sequence[Batch]) -> Iterator[Batch]:
    """Yield batches to trace `model` on, the most general first, and the last of `batches` last.

    Tracing treats an axis of size 1 as a constant, so the first ones have two samples.
    """

    def copy_tensor(tensor: Tensor) -> Tensor:
        dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
        return tensor.to("cpu", dtype, copy=True).contiguous()

    for batch in {id(batch): batch for batch in batches}.values():
        pair = batch.slice_samples(0, 2).map_tensors(copy_tensor)
        try:
            if pair.size == 1 and pair.layout.is_sliceable:
                pair = concatenate_batches([pair, pair])
            with torch.no_grad():
                pair.call_model(model)
        except Exception:
            pair = batch.map_tensors(copy_tensor)
        yield pair
    yield batches[-1].map_tensors(copy_tensor)
