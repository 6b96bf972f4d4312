"""Gram matrices and ridge regression."""

from dataclasses import dataclass

import torch
from torch import Tensor

from prunus.calibration.kernels import (
    BLOCK_SIZE,
    cast_to_matmul_precision,
    factorize_cholesky,
    iterate_blocks,
    multiply_matrices,
    solve_batched,
    solve_cholesky,
)

_CHUNK_ROW_COUNT = 2048  # Bounds the size of temporary copies.
# A narrower Gram matrix is cheap, and its damping can be below the rounding error of bfloat16.
_MIN_ROUNDED_WIDTH = 1024


@dataclass(frozen=True)
class _RidgeConfig:
    penalty_scales: tuple[float, ...] = (0.03, 0.3, 3.0, 30.0)  # times columns / rows
    validation_divisor: int = 8  # The last 1/8 of the rows selects the penalty.
    validation_outputs: int = 96
    hinge_iterations: int = 3
    hinge_momentum: float = 0.8


_RIDGE = _RidgeConfig()


def to_float64(tensor: Tensor) -> Tensor:
    """Return `tensor` in float64, on the CPU if its device (MPS) does not support that dtype."""
    return (tensor.cpu() if tensor.is_mps else tensor).double()


def add_upper_gram(gram: Tensor, rows: Tensor) -> None:
    """Add rowsᵀ rows to the blocks of `gram` on and above the diagonal, at half the full cost."""
    diagonal = gram.diagonal().clone()
    for chunk in rows.split(_CHUNK_ROW_COUNT):
        is_wide = rows.shape[1] >= _MIN_ROUNDED_WIDTH
        columns = (cast_to_matmul_precision(chunk) if is_wide else chunk).T.contiguous()
        for start, stop in iterate_blocks(len(columns)):
            gram[start:stop, start:] += multiply_matrices(columns[start:stop], columns[start:].T)
        if columns.dtype != rows.dtype:
            diagonal += torch.linalg.vector_norm(columns, dim=1, dtype=rows.dtype).square()
            gram.diagonal().copy_(diagonal)  # Its rounding error could exceed a solver's damping.


def mirror_upper(gram: Tensor) -> Tensor:
    """Copy the upper blocks of `gram` to its lower blocks in place, and return `gram`."""
    for stop in range(BLOCK_SIZE, len(gram), BLOCK_SIZE):
        gram[stop:, stop - BLOCK_SIZE : stop] = gram[stop - BLOCK_SIZE : stop, stop:].T
    return gram


def compute_gram(rows: Tensor) -> Tensor:
    """Return rowsᵀ rows."""
    gram = rows.new_zeros(rows.shape[1], rows.shape[1])
    add_upper_gram(gram, rows)
    return mirror_upper(gram)


def compute_cholesky(matrix: Tensor, damping: float) -> Tensor:
    """Return the Cholesky factor of `matrix` + `damping` I, with more damping if it fails."""
    diagonal = matrix.diagonal().clone()
    try:
        while True:
            matrix.diagonal().add_(damping)
            factor, failed = factorize_cholesky(matrix)
            if not failed or not matrix.diagonal().isfinite().all():
                return factor
            damping *= 10
    finally:
        matrix.diagonal().copy_(diagonal)


def solve_ridge(
    x: Tensor,
    target: Tensor,
    prior: Tensor,
    slack: Tensor | None = None,
    gram: Tensor | None = None,
) -> Tensor:
    """Return argmin_W ‖target − x Wᵀ‖² + λ ‖(W − prior) D‖², overwriting `x`.

    This is ridge regression (Hoerl and Kennard, 1970), where D holds the column norms of `x`.
    λ minimizes the error on held-out rows; if no λ improves on `prior`, the result is `prior`.
    Where `slack` is positive, any prediction up to `target + slack` has zero error. A caller that
    also needs xᵀx passes it as `gram`, so that it is computed once.
    """
    row_count, column_count = x.shape
    blocks = (block.square().sum(0) for block in x.split(BLOCK_SIZE))
    energy = sum(blocks, x.new_zeros(column_count))
    norms = (energy + 0.01 * energy.mean()).sqrt().clamp_min(1e-20)
    x /= norms
    # Solving for the change from `prior` keeps rounding errors proportional to that change.
    scaled_prior = cast_to_matmul_precision(prior * norms).T
    residual = target.clone()
    for start, stop in iterate_blocks(row_count, _CHUNK_ROW_COUNT):
        rows = cast_to_matmul_precision(x[start:stop])
        residual[start:stop] -= multiply_matrices(rows, scaled_prior)
    split = row_count - max(1, row_count // _RIDGE.validation_divisor)
    outputs = slice(None, None, max(1, target.shape[1] // _RIDGE.validation_outputs))
    validation_target = residual[split:, outputs]
    penalties = [scale * column_count / row_count for scale in _RIDGE.penalty_scales]
    if column_count > row_count:  # The dual system is smaller.
        kernel = compute_gram(x.T)
        system, validation_x = kernel[:split, :split], kernel[split:, :split]
        right_side = residual[:split, outputs]
        penalty = _select_penalty(penalties, system, right_side, validation_x, validation_target)
        if penalty is None:
            return prior
        dual = solve_cholesky(compute_cholesky(kernel, penalty), residual)
        return prior + multiply_matrices(dual.T, x) / norms
    train_x, validation_x = x[:split], x[split:]
    validation_gram = compute_gram(validation_x)
    if gram is None:
        system = compute_gram(train_x)
    else:
        system = (gram / norms).div_(norms[:, None]).sub_(validation_gram)
    right_side = _multiply_transposed(train_x, residual[:split])
    penalty = _select_penalty(
        penalties, system, right_side[:, outputs], validation_x, validation_target
    )
    if penalty is None:
        return prior
    system += validation_gram
    del validation_gram
    factor = compute_cholesky(system, penalty)
    del system
    right_side += _multiply_transposed(validation_x, residual[split:])
    change = solve_cholesky(factor, right_side)
    if slack is not None:
        change = _apply_slack(change, factor, x, residual, slack)
    return prior + change.T / norms


def solve_grouped_ridge(x: Tensor, target: Tensor, prior: Tensor) -> Tensor:
    """Return `solve_ridge` of many small problems at once.

    The first axis of `x`, `target`, `prior` and the result is the group. Each has its own λ.
    """
    row_count, column_count = x.shape[1:]
    residual = target - x @ prior.mT
    split = row_count - max(1, row_count // _RIDGE.validation_divisor)
    train_x, validation_x = x[:, :split], x[:, split:]
    grams = train_x.mT @ train_x, validation_x.mT @ validation_x
    right_sides = train_x.mT @ residual[:, :split], validation_x.mT @ residual[:, split:]
    energy = (grams[0] + grams[1]).diagonal(0, 1, 2)
    damping = torch.diag_embed(energy + 0.01 * energy.mean() + 1e-30) * (column_count / row_count)
    change, max_gain = torch.zeros_like(right_sides[0]), x.new_zeros(len(x), 1, 1)
    for scale in _RIDGE.penalty_scales:
        system = grams[0] + scale * damping
        trial = solve_batched(system, right_sides[0])
        # The decrease of the squared error on the held-out rows.
        gain = (trial * (2 * right_sides[1] - grams[1] @ trial)).sum((1, 2), keepdim=True)
        solution = solve_batched(system + grams[1], right_sides[0] + right_sides[1])
        change, max_gain = solution.where(gain > max_gain, change), gain.fmax(max_gain)
    return prior + change.mT


def _multiply_transposed(x: Tensor, values: Tensor) -> Tensor:
    """Return xᵀ `values`."""
    total = x.new_zeros(values.shape[1], x.shape[1])
    for rows, block in zip(x.split(_CHUNK_ROW_COUNT), values.split(_CHUNK_ROW_COUNT), strict=True):
        total += multiply_matrices(*map(cast_to_matmul_precision, (block.T, rows)))
    return total.T


def _apply_slack(
    initial: Tensor, factor: Tensor, x: Tensor, target: Tensor, slack: Tensor
) -> Tensor:
    """Return the ridge solution `initial`, with Cholesky `factor`, corrected for `slack`.

    Each iteration projects the predictions onto the allowed range to get the next targets.
    """
    solution = previous = initial
    for _ in range(_RIDGE.hinge_iterations):
        weight = cast_to_matmul_precision(solution + (solution - previous) * _RIDGE.hinge_momentum)
        right_side = x.new_zeros(target.shape[1], x.shape[1])
        for start, stop in iterate_blocks(len(x), _CHUNK_ROW_COUNT):
            rows, limit = cast_to_matmul_precision(x[start:stop]), slack[start:stop]
            error = multiply_matrices(rows, weight) - target[start:stop]
            change = error.clamp_max_(limit).mul_(limit.sign()).to(rows.dtype)
            right_side += multiply_matrices(change.T, rows)
        previous, solution = solution, initial + solve_cholesky(factor, right_side.T)
    return solution


def _select_penalty(
    penalties: list[float], system: Tensor, right_side: Tensor, x: Tensor, target: Tensor
) -> float | None:
    """Return the λ minimizing ‖target − x (system + λ I)⁻¹ right_side‖, if below ‖target‖."""
    best_penalty, min_error = None, float(target.square().sum())
    for penalty in penalties:
        solution = solve_cholesky(compute_cholesky(system, penalty), right_side)
        error = float((target - multiply_matrices(x, solution)).square().sum())
        if error < min_error:
            best_penalty, min_error = penalty, error
        elif best_penalty is not None:
            break
    return best_penalty
