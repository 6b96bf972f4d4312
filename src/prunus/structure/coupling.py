"""Apply the rules to the traces to find the positions that must be pruned together."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import Tensor, nn

from prunus.errors import PrunusError
from prunus.structure.calls import flatten_tree
from prunus.structure.edits import get_named_tensors, qualify_name
from prunus.structure.equations import Definitions, Equation, solve_equations
from prunus.structure.rules import find_rule
from prunus.structure.rules.registry import UnsupportedError
from prunus.structure.size_attributes import UntracedAttributes
from prunus.structure.sizes import Attribute, LabelCount, SymbolicSize, Term, to_plain_int
from prunus.structure.trace import PinCause, Trace, TracedTensor, TraceStep
from prunus.structure.units import Units
from prunus.structure.wiring import Choice, Wiring

_MAX_PASSES = 3
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}


@dataclass
class Coupling:
    """The collected constraints, attribute definitions and pruning units of a model."""

    wiring: Wiring
    definitions: Definitions
    units: Units


def match_kept_modules(model: nn.Module, keep: Sequence[str]) -> set[str]:
    """Return the names of the modules of `model` that match the glob patterns in `keep`."""
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    matches = {pattern: {name for name in names if fnmatchcase(name, pattern)} for pattern in keep}
    if unmatched := [pattern for pattern, modules in matches.items() if not modules]:
        raise PrunusError(f"keep pattern {unmatched[0]!r} matches no module of the model.")
    return set().union(*matches.values())


def compute_coupling(
    model: nn.Module, traces: Sequence[Trace], state: dict[str, TracedTensor], kept: set[str]
) -> Coupling:
    """Return the coupling of `traces` of `model`, with the outputs of `kept` modules pinned."""
    attempts: dict[Choice, int] = {}
    for _ in range(_MAX_PASSES):
        wiring = propagate_labels(traces, state, attempts)
        _pin_boundaries(wiring, traces, kept)
        _pin_for_unused_state(wiring, model, traces, state)
        hints = _resolve_hints(wiring, model)
        untraced = UntracedAttributes(model, traces, state, wiring.equations, hints)
        definitions, components = solve_equations(
            [*wiring.equations, *untraced.build_equations()], wiring.labels, hints
        )
        values = [*state.values(), *(v for trace in traces for s in trace.steps for v in s.outputs)]
        units = Units(components, values)
        failed_choices = {
            choice for choice, axis in wiring.choices if not units.find_axis_groups(axis)
        }
        new_failures = failed_choices - attempts.keys()
        retried = {choice for choice, attempt in attempts.items() if attempt}
        if not new_failures and not failed_choices & retried:
            break
        # Try the second alternative once. If it also fails, revert for clearer pin reasons.
        attempts |= {choice: int(choice in new_failures) for choice in failed_choices}
    definitions.terms = untraced.infer_definitions(components.root) | definitions.terms
    return Coupling(wiring, definitions, units)


def propagate_labels(
    traces: Sequence[Trace], state: dict[str, TracedTensor], attempts: dict[Choice, int]
) -> Wiring:
    """Label the axes of `state` and of every tensor in `traces`, and return the constraints.

    `attempts` holds the index of the alternative to use at each line that has several.
    """
    wiring = Wiring(attempts, traces)
    for value in state.values():
        value.axes = tuple(wiring.labels.allocate_labels(n) if n > 1 else None for n in value.shape)
    for trace in traces:
        for step in trace.steps:
            _apply_rule(wiring, step)
        wiring.equations += [Equation(*assumption) for assumption in trace.assumptions]
    return wiring


def _apply_rule(wiring: Wiring, step: TraceStep) -> None:
    """Label the outputs of `step`, pinning its inputs if no rule covers it."""
    wiring.step = step
    wiring.sized_arguments.clear()
    rule, pin_count = find_rule(step.site.op), len(wiring.labels.pins)
    try:
        if rule is None:
            raise UnsupportedError
        kwargs = {_NUMPY_NAMES.get(name, name): value for name, value in step.kwargs.items()}
        result = rule(wiring, *step.args, **kwargs)
        output_axes = result if isinstance(result, list) else [result] * len(step.outputs)
        for value, axes in zip(step.outputs, output_axes, strict=True):
            for length, axis in zip(value.shape, axes, strict=True):
                if axis is not None and len(axis) != length:
                    raise UnsupportedError
    except (UnsupportedError, TypeError, ValueError, IndexError, KeyError, AttributeError):
        # A signature that the rule cannot parse is treated as an operation without a rule.
        reason = "has no rule" if rule is None else "is used in a way that its rule does not cover"
        output_axes = [(None,) * value.ndim for value in step.outputs]
        if wiring.is_dead(step) and len(step.inputs) == 1:
            (source,) = step.inputs
            output_axes = [
                source.axes if v.shape == source.shape else (None,) * v.ndim for v in step.outputs
            ]
        else:
            wiring.pin(*(axis for value in step.inputs for axis in value.axes), why=reason)
    if step.measured_macs and step not in wiring.mac_terms:
        wiring.record_macs([step.measured_macs], output_axes[0] if output_axes else ())
    causes = [cause for _, cause in wiring.labels.pins[pin_count:]]
    causes = [wiring.fixed_weights[v] for v in step.inputs if v in wiring.fixed_weights] or causes
    if causes:
        wiring.fixed_weights |= {value: causes[0] for value in step.outputs if not value.dynamic}
    for value, axes in zip(step.outputs, output_axes, strict=True):
        if value not in step.inputs:
            pairs = zip(value.shape, axes, strict=True)
            wiring.pin(
                *(axis for length, axis in pairs if length == 1), why="reduces it to length 1"
            )
            value.axes = tuple(a if n > 1 else None for n, a in zip(value.shape, axes, strict=True))
    # A size that the rule did not tie to an axis must not change.
    sizes = flatten_tree((step.args, step.kwargs), SymbolicSize)
    counts = Counter(map(id, sizes))
    for size in sizes:
        if counts[id(size)] > wiring.sized_arguments[id(size)] and wiring.can_change(size):
            cause = wiring.build_cause("is given its size, for a use in which it cannot change")
            wiring.equations.append(Equation(size.term, to_plain_int(size), cause))


def _pin_values(wiring: Wiring, values: Sequence[TracedTensor], cause: PinCause) -> None:
    for axis in (axis for value in values for axis in value.axes if axis is not None):
        wiring.labels.pin(axis, cause)


def _pin_boundaries(wiring: Wiring, traces: Sequence[Trace], kept: set[str]) -> None:
    """Pin the model's outputs and the outputs of the `kept` modules."""
    rule_pins, wiring.labels.pins = wiring.labels.pins, []  # the first pin is the one reported
    for trace in traces:
        _pin_values(wiring, trace.outputs, PinCause("it is an output of the model"))
        for call in trace.calls:
            if call.name in kept:
                _pin_values(wiring, call.outputs, PinCause(f"`keep` names {call.name}"))
    for step, product in wiring.products:
        if (
            name := get_weight_owner(step, product.weight)
        ) in kept and product.output_axis is not None:
            wiring.labels.pin(product.output_axis, PinCause(f"`keep` names {name}"))
    wiring.labels.pins += rule_pins


def get_weight_owner(step: TraceStep, weight: TracedTensor) -> str:
    """Return the name of the module that holds `weight`, which `step` applies."""
    return weight.view_of.rpartition(".")[0] if weight.view_of else step.module


def _pin_for_unused_state(
    wiring: Wiring, model: nn.Module, traces: Sequence[Trace], state: dict[str, TracedTensor]
) -> None:
    """Pin the axes that an unused tensor could interact with: those of its size in its module."""
    tensors = get_named_tensors(model)
    used = {id(tensors[name]) for name, value in state.items() if wiring.is_used(value)}
    unused = {name: t for name, t in tensors.items() if id(t) not in used and t.ndim}
    if not unused:
        return
    values_by_module: dict[str | None, set[TracedTensor]] = defaultdict(set)
    for trace in traces:
        for step in trace.steps:
            values_by_module[step.module].update(step.inputs, step.outputs)
        for call in trace.calls:
            values_by_module[call.name].update(call.inputs, call.outputs)
            values_by_module[call.caller].update(call.inputs, call.outputs)
    sizes: dict[str, dict[int, str]] = defaultdict(dict)
    for name, tensor in unused.items():
        scope = name.rpartition(".")[0]
        while scope and scope not in values_by_module:
            scope = scope.rpartition(".")[0]
        tied = _tie_to_siblings(wiring, name, tensor, state)
        sizes[scope] = (
            dict.fromkeys(tensor.shape[:-2] if tied else tensor.shape, name) | sizes[scope]
        )
    for scope, names in sizes.items():
        for value in values_by_module[scope]:
            for dim, axis in enumerate(value.axes):
                tensor_name = names.get(value.shape[dim]) or names.get(math.prod(value.shape[dim:]))
                if axis is not None and tensor_name and not value.state:
                    wiring.labels.pin(
                        axis, PinCause(f"{tensor_name} has this size, and no traced run used it")
                    )


def _tie_to_siblings(
    wiring: Wiring, name: str, tensor: Tensor, state: dict[str, TracedTensor]
) -> bool:
    """Prune the last two axes of the unused tensor `name` like those of its module's used tensors.

    Returns whether there is such a tensor with the same two distinct lengths, as for the
    (heads, head size) axes of an optional attention bias.
    """
    lengths, module = tuple(tensor.shape[-2:]), name.rpartition(".")[0]
    siblings = [
        value
        for other, value in state.items()
        if other.rpartition(".")[0] == module
        and value.shape[-2:] == lengths
        and wiring.is_used(value)
    ]
    if not siblings or len(set(lengths) - {1}) < 2:
        return False
    value = state.setdefault(name, TracedTensor(tuple(tensor.shape), tensor.dtype, name, name))
    value.axes = (*[None] * (tensor.ndim - 2), *map(wiring.labels.allocate_labels, lengths))
    for sibling in siblings:
        for axis, other_axis in zip(value.axes[-2:], sibling.axes[-2:], strict=True):
            assert axis is not None and other_axis is not None
            wiring.labels.tie(axis, other_axis, PinCause(f"{name} has this size"))
    return True


def _resolve_hints(wiring: Wiring, model: nn.Module) -> dict[Attribute, Term]:
    """Return definitions for attributes such as `out_features`, which `forward` may not read."""
    modules = dict(model.named_modules(remove_duplicate=False))
    hints: dict[Attribute, Term] = {}
    for step, pattern, axis in wiring.hints:
        for name in {step.module, *(get_weight_owner(step, value) for value in step.inputs)}:
            for key, current in vars(modules[name]).items():
                if type(current) is int and current == len(axis) and re.fullmatch(pattern, key):
                    hints.setdefault(
                        Attribute(qualify_name(name, key), None, current), LabelCount(axis)
                    )
    return hints
