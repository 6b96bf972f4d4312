"""Validate a pruned model against a reference.

The reference is the unpruned model, in which sums read zeros at pruned positions and statistics
(norms, means) are computed over the kept positions only.
"""

import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from prunus.data.batch import Batch
from prunus.errors import summarize_error
from prunus.structure.calls import CallSite, flatten_tree, iter_output_tensors, map_tree
from prunus.structure.edits import Dropped
from prunus.structure.groups import Selection
from prunus.structure.model_structure import Structure
from prunus.structure.pruning import get_kept_indices, select_indices
from prunus.structure.sizes import SymbolicSize
from prunus.structure.token_matching import MATCH_TOKENS_OP
from prunus.structure.trace import SELECTION_OPS, RunConfig, Trace, TracedTensor, TraceStep
from prunus.structure.tracing import BranchInterceptor

_DISCONTINUOUS_OPS = SELECTION_OPS | {"gt", "ge", "lt", "le", "max", "min", MATCH_TOKENS_OP}
_RANDOM_OPS = {"rand", "randn", "rand_like", "randn_like", "normal", "uniform", "bernoulli"}
_ABSOLUTE_DIRECTORY = re.compile(r"(?<![\w.])(?:[A-Za-z]:)?[/\\](?:[^\s/\\'\"][^/\\'\":]*[/\\])+")


@dataclass(frozen=True)
class _Tolerances:
    """Error limits. Rounding errors grow with depth, while a wrong index gives an error near 1."""

    relative: float = 2e-3
    relative_cuda: float = 2e-2
    relative_half_precision: float = 0.15
    relative_exact: float = 1e-4  # for an edit that only reorders sums
    absolute: float = 1e-6
    sample_count: int = 1021  # elements compared per layer
    output_sample_count: int = 2**20  # a language model's logits would take gigabytes


_TOLERANCES = _Tolerances()


class _MismatchError(Exception):
    pass


def _sample_elements(tensor: Tensor, count: int = _TOLERANCES.sample_count) -> Tensor:
    """Return a strided sample of about `count` elements of `tensor`."""
    return tensor.flatten()[:: tensor.numel() // count | 1].clone()


def _exceeds_tolerance(actual: Tensor, expected: Tensor, relative: float, absolute: float) -> bool:
    """Return whether ‖`actual` − `expected`‖ > `relative` ‖`expected`‖ + `absolute` on a sample."""
    actual, expected = (
        _sample_elements(tensor, _TOLERANCES.output_sample_count).cpu().double().nan_to_num(0, 0, 0)
        for tensor in (actual, expected)
    )
    return bool((actual - expected).norm() > relative * expected.norm() + absolute)


def _assert_close(actual: Tensor, expected: Tensor, description: str, half_precision: bool) -> None:
    """Raise _MismatchError, naming `description`, unless `actual` is close to `expected`."""
    if actual.shape != expected.shape:
        raise _MismatchError(f"{description} has a different shape")
    if expected.is_floating_point():
        tolerance = _TOLERANCES.relative_cuda if expected.is_cuda else _TOLERANCES.relative
        if half_precision:
            tolerance = _TOLERANCES.relative_half_precision
        if _exceeds_tolerance(actual, expected, tolerance, _TOLERANCES.absolute):
            raise _MismatchError(f"{description} has different values")


class _ReferenceInterceptor(BranchInterceptor):
    """Runs the unpruned model as the reference for `selection`, and samples each layer's output."""

    def __init__(self, model: nn.Module, trace: Trace, structure: Structure, selection: Selection):
        super().__init__(model, trace.run)
        self._mixing = structure.coupling.wiring.mixing
        self._definitions = structure.coupling.definitions
        self._steps = {step.site: step for step in trace.steps if step in self._mixing}
        self._keep_mask = structure.units.compute_keep_mask(selection)
        dropped = (block for block in structure.blocks if block.module in selection.dropped)
        self._branches = {
            site: index for block in dropped for site, index in block.branches.items()
        }
        is_dead = structure.coupling.wiring.is_dead
        self._dead_sites = {step.site for step in trace.steps if is_dead(step)}
        # A float32 tensor inherits the rounding error of any 16-bit tensor before it.
        self.half_precision = any(
            value.dynamic and value.dtype.is_floating_point and value.dtype.itemsize < 4
            for step in trace.steps
            for value in step.outputs
        )
        self.samples: dict[CallSite, tuple[Tensor, str]] = {}
        self.decisions: dict[CallSite, tuple[Tensor, Any]] = {}

    def handle_call(self, site: CallSite, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if site in self._dead_sites and site.op not in _RANDOM_OPS:
            return func(*args, **kwargs)
        if site in self._branches:
            index = self._branches[site]
            args = (*args[:index], torch.zeros_like(args[index]), *args[index + 1 :])
        step = self._steps.get(site)
        if step is None:
            result = super().handle_call(site, func, args, kwargs)
        elif self._mixing[step] == "statistic":
            result = self._apply_to_kept_positions(step, func, flatten_tree((args, kwargs)))
        else:
            values = iter(step.inputs)
            args, kwargs = map_tree(
                (args, kwargs), Tensor, lambda t: self._zero_pruned_positions(t, next(values))
            )
            result = func(*args, **kwargs)
            if any(value.state for value in step.inputs):
                kept_indices = get_kept_indices(step.outputs[0].axes, self._keep_mask).items()
                self.samples[site] = (
                    _sample_elements(select_indices(flatten_tree(result)[0], kept_indices)),
                    step.module,
                )
        if site.op in _DISCONTINUOUS_OPS and (inputs := flatten_tree((args, kwargs))):
            self.decisions[site] = (inputs[0].clone(), map_tree(result, Tensor, Tensor.clone))
        return result

    def _zero_pruned_positions(self, tensor: Tensor, value: TracedTensor) -> Tensor:
        for dim, kept in get_kept_indices(value.axes, self._keep_mask).items():
            removed = np.delete(np.arange(value.shape[dim]), kept)
            tensor = tensor.index_fill(dim, torch.as_tensor(removed, device=tensor.device), 0)
        return tensor

    def _apply_to_kept_positions(self, step: TraceStep, func: Any, tensors: list[Tensor]) -> Any:
        """Return `func` applied to the kept positions of `tensors`, scattered to full size."""
        remaining_tensors, outputs = iter(tensors), iter(step.outputs)

        def select_kept(item: TracedTensor | SymbolicSize) -> Any:
            if isinstance(item, TracedTensor):
                return select_indices(
                    next(remaining_tensors), get_kept_indices(item.axes, self._keep_mask).items()
                )
            return self._definitions.evaluate(
                item.term, lambda indices: int(self._keep_mask[indices].sum())
            )

        def scatter_kept(tensor: Tensor) -> Tensor:
            value = next(outputs)
            for dim, kept in get_kept_indices(value.axes, self._keep_mask).items():
                shape = (*tensor.shape[:dim], value.shape[dim], *tensor.shape[dim + 1 :])
                index = torch.as_tensor(kept, device=tensor.device)
                tensor = tensor.new_zeros(shape).index_copy_(dim, index, tensor)
            return tensor

        args, kwargs = map_tree((step.args, step.kwargs), TracedTensor | SymbolicSize, select_kept)
        return map_tree(func(*args, **kwargs), Tensor, scatter_kept)


class _ComparingInterceptor(BranchInterceptor):
    """Runs the pruned model, and compares each layer's output with that of `reference`."""

    def __init__(self, model: nn.Module, trace: Trace, reference: _ReferenceInterceptor) -> None:
        super().__init__(model, trace.run)
        self._reference = reference

    def handle_call(self, site: CallSite, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = super().handle_call(site, func, args, kwargs)
        if site in self._reference.samples:
            expected, module = self._reference.samples[site]
            _assert_close(
                _sample_elements(flatten_tree(result)[0]),
                expected,
                f"the output of {module}",
                self._reference.half_precision,
            )
        if site in self._reference.decisions:
            # Rounding can break near-ties differently, so reuse the reference's result.
            expected, decision = self._reference.decisions[site]
            if site.op == MATCH_TOKENS_OP:  # its similarities depend on the pruned channels
                return decision
            actual = flatten_tree((args, kwargs))[0]
            if actual.shape == expected.shape:
                _assert_close(
                    actual, expected, f"the input of `{site.op}`", self._reference.half_precision
                )
                return decision
        return result


def _replace_output(dropped: Dropped, _: nn.Module, args: Any, kwargs: Any, __: Any) -> Any:
    return dropped(*args, **kwargs)


def _compare_runs(
    model: nn.Module,
    pruned_model: nn.Module,
    trace: Trace,
    structure: Structure,
    selection: Selection,
) -> None:
    reference = _ReferenceInterceptor(model, trace, structure, selection)
    first, second = trace.run.clone_inputs(), trace.run.clone_inputs()
    with trace.run.make_deterministic(model), reference, ExitStack() as hooks:
        for block in structure.blocks:
            if block.module in selection.dropped and not block.branches:
                hook = partial(_replace_output, Dropped(block.drop))
                layer = model.get_submodule(block.module)
                hooks.enter_context(layer.register_forward_hook(hook, with_kwargs=True))
        expected = list(iter_output_tensors(first.call_model(model)))
    with (
        trace.run.make_deterministic(pruned_model),
        _ComparingInterceptor(pruned_model, trace, reference),
    ):
        actual = list(iter_output_tensors(second.call_model(pruned_model)))
    if len(actual) != len(expected):
        raise _MismatchError("the model returns a different number of tensors")
    for pair in zip(actual, expected, strict=True):
        _assert_close(*pair, "the model's output", reference.half_precision)


def _compare_shapes(pruned_model: nn.Module, trace: Trace) -> None:
    """Compare output shapes with `trace`, without interception so that fused fast paths run."""
    buffers = [(buffer, buffer.clone()) for buffer in pruned_model.buffers() if trace.run.training]
    try:
        with trace.run.make_deterministic(pruned_model):
            actual = list(iter_output_tensors(trace.run.clone_inputs().call_model(pruned_model)))
    finally:
        for buffer, saved in buffers:
            buffer.data = saved
    if not any(value.depends_on_selection for value in trace.outputs) and (
        [tensor.shape for tensor in actual] != [value.shape for value in trace.outputs]
    ):
        raise _MismatchError("the model's output has a different shape")


def find_validation_error(
    model: nn.Module, pruned_model: nn.Module, structure: Structure, selection: Selection
) -> str | None:
    """Return how `pruned_model` differs from `model` masked by `selection`, or None."""
    traces = (
        trace
        for trace in structure.traces
        if trace is structure.default_trace or trace.run.inverted_branch
    )
    compare = partial(_compare_runs, model, pruned_model, structure=structure, selection=selection)
    return _find_first_error(compare, traces) or find_shape_error(pruned_model, structure)


def find_shape_error(pruned_model: nn.Module, structure: Structure) -> str | None:
    """Return the error from running `pruned_model` in each mode of `structure`, or None."""
    traces = (
        trace for trace in structure.traces if trace is structure.traces[0] or trace.run.training
    )
    return _find_first_error(partial(_compare_shapes, pruned_model), traces)


def try_compute_outputs(model: nn.Module, batch: Batch) -> list[Tensor]:
    """Return the output tensors of `model` on `batch` in evaluation mode, or none if it fails."""
    run = RunConfig(batch)
    try:
        with warnings.catch_warnings(action="ignore"), run.make_deterministic(model):
            return list(iter_output_tensors(run.clone_inputs().call_model(model)))
    except Exception:
        return []


def are_outputs_close(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    """Return whether `actual` and `expected` are nonempty, and equal up to rounding errors."""
    if not actual or [t.shape for t in actual] != [t.shape for t in expected]:
        return False
    for first, second in zip(actual, expected, strict=True):
        tolerance = _TOLERANCES.relative_exact
        if second.is_floating_point():
            tolerance = max(tolerance, 4 * torch.finfo(second.dtype).eps)
        if _exceeds_tolerance(first, second, tolerance, 0.0):
            return False
    return True


def _find_first_error(check: Callable[[Trace], None], traces: Iterable[Trace]) -> str | None:
    """Return the message of the first error that `check` raises on `traces`, or None."""
    try:
        with warnings.catch_warnings(action="ignore"):
            for trace in traces:
                check(trace)
    except _MismatchError as mismatch:
        return str(mismatch)
    except Exception as error:
        return _ABSOLUTE_DIRECTORY.sub("", summarize_error(error))  # the text is saved in reports
    return None
