"""Select each matrix's bits and group size, for the least output error within a byte limit.

With g the gradient of the task's label-free loss at a layer's output, rounding with the steps Δ
costs Σ_rows Σ_ij g_i² x_j² Δ_ij² / 12, times the fraction that error compensation leaves.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from prunus.calibration.checkpointing import disable_checkpointing
from prunus.data.batch import Batch, split_batches
from prunus.quantization.groups import GROUP_SIZES, INT8_FORMAT, WeightFormat, compute_scales
from prunus.quantization.packed import get_matrix
from prunus.quantization.rounding import InputMoments, estimate_remaining_error
from prunus.quantization.sequential import copy_without_cache
from prunus.tasks.task import Task

# The average over the matrices, with their scales: that of int4 in groups of 32.
DEFAULT_BITS = 4.5

_FINEST_FORMAT = WeightFormat(4, GROUP_SIZES[0])
_MOMENT_BLOCK_SIZE = 128

# The output error per sample of each layer in each of its formats.
FormatErrors = dict[str, dict[WeightFormat, float]]


@dataclass(frozen=True)
class _SensitivityConfig:
    # Samples are read until either count is reached.
    row_count: int = 2048
    sample_count: int = 64


_CONFIG = _SensitivityConfig()


def list_formats(input_count: int, *, allows_partial_groups: bool) -> list[WeightFormat]:
    """Return the formats for a matrix with `input_count` inputs.

    Standard checkpoints need a group size that divides `input_count`, so those are preferred.
    A graph pads a partial group, so only the smallest size may leave one.
    """
    sizes: Sequence[int | None] = [size for size in GROUP_SIZES if input_count % size == 0]
    sizes = sizes or [GROUP_SIZES[0] if allows_partial_groups else None]
    return [*(WeightFormat(4, size) for size in sizes), INT8_FORMAT]


def measure_format_errors(
    model: nn.Module,
    formats: Mapping[str, Collection[WeightFormat]],
    batches: Iterable[Batch],
    task: Task,
) -> FormatErrors:
    """Return the error of the layers of `model` in their `formats`, on the first of `batches`.

    A layer that no sample calls is omitted.
    """
    model = copy_without_cache(model)
    fishers: dict[str, Tensor] = {}  # Σ g_i² x_j², summed over each of the finest groups
    moments: dict[str, InputMoments] = defaultdict(partial(InputMoments, _MOMENT_BLOCK_SIZE))
    offset = torch.zeros((), requires_grad=True)

    def add_gradient(name: str, energy: Tensor, gradient: Tensor) -> None:
        squares = gradient.reshape(len(energy), -1).float().square()
        fishers[name] += (squares.T @ energy).nan_to_num_(0, 0, 0)

    def record_call(name: str, layer: nn.Module, args: Any, output: Tensor) -> Tensor:
        if not args or not output.numel() or args[0].shape[:-1] != output.shape[:-1]:
            return output
        rows = args[0].detach().reshape(-1, args[0].shape[-1]).float()
        moments[name].add_rows(rows[None])
        energy = _FINEST_FORMAT.split_groups(rows.square()).sum(-1)
        if name not in fishers:
            fishers[name] = rows.new_zeros(output.shape[-1], energy.shape[1])
        if (output := output + offset).requires_grad:
            output.register_hook(partial(add_gradient, name, energy))
        return output

    for name in formats:
        model.get_submodule(name).register_forward_hook(partial(record_call, name))
    generator, sample_count = torch.Generator().manual_seed(0), 0
    # cuDNN has no backward pass for recurrent layers in evaluation mode.
    with torch.enable_grad(), disable_checkpointing(), torch.backends.cudnn.flags(enabled=False):
        for batch in split_batches(batches, 1):
            output = batch.map_tensors(torch.clone).call_model(model)
            if (loss := task.compute_sensitivity_loss(output, batch, generator)).requires_grad:
                loss.backward()
            sample_count += batch.size
            row_count = max((each.row_count for each in moments.values()), default=0)
            if row_count >= _CONFIG.row_count or sample_count >= _CONFIG.sample_count:
                break
    errors: FormatErrors = {}
    for name, fisher in fishers.items():
        matrix = get_matrix(model.get_submodule(name))
        factor = estimate_remaining_error(moments[name]) / 12 / sample_count
        errors[name] = {}
        for each in formats[name]:
            steps = compute_scales(matrix, each).float()
            steps = each.expand_scales(steps, matrix.shape[1])[:, :: _FINEST_FORMAT.group_size]
            errors[name][each] = factor * float((fisher * steps.square()).sum())
    return errors


def allocate_formats(
    errors: FormatErrors, shapes: Mapping[str, tuple[int, ...]], max_bytes: float
) -> dict[str, WeightFormat]:
    """Return a format for each layer of `errors`, within `max_bytes` or else the smallest.

    From the smallest formats, it repeats the upgrade that removes the most error for each byte.
    """
    sizes = {name: {f: f.count_bytes(shapes[name]) for f in errors[name]} for name in errors}
    selected = {name: min(options, key=options.__getitem__) for name, options in sizes.items()}
    spare_bytes = max_bytes - sum(sizes[name][each] for name, each in selected.items())
    while upgrades := [
        ((errors[name][current] - errors[name][each]) / extra_bytes, extra_bytes, name, each)
        for name, current in selected.items()
        for each, size in sizes[name].items()
        if 0 < (extra_bytes := size - sizes[name][current]) <= spare_bytes
    ]:
        _, extra_bytes, name, selected_format = max(upgrades, key=lambda upgrade: upgrade[0])
        selected[name] = selected_format
        spare_bytes -= extra_bytes
    return selected
