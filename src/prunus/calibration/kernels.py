"""Matrix products and triangular algorithms on the fastest available kernel.

On x86, torch runs float32 products and LAPACK in MKL, which is over twice as slow as oneDNN on
recent AMD processors. Large float32 operands therefore use oneDNN, and factorizations are blocked
so that most of their work is such products. Other devices, dtypes and builds use torch's default.
The choice involves no timing, so results are reproducible.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

BLOCK_SIZE = 256
_MIN_MACS = 2**21  # A smaller product does not amortize oneDNN's setup.
_MIN_BLOCKED_MACS = 2**28  # Below this, blocking costs more than it saves.
_MAX_BATCHED_LU_SIZE = 32
_CPU_MATMUL = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
_HAS_BOTH_LIBRARIES = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()


@contextmanager
def use_matmul_precision(precision: str) -> Iterator[None]:
    """Set the `precision` of float32 products on the CPU: "ieee", or "bf16" to allow rounding."""
    previous_precision = _CPU_MATMUL.fp32_precision
    try:
        _CPU_MATMUL.fp32_precision = precision
        yield
    finally:
        _CPU_MATMUL.fp32_precision = previous_precision


def cast_to_matmul_precision(tensor: Tensor) -> Tensor:
    """Return `tensor` in bfloat16 if the precision is "bf16", for a product that may be rounded."""
    return tensor.bfloat16() if tensor.is_cpu and _CPU_MATMUL.fp32_precision == "bf16" else tensor


def _uses_onednn(tensor: Tensor) -> bool:
    is_supported = tensor.is_cpu and tensor.dtype == torch.float32 and not tensor.requires_grad
    return is_supported and _HAS_BOTH_LIBRARIES and bool(torch.backends.mkldnn.enabled)


def _uses_blocks(matrix: Tensor, column_count: int) -> bool:
    """Return whether to block an algorithm that applies `matrix` to `column_count` vectors."""
    return matrix.numel() * column_count >= _MIN_BLOCKED_MACS and _uses_onednn(matrix)


def iterate_blocks(length: int, size: int = BLOCK_SIZE) -> Iterator[tuple[int, int]]:
    """Yield the (start, stop) of consecutive blocks of at most `size` that cover `length`."""
    return ((start, min(start + size, length)) for start in range(0, length, size))


def multiply_matrices(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right`. A row-major `left` is fastest."""
    if left.numel() * right.shape[1] < _MIN_MACS or not all(map(_uses_onednn, (left, right))):
        return left @ right
    if left.stride(0) == 1 and left.stride(1) > 1 and len(left) > right.shape[1]:
        return multiply_matrices(right.T.contiguous(), left.T).T  # Transposes the smaller operand.
    weight = right.T.contiguous() if right.stride(0) == 1 else right.contiguous().T
    return torch.ops.mkldnn._linear_pointwise(left.contiguous(), weight, None, "none", [], "")


def solve_batched(matrices: Tensor, right_sides: Tensor) -> Tensor:
    """Return the solution of each of `matrices` for its entry of `right_sides`.

    After `torch.set_num_threads`, MKL's batched LU gives invalid pivots or hangs for matrices
    that it would itself parallelize, so those are solved one at a time.
    """
    if not matrices.is_cpu or matrices.shape[-1] <= _MAX_BATCHED_LU_SIZE:
        return torch.linalg.solve_ex(matrices, right_sides)[0]
    pairs = zip(matrices, right_sides, strict=True)
    return torch.stack([torch.linalg.solve_ex(*pair)[0] for pair in pairs])


def _invert_triangular(matrix: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(matrix, torch.eye(len(matrix)).to(matrix), upper=False)


def factorize_cholesky(matrix: Tensor) -> tuple[Tensor, bool]:
    """Return the lower triangular L with L Lᵀ = `matrix`, and whether the factorization failed."""
    if not _uses_blocks(matrix, len(matrix) // 3):
        factor, failed = torch.linalg.cholesky_ex(matrix)
        return factor, bool(failed)
    factor = matrix.new_zeros(matrix.shape)
    with use_matmul_precision("ieee"):
        for start, stop in iterate_blocks(len(matrix)):
            previous = factor[start:, :start]
            update = multiply_matrices(previous, previous[: stop - start].T)
            panel = matrix[start:, start:stop] - update
            block, failed = torch.linalg.cholesky_ex(panel[: stop - start])
            factor[start:stop, start:stop] = block
            if failed:
                return factor, True
            inverse = _invert_triangular(block)
            factor[stop:, start:stop] = multiply_matrices(panel[stop - start :], inverse.T)
    return factor, False


def solve_cholesky(factor: Tensor, right_side: Tensor) -> Tensor:
    """Return (L Lᵀ)⁻¹ `right_side` for the lower triangular `factor` L."""
    if not _uses_blocks(factor, right_side.shape[1]):
        return torch.cholesky_solve(right_side, factor)
    solution = right_side.clone(memory_format=torch.contiguous_format)
    blocks = list(iterate_blocks(len(factor)))
    inverses = [_invert_triangular(factor[start:stop, start:stop]) for start, stop in blocks]
    with use_matmul_precision("ieee"):
        for (start, stop), inverse in zip(blocks, inverses, strict=True):
            update = multiply_matrices(factor[start:stop, :start], solution[:start])
            solution[start:stop] = multiply_matrices(inverse, solution[start:stop] - update)
        for (start, stop), inverse in zip(blocks[::-1], inverses[::-1], strict=True):
            update = multiply_matrices(factor[stop:, start:stop].T, solution[stop:])
            solution[start:stop] = multiply_matrices(inverse.T, solution[start:stop] - update)
    return solution


def invert_cholesky(factor: Tensor) -> Tensor:
    """Return the row-major (L Lᵀ)⁻¹ for the lower triangular `factor` L."""
    if not _uses_blocks(factor, len(factor)):
        return torch.cholesky_inverse(factor).T
    # With X = (L Lᵀ)⁻¹, X L = L⁻ᵀ is upper triangular, which gives X from its last block upwards.
    inverse = factor.new_empty(factor.shape)
    with use_matmul_precision("ieee"):
        for start, stop in reversed(list(iterate_blocks(len(factor)))):
            block = _invert_triangular(factor[start:stop, start:stop])
            panel = multiply_matrices(factor[stop:, start:stop], block).neg_()
            column = multiply_matrices(inverse[stop:, stop:], panel)
            inverse[stop:, start:stop], inverse[start:stop, stop:] = column, column.T
            inverse[start:stop, start:stop] = block.T @ block + multiply_matrices(panel.T, column)
    return inverse
