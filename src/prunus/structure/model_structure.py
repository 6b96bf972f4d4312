"""The result of analyzing one model."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from torch import nn

from prunus.structure.blocks import Block
from prunus.structure.costs import Cost
from prunus.structure.coupling import Coupling, get_weight_owner
from prunus.structure.groups import GroupMember, Indices, Pin, PruningGroup, Role, Selection
from prunus.structure.layers import DenseLayer
from prunus.structure.trace import PinCause, Trace, TracedTensor, get_default_trace
from prunus.structure.units import Units

_INSEPARABLE = PinCause("its outputs are tied together, so none can be pruned independently")
_UNREGISTERED_WEIGHT = PinCause("its weight is neither a parameter nor a buffer")
_ROLES: tuple[Role, ...] = ("passthrough", "consumer", "producer")  # in ascending precedence


@dataclass(frozen=True)
class Structure:
    """The traces, pruning groups, dense layers, droppable blocks and costs of `model`."""

    model: nn.Module
    traces: Sequence[Trace]  # the example's comes first
    state: dict[str, TracedTensor]
    coupling: Coupling
    layers: tuple[DenseLayer, ...]
    blocks: tuple[Block, ...]
    failed_checks: Sequence[tuple[Indices, PinCause]] = field(default_factory=tuple)

    @property
    def units(self) -> Units:
        return self.coupling.units

    @property
    def default_trace(self) -> Trace:
        return get_default_trace(self.traces)

    @property
    def full_selection(self) -> Selection:
        """The selection that keeps every unit."""
        return Selection(tuple(np.arange(size) for size in self.units.sizes))

    @cached_property
    def groups(self) -> tuple[PruningGroup, ...]:
        """The pruning groups, each named after its first producer."""
        roles = np.zeros(len(self.units.group_index), int)
        names: dict[int, str] = {}
        for step, product in self.coupling.wiring.products:
            for role_index, axis in ((1, product.input_axis), (2, product.output_axis)):
                if axis is not None:
                    roles[axis] = np.maximum(roles[axis], role_index)
            for group in self.units.find_axis_groups(product.output_axis):
                names.setdefault(
                    group, get_weight_owner(step, product.weight) or product.weight.state or ""
                )
        members = defaultdict(list)
        for name, value in self.state.items():
            for dim, axis in enumerate(value.axes):
                for group in self.units.find_axis_groups(axis):
                    assert axis is not None
                    positions = self.units.get_unit_positions(axis, group)
                    role = _ROLES[roles[axis[positions[0, 0]]] if value.ndim > 1 else 0]
                    members[group].append(GroupMember(name, dim, positions, role))
        sizes = enumerate(self.units.sizes)
        return tuple(
            PruningGroup(names[index], size, tuple(members[index])) for index, size in sizes
        )

    @cached_property
    def pins(self) -> tuple[Pin, ...]:
        """The first reason, for each layer, that some of its outputs cannot be pruned."""
        wiring, components = self.coupling.wiring, self.units.components
        causes = [cause for _, cause in (*wiring.labels.pins, *self.failed_checks)]
        first_pin = components.pin.copy()
        for index, (labels, _) in enumerate(self.failed_checks, len(wiring.labels.pins)):
            first_pin[labels] = index
        pins: dict[str, Pin] = {}
        for step, product in wiring.products:
            module = get_weight_owner(step, product.weight)
            if product.output_axis is None:
                size = step.outputs[0].shape[product.channel_dim]
                cause = wiring.fixed_weights.get(product.weight)
                if size > 1 and (cause or not product.weight.depends_on_state):
                    pins.setdefault(module, Pin(module, size, *(cause or _UNREGISTERED_WEIGHT)))
                continue
            pin_indices = first_pin[
                product.output_axis[self.units.group_index[product.output_axis] < 0]
            ]
            if len(pin_indices):
                cause = (
                    causes[pin_indices[pin_indices >= 0].min()]
                    if pin_indices.max() >= 0
                    else _INSEPARABLE
                )
                pins.setdefault(module, Pin(module, len(pin_indices), *cause))
        return tuple(pins.values())

    @cached_property
    def macs(self) -> Cost:
        """The MACs of the example input."""
        work = self.coupling.wiring.mac_terms
        steps = self.traces[0].steps
        terms = ((s.module, part.macs, part.axes) for s in steps for part in work.get(s, ()))
        return Cost(terms, self.units)

    def build_storage_cost(self, amounts: dict[str, int]) -> Cost:
        """Return the cost of `amounts[name]` per unpruned tensor, proportional to its size."""
        terms = (
            (name.rpartition(".")[0], amount, self.state[name].axes if name in self.state else ())
            for name, amount in amounts.items()
        )
        return Cost(terms, self.units)

    def compute_module_macs(self) -> dict[str, int]:
        """Return the MACs of each module, excluding its submodules."""
        totals: Counter[str] = Counter()
        for name, amount in zip(self.macs.names, self.macs.amounts, strict=True):
            totals[name] += int(amount)
        return dict(totals)
