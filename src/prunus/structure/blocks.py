"""Residual blocks and sublayers that can be dropped."""

from bisect import bisect, bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from prunus.structure.calls import CallSite
from prunus.structure.edits import DropSpec, is_inside_modules
from prunus.structure.layers import DataflowGraph, DenseLayer, is_residual_sum
from prunus.structure.trace import ModuleCall, Trace, TracedTensor, TraceStep

_MAX_SUMS_PER_BLOCK = 3  # a module with more is a stage of several blocks


@dataclass(frozen=True)
class Block:
    """A module whose only effect is to add the outputs of `layers` to a residual stream."""

    module: str
    drop: DropSpec
    layers: tuple[DenseLayer, ...]
    branches: dict[CallSite, int]  # the operand index of this block in each residual sum
    # Without `branches`, the module is a whole layer that may also normalize its sums.
    # Without `layers`, it is a whole layer that normalizes each branch before its sum.


class _ResidualSums:
    """The residual sums of `trace`, each with the last of `layers` on its branch."""

    def __init__(self, trace: Trace, layers: Sequence[DenseLayer]) -> None:
        self.graph = DataflowGraph(trace)
        steps = {step.site: step for step in trace.steps}
        sites = {site for layer in layers for site in layer.sites}
        self.layer_steps = [index for index, step in enumerate(trace.steps) if step.site in sites]
        self.last_layers = {
            steps[layer.residual.add]: (layer, steps[layer.sites[0]])
            for layer in layers
            if layer.residual and layer.residual.add in steps and layer.sites[0] in steps
        }
        # The sum that each tensor between a last layer and its sum flows into.
        self.downstream_sums: dict[TracedTensor, TraceStep] = {}
        for add, (_, step) in self.last_layers.items():
            while step is not add and (next_step := self.graph.get_only_consumer(step.outputs[0])):
                self.downstream_sums[step.outputs[0]] = add
                step = next_step

    def get_branch_index(self, add: TraceStep) -> int:
        """Return the index of the operand of `add` that is the residual branch."""
        return int(self.downstream_sums.get(add.inputs[1]) is add)

    def find_internal_sums(self, call: ModuleCall) -> list[TraceStep]:
        """Return the sums from the input of `call` to its output, if they are the only path."""
        x, value, adds = call.inputs[0], call.outputs[0], []
        producers = [self.graph.producer.get(end) for end in (x, value)]
        if all(step and step.site.op == "relu" for step in producers):
            value = self.graph.producer[value].inputs[0]  # relu(x + 0) is x, when x is rectified
        while value is not x:
            add = self.graph.producer.get(value)
            if add not in self.last_layers or self.graph.order[add] < call.start:
                return []
            adds.append(add)
            value = add.inputs[1 - self.get_branch_index(add)]
        return adds

    def find_following_sum(self, call: ModuleCall) -> list[TraceStep]:
        """Return the sum whose complete residual branch is `call`, in a list, if there is one."""
        add = self.downstream_sums.get(call.outputs[0])
        if add is None or self.graph.order[self.last_layers[add][1]] < call.start:
            return []
        skip = add.inputs[1 - self.get_branch_index(add)]
        # If the other operand has no other use, it is the main path and this is its shortcut.
        is_branch = len(self.graph.consumers[skip]) > 1
        # A layer of the branch that ran before this module would become dead code.
        skip_index = self.graph.get_producer_index(skip)
        is_complete = bisect(self.layer_steps, skip_index) == bisect_left(
            self.layer_steps, call.start
        )
        return [add] if is_branch and is_complete and skip_index < call.start else []


def find_blocks(
    trace: Trace, layers: Sequence[DenseLayer], protected: set[str]
) -> tuple[Block, ...]:
    """Return the droppable blocks of `trace`, except those with a name in `protected`."""
    sums = _ResidualSums(trace, layers)
    call_counts = Counter(call.name for call in trace.calls)
    protected_ancestors = {
        name[:end] for name in protected for end, c in enumerate(f"{name}.") if c == "."
    }
    blocks: dict[frozenset[TraceStep], Block] = {}
    for call in trace.calls:  # inner calls end first, so an outer module replaces its parts
        if not (call.name and call.inputs and call.outputs and call.has_immutable_arguments):
            continue
        if call.arity == 0 or call_counts[call.name] > 1 or call.name in protected_ancestors:
            continue
        if call.inputs[0].shape != call.outputs[0].shape or is_inside_modules(call.name, protected):
            continue
        adds, replacement = sums.find_internal_sums(call), "input"
        if not adds:
            adds, replacement = sums.find_following_sum(call), "zeros"
        if adds and len(adds) <= _MAX_SUMS_PER_BLOCK:
            blocks[frozenset(adds)] = Block(
                call.name,
                DropSpec(replacement, call.arity),  # type: ignore[arg-type]
                tuple(sums.last_layers[add][0] for add in adds),
                {add.site: sums.get_branch_index(add) for add in adds},
            )
    return tuple(blocks.values())


def find_layer_blocks(
    trace: Trace, layers: Sequence[DenseLayer], names: Sequence[str], protected: set[str]
) -> tuple[Block, ...]:
    """Return a block for each of the modules `names` that its input can replace.

    Unlike in `find_blocks`, a module may receive a cache, return some of its arguments, or
    normalize its residual sums or branches.
    """
    call_counts, blocks = Counter(call.name for call in trace.calls), []
    graph = DataflowGraph(trace)
    for call in trace.calls:
        arity = len(call.forwarded) + 1 if call.forwarded else call.arity
        if call.name not in names or call_counts[call.name] > 1 or arity == 0:
            continue
        prefix = f"{call.name}."
        is_protected = is_inside_modules(prefix, protected) or any(
            name.startswith(prefix) for name in protected
        )
        if is_protected or call.inputs[0].shape != call.outputs[0].shape:
            continue
        last_layers = tuple(x for x in layers if x.residual and x.module.startswith(prefix))
        branches = {} if last_layers else _find_branches(call, graph)
        if last_layers or branches:
            drop = DropSpec("input", arity, call.forwarded)
            blocks.append(Block(call.name, drop, last_layers, branches))
    return tuple(blocks)


def _find_branches(call: ModuleCall, graph: DataflowGraph) -> dict[CallSite, int]:
    """Return the branch's operand index in each sum, if only sums lead to the output of `call`."""
    value, branches = call.outputs[0], {}
    while value is not call.inputs[0]:
        add = graph.producer.get(value)
        if add is None or not is_residual_sum(add) or graph.order[add] < call.start:
            return {}
        value = min(add.inputs, key=graph.get_producer_index)
        branches[add.site] = int(value is add.inputs[0])
    return branches
