"""Sparse least squares for one layer, by ADMM (Boža, 2024, arXiv:2401.02938)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from prunus.calibration.kernels import invert_cholesky, multiply_matrices
from prunus.calibration.linear_algebra import compute_cholesky
from prunus.transforms.masks import mask_lowest_values
from prunus.transforms.pattern import Pattern, compute_pattern_mask


@dataclass(frozen=True)
class _AdmmConfig:
    selection_steps: int = 10
    refit_steps: int = 3
    damping: float = 0.02
    penalty: float = 0.6  # ρ


_CONFIG = _AdmmConfig()


def select_top_weights(
    scores: Tensor, count: int, pattern: Pattern | None, axis: int = -1
) -> Tensor:
    """Return a mask of the `count` highest `scores`. Those outside `pattern` rank last."""
    scores = scores.float()
    if pattern:
        scores = scores.where(compute_pattern_mask(scores, pattern, axis), -1 / scores)
    return ~mask_lowest_values(scores, scores.numel() - count)


def solve_sparse_least_squares(
    dense: Tensor, gram: Tensor, count: int, pattern: Pattern | None, fisher: Tensor
) -> Tensor:
    """Return the W with `count` non-zeros in `pattern` that minimizes the error against `dense`.

    The error is Σᵢ fisherᵢ (Wᵢ − denseᵢ) gram (Wᵢ − denseᵢ)ᵀ. With H the Gram matrix of inputs
    scaled to unit norm, and a mask M that tightens over the first steps:

        W = (dense H + ρ (Z − U)) (H + ρ I)⁻¹      Z = M ⊙ (W + U)      U = U + W − Z
    """
    norms = (gram.diagonal() + 1e-3 * gram.diagonal().mean()).sqrt().clamp_min(1e-12)
    hessian = gram / norms / norms[:, None]
    hessian.diagonal().add_(_CONFIG.damping)
    inverse = invert_cholesky(compute_cholesky(hessian, _CONFIG.penalty))
    output_scales = (fisher + 0.01 * fisher.mean() + 1e-30).sqrt()[:, None]
    z = target = dense * norms
    u = torch.zeros_like(z)
    for iteration in range(1, _CONFIG.selection_steps + _CONFIG.refit_steps + 1):
        w_plus_u = target + u
        if iteration > 1:  # the equation for W, rearranged to take one product
            w_plus_u.add_(multiply_matrices(z - w_plus_u, inverse), alpha=_CONFIG.penalty)
        if iteration <= _CONFIG.selection_steps:
            surplus = int((z.numel() - count) * (1 - iteration / _CONFIG.selection_steps) ** 3)
            mask = select_top_weights(w_plus_u.abs() * output_scales, count + surplus, pattern)
        z = w_plus_u * mask
        u = w_plus_u - z
    return z / norms
