"""One model's ONNX graph in a runtime, in floating point and in its quantized forms."""

from collections.abc import Sequence
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING

from torch import nn

from prunus.data.batch import Batch, split_batches
from prunus.quantization.plan import QuantizationPlan
from prunus.runtimes.deployed import DeployedModel
from prunus.runtimes.file_model import (
    Feed,
    FileModel,
    create_feed,
)
from prunus.runtimes.generation_cache import PAST
from prunus.runtimes.generation_parts import split_graph
from prunus.runtimes.graph import Graph, silence_dependencies
from prunus.runtimes.graph_quantizer import GraphQuantizer
from prunus.runtimes.interface import (
    VALIDATION_BATCH_COUNT,
    ExportSource,
)
from prunus.runtimes.signature import InputSignature

if TYPE_CHECKING:
    from prunus.runtimes.file_runtime import FileRuntime


class ExportedGraph:
    """The `ExportedModel` of a `FileRuntime`. `limits` are the conditions on input shapes."""

    def __init__(
        self,
        runtime: "FileRuntime",
        source: ExportSource,
        model: nn.Module,
        graph: Graph,
        limits: Sequence[str],
    ) -> None:
        self._runtime, self._model, self._graph = runtime, model, graph
        self.source = source
        self._limits = limits
        self.quantizable_layers = graph.layers
        self.unsupported_weights = graph.unsupported_weights
        self.schemes = runtime.list_schemes(graph)
        self._float_file = file_model = self._deploy_graph(graph, ())
        self.session = file_model.session
        self.float_model: DeployedModel = file_model

    def apply_quantization(self, plan: QuantizationPlan) -> DeployedModel:
        quantizer = self._create_quantizer(is_trial=True) if plan.is_trial else self._quantizer
        with silence_dependencies():
            graph, layers = quantizer.quantize_graph(plan)
            deployed = self._deploy_graph(graph, layers)
        deployed.plan = plan
        return deployed

    @cached_property
    def _quantizer(self) -> GraphQuantizer:
        return self._create_quantizer(is_trial=False)

    def _create_quantizer(self, *, is_trial: bool) -> GraphQuantizer:
        batches = self.source.calibration_batches
        # Rounding is fitted to the feeds, so the validation batches are held out if enough remain.
        start = VALIDATION_BATCH_COUNT if len(batches) >= 4 * VALIDATION_BATCH_COUNT else 0
        feeds = self._create_feeds(batches[:1] if is_trial else batches[start:])
        open_session = partial(self._runtime.open_session, threads=self.source.threads)
        target = self._runtime.int8_target
        return GraphQuantizer(
            self._graph, target, feeds, open_session, compensates_rounding=not is_trial
        )

    def _accepts_batch(self, batch: Batch) -> bool:
        """Return whether the graph with dynamic axes, which is the one calibrated, runs `batch`."""
        if not self._limits:
            return True
        get_dynamic_model = self._float_file.get_dynamic_model
        session = get_dynamic_model().session if get_dynamic_model else self.session
        return session.accepts_inputs(self._float_file.flatten_batch(batch))

    def _create_feeds(self, calibration_batches: Sequence[Batch]) -> list[Feed]:
        batches: list[Batch] = []
        for batch in calibration_batches:
            is_accepted = self._accepts_batch(batch)
            batches += (
                [batch] if is_accepted else filter(self._accepts_batch, split_batches([batch], 1))
            )
        inputs = map(self._float_file.flatten_batch, batches or [self.source.example])
        return [create_feed(tensors, self._graph.input_names) for tensors in inputs]

    def _deploy_graph(self, graph: Graph, layers: Sequence[str]) -> FileModel:
        """Return `graph`, whose `layers` are int8, with the input shapes that were requested."""
        open_graph = partial(_open_graph, self._runtime, self._model, layers, self.source.threads)
        limits = self._limits
        if self.source.static_shapes:
            example = self.source.example
            inputs = InputSignature(self._model).flatten_inputs(example.args, example.kwargs)
            shapes = {name: tuple(inputs[name].shape) for name in graph.input_names}
            deployed = open_graph(graph.fix_input_shapes(shapes))
            deployed.get_dynamic_model = cache(partial(open_graph, graph))
            limits = [f"{name}.shape == {shape}" for name, shape in shapes.items()]
        else:
            deployed = open_graph(graph)
        if conditions := " and ".join(limits):
            deployed.notes.append(f"The exported file rejects an input unless {conditions}.")
        return deployed


def _open_graph(
    runtime: "FileRuntime",
    model: nn.Module,
    layers: Sequence[str],
    threads: int | None,
    graph: Graph,
) -> FileModel:
    if any(name.startswith(PAST) for name in graph.input_names):
        return runtime.open_files(runtime.convert_parts(split_graph(graph)), model, layers, threads)
    return runtime.open_files(runtime.convert_graph(graph), model, layers, threads)
