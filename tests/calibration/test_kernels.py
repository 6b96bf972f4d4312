import pytest
import torch

from prunus.calibration import kernels
from prunus.calibration.linear_algebra import compute_cholesky, compute_gram
from prunus.measure.latency import use_thread_count


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def lower_blocking_threshold(monkeypatch):
    monkeypatch.setattr(kernels, "_MIN_BLOCKED_MACS", 2**20)


def compute_relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def create_layouts(row_count, column_count):
    """Return row-major, column-major, sliced, strided and broadcast matrices."""
    return [
        torch.randn(row_count, column_count),
        torch.randn(column_count, row_count).T,
        torch.randn(row_count + 3, column_count + 5)[3:, 5:],
        torch.randn(2 * column_count, row_count).T[:, ::2],
        torch.randn(1, column_count).expand(row_count, -1),
    ]


@pytest.mark.parametrize("shape", [(200, 150, 130), (130, 150, 200), (4, 0, 3), (1, 1500, 1500)])
def test_product_is_correct_for_every_memory_layout(shape):
    for left in create_layouts(*shape[:2]):
        for right in create_layouts(*shape[1:]):
            actual = kernels.multiply_matrices(left, right)
            torch.testing.assert_close(actual, left @ right, atol=1e-3, rtol=0)


@pytest.mark.parametrize("size", [40, 513])
def test_cholesky_functions_match_float64_in_bfloat16_context(size):
    matrix = compute_gram(torch.randn(2100, size) + torch.randn(2100, 1))
    right_side = torch.randn(size, 140)
    with kernels.use_matmul_precision("bf16"):
        factor, failed = kernels.factorize_cholesky(matrix)
        solution = kernels.solve_cholesky(factor, right_side)
        inverse = kernels.invert_cholesky(factor)
    expected_inverse = matrix.double().inverse()
    assert not failed
    assert compute_relative_error(factor, torch.linalg.cholesky(matrix.double())) < 1e-5
    assert compute_relative_error(inverse, expected_inverse) < 1e-4
    assert compute_relative_error(solution, expected_inverse @ right_side.double()) < 1e-4


def test_damping_increases_when_last_block_is_indefinite():
    matrix = torch.eye(400)
    matrix[-1, -1] = -0.5
    factor = compute_cholesky(matrix, 0.1)
    torch.testing.assert_close(factor @ factor.T, matrix + 1.1 * torch.eye(400))


@pytest.mark.parametrize("size", [8, 192])
def test_batched_solve_is_correct_after_the_thread_count_is_set(size):
    matrices = torch.randn(3, size, size) / size + torch.eye(size)
    expected = torch.randn(3, size, 5)
    with use_thread_count(2):
        torch.testing.assert_close(kernels.solve_batched(matrices, matrices @ expected), expected)
