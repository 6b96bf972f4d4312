import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from prunus.calibration.sensitivity import FisherAccumulator, Sensitivity
from prunus.recovery.low_rank import truncate_rank


def estimate_sensitivity(gradients, row_count=10**6):
    accumulator = FisherAccumulator.create_like(gradients[0])
    accumulator.add_gradients(gradients, gradients.square().sum(1), row_count)
    return accumulator.estimate_sensitivity(gradients.square().sum(0))


@pytest.mark.parametrize("row_count", [10**6, 300])
def test_error_parallel_to_gradients_costs_more_than_orthogonal_error(row_count):
    torch.manual_seed(0)
    parallel, orthogonal = torch.linalg.qr(torch.randn(100, 2)).Q.T
    sensitivity = estimate_sensitivity(torch.randn(2000, 1) * parallel, row_count)
    costs = sensitivity.apply_weighting(torch.stack([parallel, orthogonal], 1)).square().sum(0)
    assert costs[0] > 50 * costs[1] > 0


def test_few_independent_gradients_give_near_diagonal_fisher():
    torch.manual_seed(0)
    fisher = estimate_sensitivity(torch.randn(20, 200)).fisher
    assert fisher.ndim == 1 or fisher.triu(1).norm() < 0.1 * fisher.diagonal().norm()


def test_zero_gradients_give_diagonal_fisher():
    assert estimate_sensitivity(torch.zeros(5, 4)).fisher.ndim == 1


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.integers(4, 12), st.integers(4, 12), st.integers(1, 3), st.booleans())
def test_truncation_has_minimal_error_for_rank(inputs, outputs, rank, is_full_matrix):
    torch.manual_seed(0)
    rows, weight = torch.randn(60, inputs), torch.randn(outputs, inputs)
    gradients = torch.randn(40, outputs)
    sensitivity = Sensitivity(
        gradients.T @ gradients if is_full_matrix else torch.rand(outputs) + 0.1
    )
    truncated_weight = truncate_rank(weight, rows.T @ rows, len(rows), sensitivity, rank)
    min_error = torch.linalg.svdvals(sensitivity.apply_weighting(weight @ rows.T))[rank:].norm()
    assert torch.linalg.matrix_rank(truncated_weight, rtol=1e-4) == rank
    error = sensitivity.apply_weighting((weight - truncated_weight) @ rows.T).norm()
    torch.testing.assert_close(error, min_error, rtol=1e-2, atol=1e-4)


def test_truncation_reaches_rank_with_fewer_rows_than_rank():
    torch.manual_seed(0)
    rows, weight = torch.randn(3, 12), torch.randn(10, 12)
    result = truncate_rank(weight, rows.T @ rows, len(rows), Sensitivity(torch.ones(10)), 6)
    assert torch.linalg.matrix_rank(result, rtol=1e-4) == 6
    torch.testing.assert_close(rows @ result.T, rows @ weight.T, atol=0.05, rtol=0)
