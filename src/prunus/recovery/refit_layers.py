"""Find the layers that the refit solves for.

Besides the dense layers, these are grouped and transposed convolutions, and the projections inside
fused attention and recurrent calls.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from prunus.calibration.projections import (
    ATTENTION_OP,
    RECURRENT_OPS,
    Projection,
    RecurrentArguments,
    bind_attention_arguments,
)
from prunus.structure.calls import CallSite
from prunus.structure.coupling import Coupling, get_weight_owner
from prunus.structure.layers import DataflowGraph, DenseLayer, build_layer, find_residual
from prunus.structure.model_structure import Structure
from prunus.structure.trace import TracedTensor, TraceStep
from prunus.structure.wiring import Product


def find_refit_layers(structure: Structure) -> list[DenseLayer]:
    """Return `structure.layers` and the other layers that can be refitted, in execution order."""
    coupling, products = structure.coupling, dict(structure.coupling.wiring.products)
    dense_layers = {layer.sites[0]: layer for layer in structure.layers}
    layers_by_site: dict[CallSite, list[DenseLayer]] = {}
    for trace in (trace for trace in structure.traces if not trace.run.training):
        graph = DataflowGraph(trace)
        for step in trace.steps:
            if step.site in dense_layers:
                layers_by_site.setdefault(step.site, [dense_layers[step.site]])
            elif step in products and step.site not in layers_by_site:
                layers = _build_layers(step, products[step], graph, coupling)
                layers_by_site[step.site] = [layer for layer in layers if layer.weight]
    return [layer for layers in layers_by_site.values() for layer in layers]


def _build_layers(
    step: TraceStep, product: Product, graph: DataflowGraph, coupling: Coupling
) -> Iterator[DenseLayer]:
    """Yield the layers of `step`, which is not the first call of a dense layer."""
    if product.kind or not product.x.dynamic or any(v.depends_on_selection for v in step.inputs):
        return
    if step.site.op == ATTENTION_OP:
        yield from _build_attention_layers(step, graph, coupling)
    elif step.site.op in RECURRENT_OPS:
        yield from _build_recurrent_layers(step, graph)
    elif step.site.op.startswith("conv") and product.channel_dim == 1 and product.weight.state:
        x, weight = product.x, product.weight
        product = replace(product, kind="conv", input_axis=x.axes[1])
        is_transposed = "transpose" in step.site.op
        channel_count = (step.outputs[0] if is_transposed else x).shape[1]
        group_count = channel_count // weight.shape[1]
        # A depthwise layer has no other input channel that could compensate for an error.
        if group_count == 1 or x.shape[1] > group_count:
            layer = build_layer([(step, product)], graph, coupling)
            yield replace(layer, group_count=group_count, is_transposed=is_transposed)


def _build_projection(
    step: TraceStep,
    graph: DataflowGraph,
    weight: TracedTensor,
    bias: TracedTensor | None,
    **fields: Any,
) -> Projection:
    """Return the projection with `weight` and `bias` in `step`, and the other `fields` given."""

    def get_exclusive_name(value: TracedTensor | None) -> str | None:
        return value.state if value and set(graph.consumers[value]) == {step} else None

    index, count = fields.get("weight_block", (0, 1))
    output_axis, input_axis = weight.axes
    return Projection(
        module=get_weight_owner(step, weight),
        kind="linear",
        sites=(step.site,),
        input_axis=input_axis,
        output_axis=None if output_axis is None else np.split(output_axis, count)[index],
        weight=get_exclusive_name(weight),
        input_major=False,
        bias=get_exclusive_name(bias),
        norm_mean=None,
        residual=None,
        relu_scale=None,
        is_aligned=True,
        **fields,
    )


def _build_attention_layers(
    step: TraceStep, graph: DataflowGraph, coupling: Coupling
) -> Iterator[Projection]:
    arguments = bind_attention_arguments(step.args, step.kwargs)
    packed_weight = arguments["in_proj_weight"]
    for index, key in enumerate(("query", "key", "value")):
        yield _build_projection(
            step,
            graph,
            packed_weight or arguments[f"{key[0]}_proj_weight"],
            arguments["in_proj_bias"],
            key=key,
            weight_block=(index, 3) if packed_weight else (0, 1),
            bias_block=(index, 3),
        )
    output = _build_projection(
        step, graph, arguments["out_proj_weight"], arguments["out_proj_bias"], key="output"
    )
    # With batch_first, the module transposes its input and its output.
    next_step = graph.get_only_consumer(step.outputs[0])
    last_step = next_step if next_step and next_step.site.op == "transpose" else step
    root = coupling.units.components.root
    residual = find_residual(last_step, output.output_axis, graph, root)
    if residual and step.outputs[0].ndim == 3 and not _is_permuted(last_step, residual.add, graph):
        output = replace(output, residual=residual, is_time_major=last_step is step)
    yield output


def _is_permuted(step: TraceStep, end: CallSite, graph: DataflowGraph) -> bool:
    """Return whether a step between `step` and the call at `end` may reorder the rows."""
    while (next_step := graph.get_only_consumer(step.outputs[0])) and next_step.site != end:
        if next_step.site.op not in ("mul", "add", "contiguous", "clone"):
            return True
        step = next_step
    return False


def _build_recurrent_layers(step: TraceStep, graph: DataflowGraph) -> Iterator[Projection]:
    arguments = RecurrentArguments(step.args)
    for layer in range(arguments.layer_count):
        for key in ("input", "hidden"):
            for direction in range(arguments.direction_count):
                yield _build_projection(
                    step,
                    graph,
                    *arguments.get_parameters(layer, direction, hidden=key == "hidden"),
                    key=f"{key}.{layer}.{direction}",
                    is_teacher_forced=key == "hidden",
                )
