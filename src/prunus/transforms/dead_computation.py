"""Find the layers whose outputs are read only at the first token.

A backward pass over the trace marks each tensor of which only index 0 along one dimension reaches
an output. It follows operations and literal indices, so the result does not depend on the data.
"""

import math
from collections.abc import Sequence

from torch import nn

from prunus.data.batch import Batch
from prunus.structure.edits import Edits, create_edited_copy, get_edits, is_inside_modules
from prunus.structure.rules import find_rule
from prunus.structure.rules.pointwise import propagate_convert, propagate_elementwise
from prunus.structure.trace import ModuleCall, Trace, TracedTensor, TraceStep
from prunus.structure.tracing import record_example_trace, record_traces
from prunus.structure.validation import are_outputs_close, try_compute_outputs
from prunus.structure.wrappers import FirstTokenBlock, FirstTokenLayer, Wrapper, can_wrap

_TOKEN_DIM = 1
_CONTAINERS = (nn.Sequential, nn.ModuleList)
_PRODUCT_OPS = {"linear", "addmm", "matmul"}
_ROW_OPS = {"linear", "layer_norm", "rms_norm"}
_FACTORY_OPS = {"new_empty", "new_zeros", "new_ones"}  # They read no element of their input.
_REDUCTIONS = {"mean", "sum", "var", "softmax"}
# A number read from a tensor could be an index that merely happens to be 0.
_NUMBER_OPS = {"item", "int", "index", "float", "tolist", "numpy", "array"}


def find_dead_computation_options(
    model: nn.Module, batches: Sequence[Batch], example: Batch
) -> list[Edits]:
    """Return the edit that skips the tokens that `model` never reads in a list, if there is one.

    The outputs stay equal, which is verified on `example` and on samples of `batches`.
    """
    if any(isinstance(wrapper, FirstTokenLayer) for wrapper in get_edits(model).wrappers):
        return []
    trace = record_example_trace(model, example, {})
    if not any(map(_FirstTokenAnalysis(trace).is_token_wise, trace.calls)):
        return []  # before the other traces, which cost several passes
    traces = record_traces(model, batches, example, {})
    analyses = [_FirstTokenAnalysis(trace) for trace in traces]

    def holds_for_all_calls(name: str, is_block: bool) -> bool:
        return can_wrap(model, name) and all(
            analysis.is_truncatable(call) if is_block else analysis.is_token_wise(call)
            for analysis in analyses
            for call in analysis.trace.calls
            if call.name == name
        )

    trace = traces[0]
    names = [
        call.name
        for call in trace.calls
        if analyses[0].is_token_wise(call)
        and any(step.site.op in _PRODUCT_OPS for step in trace.steps[call.start : call.stop])
        and holds_for_all_calls(call.name, is_block=False)
    ]
    layers = [name for name in dict.fromkeys(names) if not is_inside_modules(name, names)]
    if not layers:
        return []
    wrappers: list[Wrapper] = [FirstTokenLayer(name) for name in layers]
    blocks = [
        call.name
        for call in trace.calls  # inner calls end first
        if all(is_inside_modules(name, {call.name}) for name in layers)
        and isinstance(model.get_submodule(call.name.rpartition(".")[0]), _CONTAINERS)
        and holds_for_all_calls(call.name, is_block=True)
    ]
    wrappers += map(FirstTokenBlock, blocks[:1])
    edits = Edits(wrappers=tuple(wrappers))
    original, edited = (create_edited_copy(model, e, share_weights=True) for e in (Edits(), edits))
    is_equal = all(
        are_outputs_close(try_compute_outputs(edited, batch), try_compute_outputs(original, batch))
        for batch in (t.run.batch for t in traces if not (t.run.training or t.run.inverted_branch))
    )
    return [edits] if is_equal else []


class _FirstTokenAnalysis:
    """The dimension of each tensor in `trace` along which only index 0 is read, or else None."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self._dims: dict[TracedTensor, int | None] = dict.fromkeys(trace.outputs)
        self._token_wise_steps: set[TraceStep] = set()
        if any(
            step.site.op in _NUMBER_OPS and not step.outputs and step.inputs[0].dynamic
            for step in trace.steps
        ):
            return
        for step in reversed(trace.steps):
            if step.site.op in _FACTORY_OPS:
                continue
            dims = self._find_input_dims(step)
            for value, dim in zip(step.inputs, dims, strict=True):
                self._dims[value] = dim if self._dims.get(value, dim) == dim else None
            if all(d is not None for v, d in zip(step.inputs, dims, strict=True) if v.dynamic):
                self._token_wise_steps.add(step)

    def is_truncatable(self, call: ModuleCall) -> bool:
        """Return whether `call` returns one sequence, of which only the first token is read."""
        return (
            call.arity != 0
            and call.outputs[0].ndim == 3
            and self._dims.get(call.outputs[0]) == _TOKEN_DIM
        )

    def is_token_wise(self, call: ModuleCall) -> bool:
        """Return whether the part of `call` that is read depends only on its first input tokens."""
        if call.arity is not None or not call.inputs or not self.is_truncatable(call):
            return False
        output = call.outputs[0]
        return (
            call.has_immutable_arguments
            and all(v.ndim == 3 and v.shape[:2] == output.shape[:2] for v in call.inputs)
            and self._token_wise_steps.issuperset(self.trace.steps[call.start : call.stop])
        )

    def _find_input_dims(self, step: TraceStep) -> list[int | None]:
        """Return, for each input of `step`, the dimension along which it reads only index 0."""
        dims: list[int | None] = [None] * len(step.inputs)
        if not step.inputs or len({self._dims.get(value) for value in step.outputs}) != 1:
            return dims
        op, x, output = step.site.op, step.inputs[0], step.outputs[0]
        dim = self._dims.get(output)
        if op in ("getitem", "select") and len(step.inputs) == 1 and output not in step.inputs:
            return [_find_indexed_dim(step)]
        if dim is None:
            return dims
        rank_offset = dim - output.ndim
        is_row_index = rank_offset < -1
        if find_rule(op) in (propagate_elementwise, propagate_convert):
            return [
                value.ndim + rank_offset
                if value.ndim >= -rank_offset and value.shape[rank_offset] == output.shape[dim]
                else None
                for value in step.inputs
            ]
        if op in _ROW_OPS and is_row_index:
            normalized_rank = 1 if op == "linear" else len(step.args[1])
            dims[0] = dim if rank_offset < -normalized_rank else None
        elif op in _REDUCTIONS and is_row_index and x.ndim == output.ndim:
            reduced = step.args[1] if len(step.args) > 1 else step.kwargs.get("dim")
            dims[0] = dim if reduced in (-1, x.ndim - 1) else None
        elif op in ("matmul", "scaled_dot_product_attention") and rank_offset == -2:
            dims[0] = x.ndim - 2 if min(value.ndim for value in step.inputs) > 1 else None
        elif op in ("chunk", "split") and x.shape[dim] == output.shape[dim]:
            dims[0] = dim
        elif op == "transpose" and len(step.args) == 3:
            first, second = (d % x.ndim for d in step.args[1:])
            dims[0] = {first: second, second: first}.get(dim, dim)
        elif op == "permute" and len(step.args) > 1:
            order = step.args[1] if isinstance(step.args[1], list | tuple) else step.args[1:]
            dims[0] = order[dim] % x.ndim
        elif op in ("view", "reshape", "flatten", "unflatten"):
            # A dimension survives a reshape if it keeps its length and its stride.
            target = (output.shape[dim], math.prod(output.shape[dim:]))
            matches = (d for d, n in enumerate(x.shape) if (n, math.prod(x.shape[d:])) == target)
            dims[0] = next(matches, None)
        return dims


def _find_indexed_dim(step: TraceStep) -> int | None:
    """Return the token dimension if the indexing `step` reads only the literal index 0 along it."""
    if step.inputs[0].ndim != 3 or step.kwargs:
        return None
    if step.site.op == "select":
        index = step.args[2] if step.args[1] in (_TOKEN_DIM, -2) else None
    else:
        items = step.args[1] if isinstance(step.args[1], tuple) else ()
        has_batch_item = len(items) > 1 and (
            isinstance(items[0], slice) or (items[0] is Ellipsis and len(items) == 3)
        )
        index = items[1] if has_batch_item and None not in items else None
    # A size or an attribute is a `SymbolicSize`, and may have another value in another call.
    is_literal_zero = type(index) is int and index == 0
    is_first_slice = index in (slice(1), slice(0, 1)) and type(index.stop) is int
    return _TOKEN_DIM if is_literal_zero or is_first_slice else None
