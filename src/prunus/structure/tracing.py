"""Record traces of forward passes."""

import math
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from prunus.data.batch import Batch
from prunus.errors import PrunusError, summarize_error
from prunus.structure.calls import (
    CallSite,
    Interceptor,
    flatten_tree,
    get_raw_op_name,
    iter_output_tensors,
    map_tree,
)
from prunus.structure.edits import copy_model, qualify_name
from prunus.structure.mac_counter import MacCounter
from prunus.structure.sizes import (
    Attribute,
    AxisLength,
    SymbolicSize,
    Term,
    assumption_listener,
    to_plain_int,
)
from prunus.structure.trace import (
    SELECTION_OPS,
    ModuleCall,
    PinCause,
    RunConfig,
    Trace,
    TracedTensor,
    TraceStep,
    get_default_trace,
)

_MAX_INVERTED_BRANCHES = 6
_INTERNAL_DIRECTORIES = tuple(f"{Path(file).parent}{os.sep}" for file in (torch.__file__, __file__))
_IN_PLACE_OPERATORS = ("__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__")
_SELECTIONS = ("getitem", "index_select")
_LAYOUT_CHANGES = ("t", "T", "mT", "transpose", "permute", "squeeze", "contiguous", "to")
_IMMUTABLE_TYPES = Tensor | int | float | str | torch.dtype | torch.device | None


def get_source_line() -> str:
    """Return the innermost "file:line" of the model's code, relative to its top-level package."""
    frame: Any = sys._getframe(1)
    while frame and frame.f_code is not Batch.call_model.__code__:
        file = frame.f_code.co_filename
        if (
            not file.startswith(_INTERNAL_DIRECTORIES)
            and frame.f_globals.get("__package__") != "einops"
        ):
            package = frame.f_globals.get("__package__")
            depth = package.count(".") + 2 if package else 1
            parts = Path(file).relative_to(Path(file).anchor).parts
            return f"{'/'.join(parts[-depth:])}:{frame.f_lineno}"
        frame = frame.f_back
    return ""


class BranchInterceptor(Interceptor):
    """An interceptor that inverts the branch condition that `run` specifies."""

    def __init__(self, model: nn.Module, run: RunConfig) -> None:
        super().__init__(model)
        self._inverted_branch = run.inverted_branch

    def handle_call(self, site: CallSite, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if (
            site.op == "bool"
            and isinstance(result, bool)
            and get_source_line() == self._inverted_branch
        ):
            self._inverted_branch = None
            return not result
        return result


class _Recorder(BranchInterceptor):
    """Records a `Trace`, and returns symbolic sizes from shape queries."""

    def __init__(self, model: nn.Module, run: RunConfig, state: dict[str, TracedTensor]) -> None:
        super().__init__(model, run)
        self.mac_counter = MacCounter()
        self.trace = Trace(run)
        self._state_values = state
        self._values = WeakIdKeyDictionary()
        self._call_stack: list[ModuleCall] = []
        self.batch = run.clone_inputs()
        self.inputs = flatten_tree(tree_leaves((self.batch.args, self.batch.kwargs)))
        for tensor in self.inputs:
            self._values[tensor] = TracedTensor(tuple(tensor.shape), tensor.dtype, dynamic=True)

    def get_value(self, tensor: Tensor) -> TracedTensor:
        """Return the traced metadata of `tensor`, creating it on first use."""
        if tensor not in self._values:
            with torch._C.DisableTorchFunction():
                value = TracedTensor(tuple(tensor.shape), tensor.dtype)
            if name := self.state_names.get(id(tensor)):
                value.state, value.view_of, value.depends_on_state = name, name, True
                value = self._state_values.setdefault(name, value)
            self._values[tensor] = value
        return self._values[tensor]

    def handle_metadata_call(self, op: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if op not in ("shape", "size", "numel", "nelement"):
            return result
        value = self.get_value(args[0])
        sizes = [SymbolicSize(n, AxisLength(value, dim)) for dim, n in enumerate(value.shape)]
        if op in ("numel", "nelement"):
            return math.prod(sizes)
        dims = [*args[1:], *kwargs.values()]
        return sizes[dims[0]] if dims and dims[0] is not None else torch.Size(sizes)

    def handle_call(self, site: CallSite, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.record_untraced_macs()
        tensors = flatten_tree((args, kwargs))
        traced_args, traced_kwargs = map_tree((tuple(args), kwargs), Tensor, self.get_value)
        inputs = [self.get_value(tensor) for tensor in tensors]
        result = super().handle_call(
            site, func, *map_tree((args, kwargs), SymbolicSize, to_plain_int)
        )
        where = get_source_line()
        if site.op == "bool" and isinstance(result, bool) and inputs[0].dynamic:
            self.trace.branches.append(where)
        raw_op = get_raw_op_name(func)
        in_place = raw_op in _IN_PLACE_OPERATORS or raw_op == f"{site.op}_" or kwargs.get("inplace")
        outputs = []
        for tensor in flatten_tree(result):
            traced = self._values.get(tensor)
            if traced is None or (in_place and not traced.state) or traced.shape != tensor.shape:
                traced = self._values[tensor] = self._derive_value(tensor, site, tensors, inputs)
            outputs.append(traced)
        module = self._call_stack[-1].name if self._call_stack else ""
        mutates, macs = bool(in_place) or kwargs.get("out") is not None, self.mac_counter.pop_macs()
        step = TraceStep(
            site, traced_args, traced_kwargs, inputs, outputs, module, where, mutates, macs
        )
        self.trace.steps.append(step)
        return result

    def record_untraced_macs(self) -> None:
        """Append a step for the MACs of code that bypassed interception, such as TorchScript."""
        if macs := self.mac_counter.pop_macs():
            site = CallSite("", len(self.trace.steps), "untraced", 0)
            module = self._call_stack[-1].name if self._call_stack else ""
            self.trace.steps.append(TraceStep(site, (), {}, [], [], module, "", measured_macs=macs))

    @staticmethod
    def _derive_value(
        tensor: Tensor, site: CallSite, tensors: list[Tensor], inputs: list[TracedTensor]
    ) -> TracedTensor:
        """Return the metadata of `tensor`, computed at `site` from `tensors` (`inputs`)."""
        value = TracedTensor(tuple(tensor.shape), tensor.dtype)
        value.dynamic = any(value.dynamic for value in inputs)
        value.depends_on_state = any(value.depends_on_state for value in inputs)
        value.depends_on_selection = any(value.depends_on_selection for value in inputs) or (
            site.op in SELECTION_OPS and value.dynamic and value.depends_on_state
        )
        if inputs and inputs[0].view_of and tensor.data_ptr() == tensors[0].data_ptr():
            value.view_of = inputs[0].view_of if tensor.numel() == tensors[0].numel() else None
        if site.op in _SELECTIONS and inputs[0].ndim > 2 and not inputs[0].dynamic:
            value.is_expert_weight = inputs[0].depends_on_state and value.dynamic
        elif site.op in _LAYOUT_CHANGES:
            value.is_expert_weight = inputs[0].is_expert_weight
        return value

    def enter_module(self, name: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        self.record_untraced_macs()
        inputs = [self.get_value(tensor) for tensor in flatten_tree((args, kwargs))]
        caller = self._call_stack[-1].name if self._call_stack else None
        start = len(self.trace.steps)
        self._call_stack.append(
            ModuleCall(name, caller, start, inputs, _is_immutable((args, kwargs)))
        )

    def exit_module(self, _: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        self.record_untraced_macs()
        call = self._call_stack.pop()
        call.stop = len(self.trace.steps)
        call.outputs = [self.get_value(tensor) for tensor in iter_output_tensors(output)]
        if isinstance(output, Tensor):
            call.arity = None
        elif type(output) is tuple and output and isinstance(output[0], Tensor):
            arguments = (*enumerate(args), *kwargs.items(), (None, None))
            keys = {id(value): key for key, value in arguments}
            if all(item is None for item in output[1:]):
                call.arity = len(output)
            elif all(id(item) in keys for item in output[1:]):
                call.forwarded = tuple(keys[id(item)] for item in output[1:])
        self.trace.calls.append(call)

    def record_assumption(self, left: Term, right: Term, reason: str) -> None:
        self.trace.assumptions.append((left, right, PinCause(reason, get_source_line())))


def _is_immutable(tree: Any) -> bool:
    if isinstance(tree, dict):
        tree = tuple(tree.values())
    return (
        all(map(_is_immutable, tree))
        if isinstance(tree, tuple)
        else isinstance(tree, _IMMUTABLE_TYPES)
    )


def _make_attributes_symbolic(model: nn.Module) -> None:
    """Replace the integer attributes of the modules of `model` by symbolic sizes."""

    def make_symbolic(path: str, index: int | None, number: int) -> int:
        return SymbolicSize(number, Attribute(path, index, number)) if number > 1 else number

    for module_name, module in model.named_modules():
        for name, current in list(vars(module).items()):
            path = qualify_name(module_name, name)
            if type(current) is int:
                vars(module)[name] = make_symbolic(path, None, current)
            elif type(current) in (tuple, list, torch.Size) and all(
                type(n) is int for n in current
            ):
                vars(module)[name] = type(current)(
                    [make_symbolic(path, i, n) for i, n in enumerate(current)]
                )


@contextmanager
def _disable_einops_cache() -> Iterator[None]:
    """Disable the einops shape cache, which would return the symbolic sizes of another tensor."""
    with ExitStack() as stack:
        einops = sys.modules.get("einops.einops")
        cached = getattr(einops, "_reconstruct_from_shape", None)
        if cached is not None:
            stack.enter_context(patch.object(einops, "_reconstruct_from_shape", cached.__wrapped__))
        yield


def record_trace(
    model: nn.Module, run: RunConfig, state: dict[str, TracedTensor], *, count_macs: bool = False
) -> Trace:
    """Return the trace of `run` on a copy of `model`, with measured MACs if `count_macs`.

    `state` holds the traced parameters and buffers, which all traces of a model share.
    """
    model_copy = copy_model(model, share_weights=True)
    _make_attributes_symbolic(model_copy)
    recorder = _Recorder(model_copy, run, state)
    for name, module in model_copy.named_modules():
        if not isinstance(module, torch.jit.ScriptModule):
            enter_module = partial(recorder.enter_module, name)
            module.register_forward_pre_hook(enter_module, with_kwargs=True, prepend=True)
            module.register_forward_hook(recorder.exit_module, with_kwargs=True, always_call=True)
    token = assumption_listener.set(recorder.record_assumption)
    mac_counter = recorder.mac_counter if count_macs else nullcontext()
    try:
        with run.make_deterministic(model_copy), _disable_einops_cache(), mac_counter, recorder:
            output = recorder.batch.call_model(model_copy)
        recorder.record_untraced_macs()
    finally:
        assumption_listener.reset(token)
    recorder.trace.outputs = [recorder.get_value(tensor) for tensor in iter_output_tensors(output)]
    recorder.trace.writes_to_inputs = any(tensor._version for tensor in recorder.inputs)
    return recorder.trace


def record_example_trace(model: nn.Module, example: Batch, state: dict[str, TracedTensor]) -> Trace:
    """Return the trace of `model` on `example`, raising PrunusError if the model fails."""
    try:
        return record_trace(model, RunConfig(example), state, count_macs=True)
    except PrunusError:
        raise
    except Exception as error:
        raise PrunusError(f"The model failed on a batch: {summarize_error(error)}") from error


def record_traces(
    model: nn.Module, batches: Sequence[Batch], example: Batch, state: dict[str, TracedTensor]
) -> list[Trace]:
    """Return traces of `example`, two of `batches`, inverted branches and training mode."""
    traces = [record_example_trace(model, example, state)]
    for batch in [*batches[:1], *batches[1:][-1:]]:
        try:
            traces.append(record_trace(model, RunConfig(batch.slice_samples(0, 2)), state))
        except Exception:  # the first axis is not the batch axis
            traces.append(record_example_trace(model, batch, state))
    trace = get_default_trace(traces)
    branch_lines = list(dict.fromkeys(trace.branches))[:_MAX_INVERTED_BRANCHES]
    branch_runs = [RunConfig(trace.run.batch, inverted_branch=line) for line in branch_lines]
    for run in [*branch_runs, RunConfig(trace.run.batch, training=True)]:
        # An inverted branch may be an assertion, and training may need targets.
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            traces.append(record_trace(model, run, state))
    return traces
