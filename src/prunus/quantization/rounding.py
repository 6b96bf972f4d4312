"""Round weights so that their errors cancel on the layer's inputs.

With H = L Lᵀ the second moment of the inputs, the output error is ‖(W − Q) L‖². Rounding the
columns from last to first, q_j = round(w_j + Σ_{i>j} (w_i − q_i) L_ij / L_jj), minimizes each term
in turn. This is GPTQ (Frantar et al. 2023) in a form that needs no inverse. H is not centred, so
the mean error, which bias correction would remove, cancels too.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class _RoundingConfig:
    # H is block diagonal, which makes its memory and time linear in the number of inputs.
    max_block_size: int = 512
    chunk_size: int = 32  # columns between updates of the rest of a block
    damping: float = 0.01
    sampling_damping: float = 0.25  # times block size / row count


_CONFIG = _RoundingConfig()


class InputMoments:
    """The diagonal `blocks` of xᵀx over `row_count` input rows of one layer."""

    def __init__(self, max_block_size: int = _CONFIG.max_block_size) -> None:
        self._max_block_size = max_block_size
        self.blocks, self.row_count = torch.zeros(()), 0

    def add_rows(self, rows: Tensor) -> None:
        """Add `rows` of shape (groups, rows, inputs). Non-finite values are ignored."""
        blocks = _split_blocks(rows.nan_to_num(0, 0, 0), max_block_size=self._max_block_size)
        if self.row_count:
            self.blocks.baddbmm_(blocks.mT, blocks)
        else:
            self.blocks = blocks.mT @ blocks
        self.row_count += rows.shape[1]


def _split_blocks(
    matrix: Tensor, padding: float = 0.0, max_block_size: int = _CONFIG.max_block_size
) -> Tensor:
    """Return `matrix` (groups, rows, columns) as (groups × blocks, rows, block size)."""
    block_count = math.ceil(matrix.shape[2] / max_block_size)
    padded = F.pad(matrix, (0, -matrix.shape[2] % block_count), value=padding)
    return padded.unflatten(2, (block_count, -1)).transpose(1, 2).flatten(0, 1)


def round_weight(
    levels: Tensor, moments: InputMoments, input_scales: Tensor, max_level: int
) -> Tensor:
    """Return `levels`, a weight divided by its steps, as int8 values within ±`max_level`.

    `levels` has shape (groups, outputs, inputs). The layer reads the inputs of `moments` divided
    by `input_scales`, of shape (groups, 1, inputs).
    """
    scales = _split_blocks(input_scales, padding=1.0)
    order, factor = _factorize_blocks(moments.blocks / scales / scales.mT, moments.row_count)
    feedback = (factor / factor.diagonal(dim1=1, dim2=2)[:, None]).nan_to_num(0, 0, 0).contiguous()
    weights = _split_blocks(levels).mT.take_along_dim(order, 1).contiguous()
    steps = weights.new_ones(()).expand_as(weights)
    values = round_columns(weights, steps, steps, feedback, (-max_level, max_level))
    values = values.take_along_dim(order.argsort(1), 1)
    return values.reshape(len(levels), -1, levels.shape[1]).mT[:, :, : levels.shape[2]]


def round_columns(
    weights: Tensor,
    steps: Tensor,
    inverse_steps: Tensor,
    feedback: Tensor,
    level_range: tuple[int, int],
) -> Tensor:
    """Return `weights` / `steps` as int8 values within `level_range`, from the last input down.

    The first three have shape (blocks, inputs, outputs), and `feedback` holds L_ij / L_jj for each
    block. A weight whose entry of `inverse_steps` is 0 becomes 0.
    """
    values = weights.clone(memory_format=torch.contiguous_format)
    for stop in range(weights.shape[1], 0, -_CONFIG.chunk_size):
        start = max(stop - _CONFIG.chunk_size, 0)
        for column in reversed(range(start, stop)):
            levels = values[:, column].mul_(inverse_steps[:, column]).round_().clamp_(*level_range)
            error = weights[:, column].addcmul(levels, steps[:, column], value=-1)
            values[:, start:column].addcmul_(
                feedback[:, column, start:column, None], error[:, None]
            )
        errors = weights[:, start:stop] - values[:, start:stop] * steps[:, start:stop]
        values[:, :start].baddbmm_(feedback[:, start:stop, :start].mT, errors)
    return values.to(torch.int8)


def add_damping(hessian: Tensor, row_count: int) -> None:
    """Increase the diagonal of each matrix in `hessian`, the more the lower its `row_count`."""
    diagonal = hessian.diagonal(dim1=-2, dim2=-1)
    damping = _CONFIG.damping + _CONFIG.sampling_damping * hessian.shape[-1] / row_count
    diagonal += damping * diagonal.median(-1, keepdim=True).values + 1e-4 * diagonal + 1e-20


def estimate_remaining_error(moments: InputMoments) -> float:
    """Return the output error with compensation, as a fraction of that of rounding to nearest."""
    factor = _factorize_blocks(moments.blocks, moments.row_count)[1]
    remaining, total = (t.diagonal(dim1=1, dim2=2) for t in (factor.square(), moments.blocks))
    return float(remaining.sum() / total.sum().clamp_min(1e-20)) if remaining.any() else 1.0


def _factorize_blocks(hessian: Tensor, row_count: int) -> tuple[Tensor, Tensor]:
    """Return the inputs' order, and L for each block of `hessian`, or zeros where it has none."""
    # The inputs with the most energy are rounded first, while the most others can compensate.
    order = hessian.diagonal(dim1=1, dim2=2).argsort(dim=1, stable=True)[:, :, None]
    hessian = hessian.take_along_dim(order, 1).take_along_dim(order.mT, 2)
    add_damping(hessian, row_count)
    factor, failed = torch.linalg.cholesky_ex(hessian)
    return order, factor.where((failed == 0)[:, None, None], 0)
