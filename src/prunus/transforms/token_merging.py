"""Find the schedules by which an encoder can merge tokens between its blocks."""

import inspect
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile
from typing import Any

import torch
from torch import Tensor, nn

from prunus.data.batch import Batch
from prunus.structure.calls import flatten_tree
from prunus.structure.edits import Edits, copy_model, create_edited_copy, get_edits
from prunus.structure.trace import ModuleCall, Trace
from prunus.structure.tracing import record_example_trace
from prunus.structure.validation import are_outputs_close, try_compute_outputs
from prunus.structure.wrappers import MergeTokens, OmitExportMask, Wrapper, can_wrap


@dataclass(frozen=True)
class _MergingConstants:
    min_tokens: int = 32
    max_special_tokens: int = 8
    # The depths at which the tokens are halved. Halving in the first quarter costs much accuracy.
    schedules: tuple[tuple[float, ...], ...] = (
        (0.75,),
        (0.58,),
        (0.33,),
        (0.33, 0.58),
        (0.25, 0.5),
    )


_MERGING = _MergingConstants()


def find_token_merging_options(
    model: nn.Module, batches: Sequence[Batch], example: Batch
) -> list[Edits]:
    """Return edits that merge tokens between the blocks of `model`, by increasing strength.

    The list is empty unless the outputs on `example` are invariant to the order of the tokens that
    enter the blocks, apart from a few leading ones, and no batch of `batches` can hold padding.
    """
    is_merged = any(isinstance(wrapper, MergeTokens) for wrapper in get_edits(model).wrappers)
    if is_merged or any(map(_can_hold_padding, [example, *batches])):
        return []
    trace = record_example_trace(model, example, {})
    blocks = _find_encoder_blocks(model, trace)
    if len(blocks) < 2:
        return []
    expected = try_compute_outputs(copy_model(model, share_weights=True), example)
    # Causal attention, position biases and per-token outputs all depend on the order.
    counts = range(_count_learned_tokens(trace, blocks[0]), _MERGING.max_special_tokens + 1)
    outputs = ((n, _run_shuffled(model, example, blocks[1].name, n)) for n in counts)
    protected = next((n for n, actual in outputs if are_outputs_close(actual, expected)), None)
    if protected is None:
        return []
    schedules = dict.fromkeys(
        tuple(sorted({min(max(round(d * len(blocks)), 1), len(blocks) - 1) for d in depths}))
        for depths in _MERGING.schedules
    )
    options = [_build_schedule(model, blocks, protected, indices) for indices in schedules]
    # Code that assumes the original length fails at any strength.
    merged = create_edited_copy(model, options[-1], share_weights=True)
    shapes = [tensor.shape for tensor in try_compute_outputs(merged, example)]
    return options if shapes == [tensor.shape for tensor in expected] else []


def _build_schedule(
    model: nn.Module, blocks: Sequence[ModuleCall], protected: int, indices: Sequence[int]
) -> Edits:
    """Return the edits that halve the tokens before each of `blocks` at the ascending `indices`."""
    wrappers: list[Wrapper] = []
    length = blocks[0].inputs[0].shape[1]
    for index in indices:
        count = (length - protected) // 2
        wrappers.append(MergeTokens(blocks[index].name, length, count, protected))
        length -= count
    for block in blocks[indices[0] :]:
        if "attention_mask" in inspect.signature(_get_forward(model, block.name)).parameters:
            wrappers.append(OmitExportMask(block.name))
    return Edits(wrappers=tuple(wrappers))


def _get_forward(model: nn.Module, name: str) -> Any:
    """Return the `forward` of the module `name` of `model`, without any wrapper."""
    module = model.get_submodule(name)
    return getattr(module, "unwrapped_class", type(module)).forward


def _can_hold_padding(batch: Batch) -> bool:
    """Return whether `batch` has token ids or a mask, which a merged sequence would not match."""
    inputs = flatten_tree((batch.args, batch.kwargs))
    return bool(batch.padding_masks) or not all(tensor.is_floating_point() for tensor in inputs)


def _find_encoder_blocks(model: nn.Module, trace: Trace) -> list[ModuleCall]:
    """Return the calls of the largest container whose items pass on nothing but one sequence."""
    siblings = defaultdict(list)
    for call in trace.calls:
        parent = call.name.rpartition(".")[0]
        if call.name and isinstance(model.get_submodule(parent), nn.Sequential | nn.ModuleList):
            siblings[parent].append(call)
    calls = max(siblings.values(), key=lambda c: c[-1].stop - c[0].start, default=[])
    if not calls or not all(len(call.inputs) == 1 and call.arity != 0 for call in calls):
        return []
    shape = calls[0].inputs[0].shape
    is_encoder = (
        len(shape) == 3
        and shape[1] >= _MERGING.min_tokens
        and len({call.name for call in calls}) == len(calls)
        and all(call.inputs[0].shape == shape and can_wrap(model, call.name) for call in calls)
        and all(earlier.outputs[0] is later.inputs[0] for earlier, later in pairwise(calls))
    )
    return [call for call in calls if call.stop > call.start] if is_encoder else []


def _count_learned_tokens(trace: Trace, block: ModuleCall) -> int:
    """Return the number of class and register tokens that lead the input of `block`."""
    shape = block.inputs[0].shape
    return sum(
        value.shape[1]
        for step in trace.steps[: block.start]
        if step.site.op in ("cat", "concat") and step.outputs[0].shape[::2] == shape[::2]
        for value in takewhile(lambda value: not value.dynamic, step.inputs)
    )


def _run_shuffled(model: nn.Module, batch: Batch, block: str, protected: int) -> list[Tensor]:
    """Return the outputs on `batch` with the tokens after `protected` shuffled before `block`."""

    def shuffle_tokens(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        x = args[0]
        order = protected + torch.randperm(x.shape[1] - protected)
        indices = torch.arange(x.shape[1])
        indices[order] = order.roll(1)  # a single cycle, which moves every token
        return (x[:, indices], *args[1:])

    shuffled = copy_model(model, share_weights=True)
    shuffled.get_submodule(block).register_forward_pre_hook(shuffle_tokens)
    return try_compute_outputs(shuffled, batch)
