"""Low-rank factorization of linear layers, weighted by input covariance and output sensitivity.

For input covariance H and output sensitivity L Lᵀ, the minimal error at rank r is the sum of all
but the r largest eigenvalues of Lᵀ W H Wᵀ L (Eckart and Young, 1936).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from prunus.calibration.kernels import multiply_matrices
from prunus.calibration.linear_algebra import compute_cholesky, compute_gram, to_float64
from prunus.calibration.sensitivity import Sensitivity
from prunus.calibration.statistics import LayerStatistics, Statistics
from prunus.execution import ranks
from prunus.execution.progress import create_progress_bar
from prunus.execution.seeding import use_seed
from prunus.structure.edits import Edits, FactorSpec, apply_edits, get_named_tensors
from prunus.structure.layers import DenseLayer

RANK_STEP = 16
_MIN_SAVED_FRACTION = 0.1  # of a layer's weights
_SVD_OVERSAMPLING = 16  # A randomized SVD without oversampling amplifies rounding errors.


@dataclass(frozen=True)
class Spectrum:
    """A layer's error at each candidate rank, and its principal output directions."""

    errors: Tensor  # At ranks RANK_STEP, 2 RANK_STEP, ..., up to the last that saves weights.
    directions: Tensor  # (outputs, rank), in the space of Lᵀ y
    sensitivity: Sensitivity


def compute_spectra(
    statistics: Statistics, sensitivities: Mapping[int, Sensitivity], layer_indices: Sequence[int]
) -> dict[int, Spectrum]:
    """Return the spectrum of each of `layer_indices` that has a covariance in `statistics`."""
    layers = statistics.layers
    measured = [i for i in layer_indices if i in layers and layers[i].gram is not None]
    return {
        index: _compute_spectrum(layers[index], sensitivities[index])
        for index in create_progress_bar(measured, "Factoring")
    }


def _compute_spectrum(stats: LayerStatistics, sensitivity: Sensitivity) -> Spectrum:
    outputs, inputs = stats.weight.shape
    max_rank = int((1 - _MIN_SAVED_FRACTION) * inputs * outputs / (inputs + outputs))
    eigenvalues, directions = _compute_principal_components(
        sensitivity.apply_weighting(stats.weight.float() * stats.deviation),
        stats.correlation,
        stats.compute_damping(inputs),
        max_rank,
    )
    tail_sums = eigenvalues.flip(0).cumsum(0).flip(0)
    errors = tail_sums[RANK_STEP : max_rank + 1 : RANK_STEP]
    return Spectrum(errors, directions, sensitivity)


def truncate_rank(
    weight: Tensor, gram: Tensor, row_count: int, sensitivity: Sensitivity, rank: int
) -> Tensor:
    """Return the A of rank `rank` that minimizes ‖Lᵀ (weight − A) xᵀ‖², for `sensitivity` L Lᵀ.

    `gram` is xᵀx, for inputs x with `row_count` rows.
    """
    # The damping lets `weight` determine the directions that x does not span.
    damping = max(0.01 / row_count, 1e-6) * float(gram.diagonal().mean()) + 1e-20
    weighted = sensitivity.apply_weighting(weight)
    directions = _compute_principal_components(weighted, gram, damping, rank)[1]
    encoder, decoder = sensitivity.compute_projection(directions)
    return multiply_matrices(decoder, multiply_matrices(encoder.T, weight))


def _compute_principal_components(
    weight: Tensor, gram: Tensor, damping: float, count: int
) -> tuple[Tensor, Tensor]:
    """Return the descending eigenvalues and first `count` eigenvectors of W (G + `damping` I) Wᵀ.

    W is `weight` and G is `gram`. The decomposed matrix has the size of the smaller side of W.
    """
    if len(weight) <= weight.shape[1]:
        product = multiply_matrices(weight, gram).add_(weight, alpha=damping)
        return _decompose_symmetric(multiply_matrices(product, weight.T), count)
    root = multiply_matrices(weight, compute_cholesky(gram, damping))
    eigenvalues, vectors = _decompose_symmetric(compute_gram(root), count)
    vectors = F.normalize(multiply_matrices(root, vectors), dim=0, eps=1e-30)
    # Smaller eigenvalues are rounding errors.
    return eigenvalues, vectors * (eigenvalues[:count] > 1e-6 * eigenvalues[0])


def _decompose_symmetric(matrix: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the descending eigenvalues of `matrix`, and its first `count` eigenvectors."""
    try:
        eigenvalues, vectors = torch.linalg.eigh(matrix if matrix.is_cpu else to_float64(matrix))
    except torch.linalg.LinAlgError:  # float32 may not converge on repeated eigenvalues.
        eigenvalues, vectors = torch.linalg.eigh(to_float64(matrix))
    return eigenvalues.flip(0).clamp_min(0).to(matrix), vectors[:, -count:].flip(1).to(matrix)


@torch.no_grad()
def factorize_layers(model: nn.Module, layer_ranks: Mapping[DenseLayer, int]) -> None:
    """Replace each layer of `model` in `layer_ranks` by the two factors of its truncated SVD."""
    state = get_named_tensors(model)
    for layer, rank in layer_ranks.items():
        shape, bias = tuple(state[layer.weight or ""].shape), state.get(f"{layer.module}.bias")
        up, down = ranks.run_on_rank_zero(
            partial(_compute_factors, layer.get_weight_view(state).float(), rank)
        )
        sizes = FactorSpec(shape, down.shape[1], len(down), len(up), bias is not None)
        apply_edits(model, Edits(factors={layer.module: sizes}))
        values = {"down.weight": down, "up.weight": up, "up.bias": bias}
        for name, parameter in model.get_submodule(layer.module).named_parameters():
            parameter.copy_(values[name])  # type: ignore[arg-type]


def _compute_factors(weight: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    with use_seed(0):
        left, values, right = torch.svd_lowrank(weight, rank + _SVD_OVERSAMPLING, niter=1)
    root = values[:rank].sqrt()
    return left[:, :rank] * root, (right[:, :rank] * root).T
