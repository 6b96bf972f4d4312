"""The dense layers that can be calibrated and refitted, and the residual sums that they feed."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from torch import Tensor

from prunus.structure.calls import CallSite
from prunus.structure.coupling import Coupling, get_weight_owner
from prunus.structure.groups import Indices
from prunus.structure.trace import Axis, Trace, TracedTensor, TraceStep
from prunus.structure.wiring import Product

RESHAPE_OPS = {"view", "reshape", "flatten", "unflatten", "contiguous", "clone", "to", "type_as"}
_TRANSPOSES = {"t", "T", "mT", "transpose"}
_PERMUTES = {"permute", "transpose", "movedim"}


@dataclass(frozen=True)
class ChannelScale:
    """A per-channel factor `constant * scale / sqrt(variance + eps)`, given by tensor names.

    A batch norm also subtracts `mean` before scaling, and adds `shift` afterwards.
    """

    constant: float = 1.0
    scale: str | None = None
    variance: str | None = None
    eps: float = 0.0
    mean: str | None = None
    shift: str | None = None


@dataclass(frozen=True)
class Residual:
    """The layer's output, scaled by `scales`, is added to a tensor computed before the layer.

    That tensor is at `index` in the inputs and outputs of the call at `site`.
    """

    add: CallSite
    site: CallSite
    index: int
    channel_dim: int
    scales: tuple[ChannelScale, ...]


@dataclass(frozen=True, eq=False)
class DenseLayer:
    """A linear layer or convolution. Its tensors are given by name.

    Only the refit has grouped and transposed convolutions; `find_layers` omits them.
    """

    module: str
    kind: Literal["linear", "matmul", "conv"]
    sites: tuple[CallSite, ...]
    input_axis: Axis
    output_axis: Axis
    weight: str | None  # None if it is computed or has other consumers
    input_major: bool  # the weight is stored as (inputs, outputs)
    bias: str | None
    norm_mean: str | None  # the running mean of a batch norm that can absorb a bias
    residual: Residual | None
    relu_scale: ChannelScale | None  # a ReLU follows, after this norm and any residual sum
    is_aligned: bool  # it runs once per pass, on the same samples before and after pruning
    group_count: int = 1
    is_transposed: bool = False

    def get_weight_view(self, state: Mapping[str, Tensor]) -> Tensor:
        """Return a view of the weight in `state` with shape (outputs, *kernel, inputs).

        A transposed convolution has two output axes: (groups, outputs per group).
        """
        stored = state[self.weight or ""]
        if self.is_transposed:
            return stored.unflatten(0, (self.group_count, -1)).movedim(1, -1)
        return stored.T if self.input_major else stored.movedim(1, -1)

    def get_matrix_shape(self, state: Mapping[str, Tensor]) -> tuple[int, int]:
        """Return the output count and the column count per group of the weight in `state`."""
        shape, split = self.get_weight_view(state).shape, 1 + self.is_transposed
        return shape[:split].numel(), shape[split:].numel()

    def get_bias_view(self, state: Mapping[str, Tensor]) -> Tensor:
        """Return the bias in `state`."""
        return state[self.bias or ""]


class DataflowGraph:
    """The producer step and the consumer steps of each tensor in `trace`."""

    def __init__(self, trace: Trace) -> None:
        self.order = {step: index for index, step in enumerate(trace.steps)}
        self.producer: dict[TracedTensor, TraceStep] = {}
        self.consumers: dict[TracedTensor, list[TraceStep]] = defaultdict(list)
        for step in trace.steps:
            produced = [value for value in step.outputs if value not in step.inputs]
            self.producer |= dict.fromkeys(produced, step)
            if produced or not step.outputs:
                for value in step.inputs:
                    self.consumers[value].append(step)

    def get_producer_index(self, value: TracedTensor) -> int:
        """Return the index of the step that produces `value`, or -1 if there is none."""
        return self.order[self.producer[value]] if value in self.producer else -1

    def get_only_consumer(self, value: TracedTensor) -> TraceStep | None:
        """Return the consumer of `value` if it has exactly one, and otherwise None."""
        return self.consumers[value][0] if len(self.consumers[value]) == 1 else None


def is_residual_sum(step: TraceStep) -> bool:
    """Return whether `step` adds two activations of the same shape."""
    return (
        step.site.op == "add"
        and len(step.inputs) == 2
        and not step.kwargs
        and all(value.dynamic and value.shape == step.outputs[0].shape for value in step.inputs)
    )


def _get_channel_scale(step: TraceStep, x: TracedTensor, channel_count: int) -> ChannelScale | None:
    """Return the per-channel scale that `step` applies to `x`, or None if it is not affine."""
    others = [value for value in step.inputs if value is not x]
    if step.site.op in RESHAPE_OPS or (
        step.site.op == "add" and not any(v.dynamic for v in others)
    ):
        return ChannelScale()
    if step.site.op == "batch_norm" and step.args[0] is x and not step.kwargs.get("training", True):
        parts = (step.kwargs.get("weight"), step.args[2], step.args[1], step.kwargs.get("bias"))
        scale, variance, mean, shift = (part and part.state for part in parts)
        return ChannelScale(1.0, scale, variance, step.kwargs["eps"], mean, shift)
    if step.site.op == "mul" and not others:
        number = [arg for arg in step.args if isinstance(arg, int | float)]
        return ChannelScale(float(number[0])) if number else None
    if (
        step.site.op == "mul"
        and others[0].view_of
        and np.prod(others[0].shape) in (1, channel_count)
    ):
        return ChannelScale(scale=others[0].view_of)
    return None


def find_residual(
    step: TraceStep, output_axis: Axis, graph: DataflowGraph, root: Indices
) -> Residual | None:
    """Return the residual sum that the layer at `step` feeds through affine steps, if any."""
    if output_axis is None:
        return None

    def find_channel_dim(value: TracedTensor) -> int | None:
        same = (a is not None and np.array_equal(root[a], root[output_axis]) for a in value.axes)
        return next((dim for dim, is_match in enumerate(same) if is_match), None)

    def get_sample_shape(value: TracedTensor) -> list[int]:
        return [n for dim, n in enumerate(value.shape) if n > 1 and dim != find_channel_dim(value)]

    value, gains = step.outputs[0], []
    while (next_step := graph.get_only_consumer(value)) and not is_residual_sum(next_step):
        if next_step.site.op in _PERMUTES and get_sample_shape(
            next_step.outputs[0]
        ) == get_sample_shape(value):
            scale_factor: ChannelScale | None = ChannelScale()
        else:
            scale_factor = _get_channel_scale(next_step, value, len(output_axis))
        if scale_factor is None:
            return None
        value = next_step.outputs[0]
        gains.append(scale_factor)
    if next_step is None or (dim := find_channel_dim(value)) is None:
        return None
    skip = next(other for other in next_step.inputs if other is not value)
    # The site of a call with a weight is stable even if an earlier block is dropped.
    weighted_steps = (s for s in graph.consumers[skip] if any(v.state for v in s.inputs))
    skip_step = next((s for s in weighted_steps if graph.order[s] <= graph.order[step]), None)
    skip_step = skip_step or graph.producer.get(skip)
    if skip_step is None or graph.order[skip_step] > graph.order[step]:
        return None
    index = [*skip_step.inputs, *skip_step.outputs].index(skip)
    return Residual(next_step.site, skip_step.site, index, dim, tuple(gains))


def _find_relu_scale(
    step: TraceStep, residual: Residual | None, graph: DataflowGraph
) -> ChannelScale | None:
    """Return the scale between `step` and a following ReLU, or None if no ReLU follows.

    Only a batch norm and the sum `residual` may lie between the two.
    """
    norm: ChannelScale | None = ChannelScale()
    next_step = graph.get_only_consumer(step.outputs[0])
    if next_step and next_step.site.op == "batch_norm":
        on_outputs = step.site.op.startswith("conv") or step.outputs[0].ndim == 2
        norm = _get_channel_scale(next_step, step.outputs[0], 0) if on_outputs else None
        next_step = graph.get_only_consumer(next_step.outputs[0])
    if next_step and residual and next_step.site == residual.add:
        next_step = graph.get_only_consumer(next_step.outputs[0])
    return norm if next_step and next_step.site.op in ("relu", "relu6") else None


def build_layer(
    uses: list[tuple[TraceStep, Product]], graph: DataflowGraph, coupling: Coupling
) -> DenseLayer:
    """Return the dense layer for `uses`, which are all the calls that apply one weight."""
    step, product = uses[0]
    assert product.kind is not None

    def get_exclusive_name(value: TracedTensor | None) -> str | None:
        """Return the parameter name of `value` if `uses` are its only consumers."""
        if value is None or value.view_of is None:
            return None
        source = value
        if not value.state and graph.producer[value].site.op in _TRANSPOSES:
            source = graph.producer[value].inputs[0]
        return value.view_of if source.state and len(graph.consumers[source]) == len(uses) else None

    def find_norm_mean(use: TraceStep) -> TracedTensor | None:
        norm = graph.get_only_consumer(use.outputs[0])
        is_norm = norm is not None and norm.site.op == "batch_norm" and len(norm.inputs) > 2
        same_axis = product.kind == "conv" or use.outputs[0].ndim == 2
        return norm.inputs[1] if norm and is_norm and same_axis else None

    means = {find_norm_mean(use) for use, _ in uses}
    runs_once = len(uses) == 1
    residual = (
        find_residual(step, product.output_axis, graph, coupling.units.components.root)
        if runs_once
        else None
    )
    return DenseLayer(
        module=get_weight_owner(step, product.weight),
        kind=product.kind,
        sites=tuple(use.site for use, _ in uses),
        input_axis=product.input_axis,
        output_axis=product.output_axis,
        weight=get_exclusive_name(product.weight),
        input_major=(product.kind == "matmul") == (product.weight.state is not None),
        bias=get_exclusive_name(product.bias) if product.bias and product.bias.state else None,
        norm_mean=get_exclusive_name(means.pop()) if len(means) == 1 else None,
        residual=residual,
        relu_scale=_find_relu_scale(step, residual, graph),
        is_aligned=runs_once and not product.x.depends_on_selection,
    )


def find_layers(traces: Sequence[Trace], coupling: Coupling) -> tuple[DenseLayer, ...]:
    """Return the dense layers of the evaluation-mode `traces`, in order of first execution."""
    products = dict(coupling.wiring.products)
    layers: dict[str, DenseLayer] = {}
    for trace in (trace for trace in traces if not trace.run.training):
        uses: dict[str, list[tuple[TraceStep, Product]]] = defaultdict(list)
        for step in trace.steps:
            product = products.get(step)
            if product and product.kind and product.x.dynamic:
                uses[product.weight.view_of or step.site.anchor].append((step, product))
        if new := [name for name in uses if name not in layers]:
            graph = DataflowGraph(trace)
            layers |= {name: build_layer(uses[name], graph, coupling) for name in new}
    return tuple(layers.values())
