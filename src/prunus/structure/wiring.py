"""The interface through which a rule declares the constraints and costs of an operation."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from prunus.structure.equations import Equation
from prunus.structure.groups import Indices
from prunus.structure.labels import FIXED, Labels
from prunus.structure.sizes import (
    Attribute,
    AxisLength,
    LabelCount,
    SymbolicSize,
    get_term,
    iter_leaves,
    to_plain_int,
)
from prunus.structure.trace import Axes, Axis, PinCause, Trace, TracedTensor, TraceStep

Mixing = Literal["sum", "statistic"]
Choice = tuple[str, str]  # the module and line at which a rule has several alternatives

_ATTENTION_OPS = ("scaled_dot_product_attention", "matmul", "bmm", "baddbmm", "einsum")
_VECTOR_PRODUCTS = ("mv", "dot", "vdot")
_MIN_GROUPS_TO_PRUNE_WHOLE = 8


@dataclass(frozen=True)
class MacTerm:
    """A MAC count that is proportional to the length of each of `axes`."""

    macs: int
    axes: Axes


@dataclass(frozen=True)
class Product:
    """A `weight` applied to the activation `x`. `kind` is None unless it is a dense layer."""

    kind: Literal["linear", "matmul", "conv"] | None
    x: TracedTensor
    weight: TracedTensor
    bias: TracedTensor | None
    input_axis: Axis
    output_axis: Axis
    channel_dim: int = -1  # of the output


class Wiring:
    """Collects the constraints that rules declare for the current `step`."""

    step: TraceStep

    def __init__(self, attempts: dict[Choice, int], traces: Sequence[Trace]) -> None:
        self.labels = Labels()
        self.equations: list[Equation] = []
        self.mac_terms: dict[TraceStep, list[MacTerm]] = {}
        self.mixing: dict[TraceStep, Mixing] = {}
        self.products: list[tuple[TraceStep, Product]] = []
        self.hints: list[tuple[TraceStep, str, Indices]] = []
        self.choices: list[tuple[Choice, Axis]] = []
        self.sized_arguments: Counter[int] = Counter()  # by id, for the current step
        self.fixed_weights: dict[
            TracedTensor, PinCause
        ] = {}  # why a computed weight has no prunable axis
        self._live = {value for trace in traces for value in trace.find_live_values()}
        self._attempts = attempts
        self._attention_modules = {
            step.module
            for trace in traces
            for step in trace.steps
            if step.site.op in _ATTENTION_OPS and sum(value.dynamic for value in step.inputs) > 1
        }
        self._used = {value for trace in traces for step in trace.steps for value in step.inputs}
        self._used.update(value for trace in traces for value in trace.outputs)

    @property
    def output(self) -> TracedTensor:
        """The first output of the current step."""
        return self.step.outputs[0]

    @property
    def in_attention(self) -> bool:
        """Whether the current module multiplies two activations."""
        return self.step.module in self._attention_modules

    def is_used(self, value: TracedTensor) -> bool:
        """Return whether `value` is an input of any step or an output of the model."""
        return value in self._used

    def is_live(self, value: TracedTensor) -> bool:
        """Return whether `value` can affect the model's outputs."""
        return value in self._live

    def is_dead(self, step: TraceStep) -> bool:
        """Return whether no result of `step` can affect the model's outputs."""
        return bool(step.outputs) and self._live.isdisjoint(step.outputs)

    def build_cause(self, why: str) -> PinCause:
        """Return a pin cause that attributes `why` to the current operation and line."""
        return PinCause(f"`{self.step.site.op}` {why}", self.step.where)

    def pin(self, *axes: Axis, why: str = "needs every position along this axis") -> None:
        """Exclude `axes` from pruning. `why` completes the reason after the operation's name."""
        for axis in axes:
            if axis is not None:
                self.labels.pin(axis, self.build_cause(why))

    def join(self, *axes: Axis) -> Axis:
        """Tie `axes` of equal length position by position, and return the joined axis."""
        why = "combines it with an axis whose length is fixed"
        labeled = [axis for axis in axes if axis is not None]
        if not labeled or len(labeled) < len(axes):
            self.pin(*labeled, why=why)
            return None
        for axis in labeled[1:]:
            if axis is not labeled[0]:
                self.labels.tie(labeled[0], axis, self.build_cause(why))
        return labeled[0]

    def tie_slices(self, labels: Indices, shape: Sequence[int], dim: int) -> Indices:
        """View `labels` as `shape`, tie each slice along `dim`, and return one label per slice."""
        slices = np.moveaxis(labels.reshape(shape), dim, 0).reshape(shape[dim], -1)
        self.labels.tie(slices, slices[:, :1], self.build_cause("groups it with fixed positions"))
        return slices[:, 0].copy()

    def broadcast_axes(self, *values: TracedTensor) -> Axes:
        """Join the right-aligned axes of `values`, and return the result's axes."""
        return self.align_axes([(value.shape, value.axes) for value in values])

    def align_axes(self, parts: Sequence[tuple[Sequence[int], Axes]]) -> Axes:
        """Join the right-aligned (shape, axes) pairs in `parts`, and return the result's axes."""
        rank = max((len(shape) for shape, _ in parts), default=0)
        return tuple(
            self.join(*(axes[d] for shape, axes in parts if len(shape) >= -d and shape[d] != 1))
            for d in range(-rank, 0)
        )

    def concatenate_axes(self, parts: Iterable[tuple[int, Axis]]) -> Axis:
        """Return the concatenation of the (length, axis) pairs in `parts`."""
        parts = list(parts)
        if all(axis is None for _, axis in parts):
            return None
        return np.concatenate([np.full(n, FIXED) if axis is None else axis for n, axis in parts])

    def can_change(self, size: Any) -> bool:
        """Return whether the model could compute another value for `size` after pruning."""
        return isinstance(size, SymbolicSize) and any(
            isinstance(leaf, Attribute)
            or (isinstance(leaf, AxisLength) and leaf.tensor.axes[leaf.dim] is not None)
            for leaf in iter_leaves(size.term)
        )

    def sized(self, size: int, axis: Axis) -> None:
        """Declare that the integer argument `size` is the length of `axis`."""
        if axis is None:
            return
        if not self.can_change(size):
            self.pin(axis, why=f"is given the fixed size {to_plain_int(size)}")
            return
        self.sized_arguments[id(size)] += 1
        cause = self.build_cause("is given a size that would not follow pruning")
        self.equations.append(Equation(get_term(size), LabelCount(axis), cause))

    def create_axis(self, size: Any) -> Axis:
        """Return a new axis of length `size`, or None if `size` is constant."""
        if not self.can_change(size) or size < 2:
            return None
        axis = self.labels.allocate_labels(to_plain_int(size))
        self.sized(size, axis)
        return axis

    def get_attempt_count(self) -> int:
        """Return the number of alternatives that gave no pruning group at the current line."""
        return self._attempts.get((self.step.module, self.step.where), 0)

    def record_alternative(self, axis: Axis) -> None:
        """Request another pass with the next alternative if `axis` gets no pruning group."""
        self.choices.append(((self.step.module, self.step.where), axis))

    def prunes_whole_groups(self, groups: int, group_size: int) -> bool:
        """Return whether to prune whole `groups`, or the same indices of each `group_size`."""
        if not self.can_change(groups) or group_size == 1:
            return group_size == 1
        return (groups >= min(_MIN_GROUPS_TO_PRUNE_WHOLE, group_size)) != (
            self.get_attempt_count() % 2 == 1
        )

    def hint_attribute(self, attribute: str, axis: Axis) -> None:
        """Declare that attributes that match the regex `attribute` hold the length of `axis`."""
        if axis is not None:
            self.hints.append((self.step, attribute, axis))

    def mixes(self, how: Mixing) -> None:
        """Declare that the result depends on pruned positions through a sum or a statistic."""
        step = self.step
        # A parametrization or a power iteration must give the same weights after pruning.
        computes_weight = not any(value.dynamic for value in step.inputs) and (
            "parametrizations" in step.module.split(".") or step.site.op in _VECTOR_PRODUCTS
        )
        if not computes_weight:
            self.mixing[step] = how

    def record_macs(self, lengths: Iterable[int], axes: Iterable[Axis]) -> None:
        """Record the product of `lengths` as MACs that are proportional to each of `axes`."""
        self.mac_terms.setdefault(self.step, []).append(MacTerm(math.prod(lengths), tuple(axes)))

    def record_product(self, product: Product) -> None:
        """Record `product` as a layer, which makes its output axis a candidate for pruning."""
        self.products.append((self.step, product))
        if product.output_axis is not None:
            self.labels.producer_labels.append(product.output_axis)
