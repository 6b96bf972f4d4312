"""Optimal Brain Surgeon (Hassibi and Stork, 1993) on units: their removal order and errors.

A layer with input covariance H, refitted after the inputs S are removed, has the output error

    tr(F W_S ([H⁻¹]_SS)⁻¹ W_Sᵀ)

where F is the sensitivity of the model's output to the layer's outputs. The error of a unit is the
sum over its consumers.
"""

import math
import random
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from prunus.allocation.solver import ErrorCurve
from prunus.calibration.kernels import invert_cholesky, multiply_matrices, solve_batched
from prunus.calibration.linear_algebra import compute_cholesky
from prunus.calibration.sensitivity import Sensitivity
from prunus.calibration.statistics import LayerStatistics, Statistics
from prunus.execution.progress import create_progress_bar
from prunus.structure.groups import GroupMember
from prunus.structure.model_structure import Structure


@dataclass(frozen=True)
class _RankingConfig:
    round_count: int = 16
    max_consumer_bytes: int = 2**29


_CONFIG = _RankingConfig()


class _Consumer:
    """One consumer's H⁻¹ and W over the remaining units, each of `unit_width` columns.

    `weight` has shape (columns, outputs) and is scaled by √F. Its rows are at `columns` of
    `inverse`, by default all. Removing units is a Cholesky factorization of H⁻¹ in removal order,
    so only its diagonal blocks are updated, and other entries are computed when they are needed.
    """

    def __init__(
        self, inverse: Tensor, weight: Tensor, unit_width: int, columns: Tensor | None = None
    ) -> None:
        self._inverse, self._weight, self._unit_width = inverse, weight, unit_width
        self._columns = torch.arange(len(weight)).to(weight.device) if columns is None else columns
        by_unit = self._columns.view(-1, unit_width)
        self._blocks = inverse[by_unit[:, :, None], by_unit[:, None, :]]
        self._factor = inverse.new_zeros(len(weight), 0)  # (remaining columns, removed columns)

    def compute_errors(self) -> Tensor:
        """Return the error of removing each unit alone."""
        if self._unit_width == 1:
            energy = torch.linalg.vector_norm(self._weight, dim=1).square()
            return energy / self._blocks.flatten().clamp_min(1e-12)
        columns = self._weight.unflatten(0, (-1, self._unit_width))
        return solve_batched(self._blocks, columns @ columns.mT).diagonal(0, 1, 2).sum(1)

    def remove_units(self, removed: Tensor, kept: Tensor) -> Tensor:
        """Remove the units `removed` in order, and return the exact error that each adds."""
        offsets = torch.arange(self._unit_width, device=removed.device)
        removed_rows, kept_rows = (
            (units[:, None] * self._unit_width + offsets).flatten() for units in (removed, kept)
        )
        entries = self._inverse.index_select(0, self._columns[removed_rows])
        panel = entries.T.index_select(0, self._columns)
        panel -= multiply_matrices(self._factor, self._factor.index_select(0, removed_rows).T)
        pivot = compute_cholesky(panel.index_select(0, removed_rows), 1e-7)
        whitening = torch.linalg.solve_triangular(
            pivot, torch.eye(len(pivot)).to(pivot), upper=False
        )
        whitened_weight = multiply_matrices(whitening, self._weight.index_select(0, removed_rows))
        panel = multiply_matrices(panel.index_select(0, kept_rows), whitening.T)
        self._weight = self._weight.index_select(0, kept_rows)
        self._weight -= multiply_matrices(panel, whitened_weight)
        by_unit = panel.reshape(len(kept), self._unit_width, len(pivot))
        self._blocks = self._blocks[kept] - by_unit @ by_unit.mT
        self._factor = torch.cat([self._factor.index_select(0, kept_rows), panel], 1)
        self._columns = self._columns[kept_rows]
        return whitened_weight.square().sum(1).view(-1, self._unit_width).sum(1)


def _compute_curve(consumers: list[_Consumer], base_errors: Tensor) -> ErrorCurve:
    """Return the curve of greedy removal in batches. `base_errors` is added to `consumers`'."""
    remaining = torch.arange(len(base_errors), device=base_errors.device)
    min_count = math.ceil(len(base_errors) / 64)
    order, errors = [], []
    while len(remaining):
        count = max(
            min_count, math.ceil(min(len(base_errors) / _CONFIG.round_count, len(remaining) / 5))
        )
        ranked = sum(
            (consumer.compute_errors() for consumer in consumers), base_errors[remaining]
        ).argsort(stable=True)
        removed, kept = ranked[:count], ranked[count:].sort().values
        errors.append(
            sum(
                (consumer.remove_units(removed, kept) for consumer in consumers),
                base_errors[remaining[removed]],
            )
        )
        order.append(remaining[removed])
        remaining = remaining[kept]
    units = torch.cat(order)
    return ErrorCurve(
        *(part.cpu().numpy() for part in (units, torch.cat(errors), base_errors[units]))
    )


def _scale_weight(stats: LayerStatistics, sensitivity: Sensitivity) -> Tensor:
    """Return (√F W)ᵀ for inputs of unit variance. Kernel taps count as separate outputs."""
    scaled = sensitivity.apply_weighting((stats.weight.float() * stats.deviation).flatten(1))
    return scaled.reshape(-1, stats.weight.shape[-1]).T


def _invert_correlation(stats: LayerStatistics) -> Tensor:
    damping = stats.compute_damping(len(stats.input_sum))
    return invert_cholesky(compute_cholesky(stats.correlation, damping)).mul_(1 + damping)


def estimate_sensitivities(statistics: Statistics) -> dict[int, Sensitivity]:
    """Return F by layer index. A layer without gradients gets the median layer's total error."""

    def compute_total_error(index: int, fisher: Tensor) -> float:
        return (
            float(_scale_weight(statistics.layers[index], Sensitivity(fisher)).square().sum())
            + 1e-20
        )

    # Adding the mean keeps an output that was inactive on these samples from having zero cost.
    fishers = {i: s.fisher + s.fisher.mean() / 2 for i, s in statistics.layers.items()}
    if unreached := [index for index, fisher in fishers.items() if not fisher.any()]:
        errors = [compute_total_error(*pair) for pair in fishers.items() if pair[1].any()]
        median_error = float(np.median(errors or [1.0]))
        for index in unreached:
            ones = torch.ones_like(fishers[index])
            fishers[index] = ones * (median_error / compute_total_error(index, ones))
    accumulators = {
        index: stats.fisher_accumulator
        for index, stats in statistics.layers.items()
        if stats.fisher_accumulator
    }
    return {
        i: accumulators[i].estimate_sensitivity(f) if i in accumulators else Sensitivity(f)
        for i, f in fishers.items()
    }


def find_dense_consumers(structure: Structure) -> dict[int, list[int]]:
    """Return for each group the indices of its consumers in `structure.layers`."""
    consumers = defaultdict(list)
    for index, layer in enumerate(structure.layers):
        for group in structure.units.find_axis_groups(layer.input_axis):
            consumers[group].append(index)
    return consumers


def find_non_dense_members(structure: Structure) -> list[list[GroupMember]]:
    """Return for each group the weights whose error no dense layer's statistics cover.

    These are its other consumers (recurrent, grouped, transposed, fused attention), or its
    producers if no consumer has a weight.
    """
    dense_consumers = find_dense_consumers(structure)
    covered = {id(layer.input_axis) for layer in structure.layers}
    selected = []
    for index, group in enumerate(structure.groups):
        consumers = [
            member
            for member in group.members
            if member.is_consumer
            and id(structure.state[member.tensor].axes[member.axis]) not in covered
        ]
        producers = [member for member in group.members if member.is_producer]
        selected.append(consumers if consumers or index in dense_consumers else producers)
    return selected


def _sample_consumers(statistics: Statistics, consumers: list[int]) -> tuple[list[int], float]:
    """Return a sample of `consumers` that fits in memory, and the scale that compensates.

    Only the residual stream of a large model needs sampling.
    """
    selected = [index for index in consumers if index in statistics.layers]
    layers = [statistics.layers[index] for index in selected]
    size = sum(4 * (s.weight.numel() + len(s.input_sum) ** 2) for s in layers if s.gram is not None)
    if size <= _CONFIG.max_consumer_bytes:
        return selected, 1.0
    count = math.ceil(len(selected) * _CONFIG.max_consumer_bytes / size)
    return sorted(random.Random(0).sample(selected, count)), math.sqrt(len(selected) / count)


def compute_error_curves(
    structure: Structure,
    statistics: Statistics,
    fishers: Mapping[int, Sensitivity],
    non_dense_members: list[list[GroupMember]],
) -> list[ErrorCurve]:
    """Return the error curve of each group of `structure`."""
    units, consumers_by_group = structure.units, find_dense_consumers(structure)
    device = next(structure.model.parameters()).device
    inverses: dict[int, Tensor] = {}  # cached for layers that also consume a later group
    curves = []
    for group, size in enumerate(create_progress_bar(units.sizes, "Ranking")):
        base_errors = torch.zeros(size, device=device) + statistics.rescaling_errors.get(group, 0)
        for member in non_dense_members[group]:
            saliency = statistics.saliency[member.tensor].movedim(member.axis, 0).flatten(1).sum(1)
            base_errors += saliency[torch.as_tensor(member.positions)].sum(1)
        consumers = []
        sample, scale = _sample_consumers(statistics, consumers_by_group[group])
        for index in sample:
            stats, input_axis = statistics.layers[index], structure.layers[index].input_axis
            assert input_axis is not None
            positions = torch.as_tensor(units.get_unit_positions(input_axis, group), device=device)
            columns = positions.flatten()
            weight = _scale_weight(stats, fishers[index]).index_select(0, columns).mul_(scale)
            if stats.gram is None:
                base_errors += weight.square().sum(1).view(size, -1).sum(1)
                continue
            inverse = inverses.pop(index) if index in inverses else _invert_correlation(stats)
            if group < units.find_axis_groups(input_axis)[-1]:
                inverses[index] = inverse
            consumers.append(_Consumer(inverse, weight, positions.shape[1], columns))
        curves.append(_compute_curve(consumers, base_errors))
    # A group that the data never activated gets the median error instead of zero.
    median_error = np.median(
        [curve.errors.sum() for curve in curves if curve.errors.any()] or [1.0]
    )
    for curve in curves:
        if not curve.errors.any():
            curve.errors[:] = curve.non_dense_errors[:] = median_error / len(curve.errors)
    return curves
