"""Closed-form recovery of a pruned model, without labels or training.

In execution order, each layer is refitted from its inputs x in the pruned model to its outputs y
in the original:

    W, b = argmin Σ_rows a ‖W x + b − y − (s − s_pruned) / g‖² + λ ‖W − W_pruned‖²

`a` is the row's importance. If the output is scaled by g and added to a residual stream s, the
target includes the stream's error, so that errors cancel instead of accumulating. Before a ReLU,
a negative output only has to stay negative. A layer selected for factorization is truncated to
its rank immediately, so that later layers compensate for that error too.

No parameter is added, because code that reads only `.weight` would omit a new bias. A layer with
no bias and no subsequent BatchNorm is fitted with b = 0.
"""

import logging
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from prunus.calibration.autocast import NO_AUTOCAST, AutocastConfig
from prunus.calibration.linear_algebra import compute_gram, solve_grouped_ridge, solve_ridge
from prunus.calibration.sensitivity import Sensitivity
from prunus.calibration.sequential import ForwardPair, iterate_layers
from prunus.calibration.statistics import LayerStatistics, Statistics
from prunus.data.batch import Batch
from prunus.errors import PrunusError
from prunus.execution.journal import run_step
from prunus.execution.progress import create_progress_bar
from prunus.recovery.low_rank import truncate_rank
from prunus.recovery.refit_layers import find_refit_layers
from prunus.recovery.targets import sample_regression_problem
from prunus.structure.edits import get_named_tensors, is_inside_modules
from prunus.structure.groups import Indices, Selection
from prunus.structure.layers import DenseLayer
from prunus.structure.model_structure import Structure
from prunus.structure.pruning import get_kept_indices, select_indices

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _RefitConfig:
    min_rows: int = 6144
    rows_per_column: int = 16  # Halved for a layer whose inputs were not pruned.
    max_input_elements: int = 10**8


_REFIT = _RefitConfig()


@torch.no_grad()
def refit_model(
    original: nn.Module,
    pruned: nn.Module,
    structure: Structure,
    selection: Selection,
    statistics: Statistics,
    batches: Sequence[Batch],
    *,
    row_multiplier: float = 1.0,
    autocast: AutocastConfig = NO_AUTOCAST,
    seed: int = 0,
) -> None:
    """Refit `pruned`, the result of applying `selection` to `original`, in place on `batches`.

    `structure` and `statistics` describe `original`. `row_multiplier` scales the number of rows
    per layer, which are sampled with `seed`.
    """
    fitter = _LayerFitter(pruned, structure, selection, statistics, autocast)
    layers: list[DenseLayer] = []
    first_token_weights: list[float] = []
    is_affected = False
    dense_indices = {layer: index for index, layer in enumerate(structure.layers)}
    for layer in find_refit_layers(structure):
        index = dense_indices.get(layer, -1)
        is_dropped = is_inside_modules(f"{layer.module}.", selection.dropped)
        has_pruned_inputs = fitter.get_kept_indices(layer.input_axis) is not None
        is_affected |= is_dropped or has_pruned_inputs or index in selection.factored
        if is_dropped or not is_affected or not layer.weight:
            continue
        if layer.is_aligned:
            layers.append(fitter.update_group_count(layer))
            first_token_weights.append(statistics.first_token_weights.get(index, 1.0))
        elif has_pruned_inputs and index in statistics.layers:
            fitter.compensate_pruned_inputs(layer, statistics.layers[index])

    logger.info("Refitting %d layers", len(layers))
    row_counts = [fitter.compute_row_count(layer, row_multiplier) for layer in layers]
    passes = iterate_layers(original, pruned, structure, layers, batches, row_counts, autocast)
    with closing(passes):
        for index, pairs in create_progress_bar(passes, "Refitting", len(layers)):
            arguments = (pairs, row_counts[index], first_token_weights[index], seed + index)
            if solution := run_step(
                "layer", partial(fitter.solve_layer, layers[index], *arguments)
            ):
                fitter.apply_solution(layers[index], *solution)


def _has_offset(layer: DenseLayer) -> bool:
    """Return whether `layer` has a bias or a BatchNorm mean that can absorb a constant."""
    return bool(layer.bias or layer.norm_mean)


class _LayerFitter:
    """Solves for and writes the weights of the layers of `pruned`."""

    def __init__(
        self,
        pruned: nn.Module,
        structure: Structure,
        selection: Selection,
        statistics: Statistics,
        autocast: AutocastConfig,
    ) -> None:
        self._state, self._autocast = get_named_tensors(pruned), autocast
        self._kept_mask = structure.units.compute_keep_mask(selection)
        self._factorizations = {
            structure.layers[index]: (Sensitivity(statistics.fishers[index]), rank)
            for index, rank in selection.factored.items()
        }

    def get_kept_indices(self, axis: Indices | None) -> Indices | None:
        """Return the indices that are kept along `axis`, or None if all are."""
        return get_kept_indices((axis,), self._kept_mask).get(0)

    def update_group_count(self, layer: DenseLayer) -> DenseLayer:
        """Return `layer` with the number of groups that it has in the pruned model."""
        kept = self.get_kept_indices(layer.output_axis if layer.is_transposed else layer.input_axis)
        if layer.group_count == 1 or kept is None:
            return layer
        return replace(layer, group_count=len(kept) // self._state[layer.weight or ""].shape[1])

    def compute_row_count(self, layer: DenseLayer, multiplier: float) -> int:
        """Return the number of rows to fit `layer` on, scaled by `multiplier`."""
        column_count = layer.get_matrix_shape(self._state)[1]
        divisor = 2 if self.get_kept_indices(layer.input_axis) is None else 1
        row_count = max(_REFIT.min_rows, _REFIT.rows_per_column // divisor * column_count)
        max_row_count = _REFIT.max_input_elements // (layer.group_count * column_count)
        return min(int(multiplier * row_count), max_row_count)

    def solve_layer(
        self,
        layer: DenseLayer,
        pairs: dict[int, ForwardPair],
        row_count: int,
        first_token_weight: float,
        seed: int,
    ) -> tuple[Tensor, Tensor] | None:
        """Return the weight matrix and output offset of `layer`, or None if it has too few rows."""
        kept, kept_inputs = map(self.get_kept_indices, (layer.output_axis, layer.input_axis))
        problem = sample_regression_problem(
            layer, pairs, self._state, kept, row_count, first_token_weight, seed, kept_inputs
        )
        if problem is None:
            return None
        x, target, weights = problem.x, problem.target, problem.row_weights
        if not (x.sum() + target.sum()).isfinite():
            raise PrunusError(
                f"The input or output of {layer.module} has NaN or infinite values on this data."
            )
        # Centering exempts the offset from the ridge penalty. The constant last column fits the
        # change in the offset that the ReLU slack allows.
        has_offset = _has_offset(layer)
        x_mean, offset = (has_offset * weights @ rows / weights.sum() for rows in (x, target))
        constant = has_offset * float(x.sub_(x_mean)[:64].square().mean().sqrt())
        x[:, -1] = constant
        scales = weights.sqrt()[:, None]
        prior = layer.get_weight_view(self._state).reshape(target.shape[1], -1).float()
        x.mul_(scales)
        target.sub_(offset).mul_(scales)
        if layer.group_count > 1:
            return self._solve_groups(layer, x[:, :-1], target, prior, x_mean[:-1], offset)
        slack = None if problem.slack is None else problem.slack.mul_(scales)
        with self._autocast.autocast_matmuls():
            gram = compute_gram(x) if layer in self._factorizations else None
            solution = solve_ridge(x, target, F.pad(prior, (0, 1)), slack, gram)
        matrix = solution[:, :-1]
        if gram is not None:
            sensitivity, rank = self._factorizations[layer]
            sensitivity = sensitivity.select_outputs(kept)
            matrix = truncate_rank(matrix, gram[:-1, :-1], len(x), sensitivity, rank)
        return matrix, offset + constant * solution[:, -1] - matrix @ x_mean[:-1]

    def _solve_groups(
        self,
        layer: DenseLayer,
        x: Tensor,
        target: Tensor,
        prior: Tensor,
        mean: Tensor,
        offset: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Return the result of `solve_layer` for rows from which `mean` and `offset` were taken."""
        groups = (layer.group_count, -1)
        row_shape = (-1, layer.group_count, layer.get_weight_view(self._state).shape[-1])

        def split_groups(rows: Tensor) -> Tensor:
            """Return `rows` with shape (groups, rows, columns per group)."""
            return rows.unflatten(1, row_shape).movedim(2, 0).flatten(2).contiguous()

        matrices = solve_grouped_ridge(
            split_groups(x), target.unflatten(1, groups).transpose(0, 1), prior.unflatten(0, groups)
        )
        return matrices.flatten(0, 1), offset - (matrices @ split_groups(mean[None]).mT).flatten()

    def apply_solution(self, layer: DenseLayer, matrix: Tensor, offset: Tensor) -> None:
        """Set the weight of `layer` to `matrix`, and add `offset` to its output if possible."""
        weight = layer.get_weight_view(self._state)
        weight.copy_(matrix.reshape(weight.shape))
        if layer.bias:
            bias = layer.get_bias_view(self._state)
            bias += offset.view_as(bias)
        elif layer.norm_mean:
            self._state[layer.norm_mean] -= offset

    def compensate_pruned_inputs(self, layer: DenseLayer, stats: LayerStatistics) -> None:
        """Update an unaligned `layer` by regressing its pruned inputs on the kept, from `stats`."""
        mask = torch.as_tensor(self._kept_mask[layer.input_axis], device=stats.input_sum.device)
        kept, removed = mask.nonzero()[:, 0], (~mask).nonzero()[:, 0]
        weight = select_indices(
            stats.weight.float(), get_kept_indices((layer.output_axis,), self._kept_mask).items()
        )
        regression = stats.solve_regression(kept, removed, intercept=_has_offset(layer))
        matrix = weight[..., kept] + weight[..., removed] @ regression.T
        offsets = weight @ stats.mean - matrix @ stats.mean[kept]
        self.apply_solution(layer, matrix, offsets.reshape(len(matrix), -1).sum(1))
