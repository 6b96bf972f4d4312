"""Rescaling of the error curves to the measured output error of a trial selection.

A curve assumes independent errors across positions and channels, which is wrong by a factor that
varies widely by layer. With e the residual of a layer's removed inputs regressed on its kept ones,
the first-order output error is

    Σ_samples (Σ_layers ⟨∂L/∂x, e⟩)²

One backward pass, on samples that the curves were not fitted to, gives it for every group. For a
factorable layer, e is the part of its output that the rank omits. For a layer that normalizes its
residual branches, e is each normalized branch.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from prunus.allocation.solver import ErrorCurves
from prunus.calibration.autocast import AutocastConfig
from prunus.calibration.batches import split_calibration_batches
from prunus.calibration.gradients import GradientInterceptor, run_gradient_passes
from prunus.calibration.kernels import cast_to_matmul_precision, multiply_matrices
from prunus.calibration.layer_calls import LayerCall
from prunus.calibration.statistics import Statistics
from prunus.data.batch import Batch
from prunus.execution import ranks
from prunus.recovery.low_rank import RANK_STEP, Spectrum
from prunus.structure.calls import CallSite
from prunus.structure.calls import map_tree as replace_in
from prunus.structure.groups import Selection
from prunus.structure.model_structure import Structure
from prunus.tasks.task import Task
from prunus.transforms.obs import find_dense_consumers

Part = int | str | tuple[int]  # a group index, a block name, or (factorable layer index,)


@dataclass(frozen=True)
class _MeasurementConfig:
    min_pruned_fraction: float = 0.12
    max_pruned_fraction: float = 0.9
    # A first-order estimate understates the error of dropping a block.
    drop_error_multiplier: float = 2.0


_CONFIG = _MeasurementConfig()


def _multiply_rounded(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right`, in bfloat16 if the activations are computed in it too."""
    return multiply_matrices(cast_to_matmul_precision(left), cast_to_matmul_precision(right))


@dataclass(frozen=True)
class _InputResidual:
    """The input residual e = (x − mean)[removed] − (x − mean)[kept] @ regression of a layer."""

    part: Part
    mean: Tensor
    removed: Tensor
    kept: Tensor
    regression: Tensor

    def compute_effect(self, rows: Tensor, gradient: Tensor) -> Tensor:
        centered = rows - self.mean
        if not len(self.kept):
            return torch.linalg.vecdot(centered, gradient)
        removed, kept = (
            centered.gather(1, indices.expand(len(rows), -1))
            for indices in (self.removed, self.kept)
        )
        error = removed.sub_(_multiply_rounded(kept, self.regression))
        return torch.linalg.vecdot(error, gradient.gather(1, self.removed.expand(len(rows), -1)))


@dataclass(frozen=True)
class _RankResidual:
    """The output residual e = (y − mean) (I − kept reconstructionᵀ) of a factored layer."""

    part: Part
    mean: Tensor  # without the bias
    kept: Tensor
    reconstruction: Tensor

    def compute_effect(self, rows: Tensor, gradient: Tensor) -> Tensor:
        centered = rows - self.mean
        projected = _multiply_rounded(_multiply_rounded(centered, self.kept), self.reconstruction.T)
        return torch.linalg.vecdot(centered.sub_(projected), gradient)


class _ErrorInterceptor(GradientInterceptor):
    """Accumulates Σ_layers ⟨gradient, e⟩ for each part and sample in `effects`."""

    def __init__(
        self,
        model: nn.Module,
        batch: Batch,
        *,
        structure: Structure,
        input_residuals: dict[int, list[_InputResidual]],
        rank_residuals: dict[int, _RankResidual],
        autocast: AutocastConfig,
    ) -> None:
        super().__init__(model, structure, batch)
        self._input_residuals, self._rank_residuals = input_residuals, rank_residuals
        self._autocast = autocast
        self._branches = {
            site: (block.module, index)
            for block in structure.blocks
            if not block.layers
            for site, index in block.branches.items()
        }
        self.effects: dict[Part, Tensor] = {}

    def handle_call(self, site: CallSite, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if site in self._branches:
            name, operand = self._branches[site]
            hook = partial(self._accumulate_branch_effects, name, args[operand].detach())
            branch = self.attach_gradient_hook(args[operand], hook)
            return func(*args[:operand], branch, *args[operand + 1 :], **kwargs)
        if (index := self.layer_indices.get(site, -1)) in self._input_residuals:
            call = LayerCall(self.structure.layers[index], args, kwargs)
            x = self.attach_gradient_hook(
                call.x,
                partial(self._accumulate_effects, self._input_residuals[index], call, call.x),
            )
            args, kwargs = replace_in((args, kwargs), Tensor, lambda t: x if t is call.x else t)
        y = func(*args, **kwargs)
        if index not in self._rank_residuals:
            return y
        call = LayerCall(self.structure.layers[index], args, kwargs)
        residual = self._rank_residuals[index]
        if call.bias is not None:
            residual = replace(residual, mean=residual.mean + call.bias.detach().float())
        return self.attach_gradient_hook(y, partial(self._accumulate_effects, [residual], call, y))

    def _accumulate_effects(
        self,
        input_residuals: Sequence[_InputResidual | _RankResidual],
        call: LayerCall,
        values: Tensor,
        gradient: Tensor,
    ) -> None:
        rows, gradient = (call.flatten_to_rows(t.detach()).float() for t in (values, gradient))
        for residual in input_residuals:
            with self._autocast.autocast_matmuls():
                self._add_row_effects(residual.part, residual.compute_effect(rows, gradient))

    def _accumulate_branch_effects(self, name: str, branch: Tensor, gradient: Tensor) -> None:
        self._add_row_effects(name, torch.linalg.vecdot(branch.float(), gradient.float()).flatten())

    def _add_row_effects(self, part: Part, effects: Tensor) -> None:
        size, row_count = self.batch.size, len(effects)
        sample = torch.arange(row_count, device=effects.device) * size // max(row_count, 1)
        total = self.effects.setdefault(part, effects.new_zeros(size, dtype=torch.float32))
        total.index_add_(0, sample, effects.nan_to_num(0, 0, 0))


def _build_input_residuals(
    structure: Structure, statistics: Statistics, removed_units: Sequence[np.ndarray]
) -> dict[int, list[_InputResidual]]:
    residuals: dict[int, list[_InputResidual]] = defaultdict(list)

    def add_residual(part: Part, index: int, removed: np.ndarray) -> None:
        stats = statistics.layers[index]
        kept = np.delete(np.arange(len(stats.input_sum)), removed)
        removed_index, kept_index = (
            torch.as_tensor(a, device=stats.input_sum.device) for a in (removed, kept)
        )
        residuals[index].append(
            _InputResidual(
                part,
                stats.mean,
                removed_index,
                kept_index,
                stats.solve_regression(kept_index, removed_index),
            )
        )

    for group, consumers in find_dense_consumers(structure).items():
        for index in consumers:
            if (
                index in statistics.layers
                and (input_axis := structure.layers[index].input_axis) is not None
            ):
                add_residual(
                    group,
                    index,
                    structure.units.get_unit_positions(input_axis, group)[
                        removed_units[group]
                    ].ravel(),
                )
    index_by_layer = {layer: index for index, layer in enumerate(structure.layers)}
    for block in structure.blocks:
        for index in (index_by_layer[layer] for layer in block.layers):
            if index in statistics.layers:
                add_residual(
                    block.module, index, np.arange(len(statistics.layers[index].input_sum))
                )
    return residuals


def _build_rank_residual(
    layer_index: int, statistics: Statistics, spectrum: Spectrum, rank: int
) -> _RankResidual:
    stats, directions = statistics.layers[layer_index], spectrum.directions[:, :rank]
    mean = stats.weight.float() @ stats.mean
    return _RankResidual((layer_index,), mean, *spectrum.sensitivity.compute_projection(directions))


def rescale_to_measured_error(
    structure: Structure,
    statistics: Statistics,
    errors: ErrorCurves,
    spectra: Mapping[int, Spectrum],
    trial: Selection,
    batches: Sequence[Batch],
    *,
    task: Task,
    autocast: AutocastConfig,
    seed: int,
) -> ErrorCurves:
    """Return `errors` rescaled to those measured near `trial`, with each block's drop error."""
    curves, removed_units = errors.curves, []
    for curve, kept in zip(curves, trial.kept, strict=True):
        size = len(curve.order)
        count = np.clip(
            size - len(kept), _CONFIG.min_pruned_fraction * size, _CONFIG.max_pruned_fraction * size
        )
        removed_units.append(curve.order[: max(1, int(count))])
    input_residuals = _build_input_residuals(structure, statistics, removed_units)
    trial_ranks = {p: trial.factored.get(p, RANK_STEP * len(e)) for p, e in errors.factors.items()}
    rank_residuals = {
        p: _build_rank_residual(p, statistics, spectra[p], rank) for p, rank in trial_ranks.items()
    }
    create_interceptor = partial(
        _ErrorInterceptor,
        structure=structure,
        input_residuals=input_residuals,
        rank_residuals=rank_residuals,
        autocast=autocast,
    )
    chunks = split_calibration_batches(structure, batches)
    scale = statistics.sample_count / sum(batch.size for batch in batches)
    local_chunks = ranks.select_local_shard(chunks)
    passes = run_gradient_passes(
        structure.model, local_chunks, task, autocast, create_interceptor, seed=seed
    )
    by_chunk = {
        chunk_index: {
            part: float(effects.square().sum()) for part, effects in interceptor.effects.items()
        }
        for (chunk_index, _), (interceptor, _) in zip(local_chunks, passes, strict=True)
    }
    measured: dict[Part, float] = defaultdict(float)
    for squares in ranks.gather_by_index(by_chunk):
        for part, square in squares.items():
            measured[part] += scale * square

    expected: dict[Part, float] = {
        group: float((curve.errors - curve.non_dense_errors)[: len(removed_units[group])].sum())
        for group, curve in enumerate(curves)
    }
    expected |= {
        (p,): float(errors.factors[p][rank // RANK_STEP - 1]) for p, rank in trial_ranks.items()
    }
    ratios = {
        part: measured[part] / e for part, e in expected.items() if measured[part] > 0 and e > 0
    }
    median_ratio = float(np.median(list(ratios.values()) or [1.0]))
    blocks = (block.module for block in structure.blocks)
    return ErrorCurves(
        [replace(c, errors=c.errors * ratios.get(w, median_ratio)) for w, c in enumerate(curves)],
        {
            name: _CONFIG.drop_error_multiplier * measured[name]
            for name in blocks
            if measured[name] > 0
        },
        {
            layer_index: e * ratios.get((layer_index,), median_ratio)
            for layer_index, e in errors.factors.items()
        },
    )
