from unittest.mock import Mock

import pytest
import torch

from prunus.calibration.kernels import use_matmul_precision
from prunus.calibration.linear_algebra import solve_grouped_ridge, solve_ridge, to_float64


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


def test_ridge_recovers_true_weight_and_does_not_fit_noise():
    x, true_weight = torch.randn(4000, 30), torch.randn(4, 30)
    torch.testing.assert_close(
        solve_ridge(x.clone(), x @ true_weight.T, torch.ones(4, 30)), true_weight, atol=5e-3, rtol=0
    )
    assert (
        solve_ridge(torch.randn(40, 30), torch.randn(40, 50), torch.zeros(50, 30)).abs().mean()
        < 0.01
    )


def test_ridge_gives_same_solution_with_precomputed_gram():
    x, prior = torch.randn(200, 30) * torch.logspace(-1, 1, 30), torch.zeros(4, 30)
    target = x @ torch.randn(30, 4) + 5 * torch.randn(200, 4)
    expected = solve_ridge(x.clone(), target, prior)
    torch.testing.assert_close(
        solve_ridge(x.clone(), target, prior, gram=x.T @ x), expected, atol=1e-3, rtol=0
    )


def test_ridge_with_more_columns_than_rows_generalizes():
    x, true_weight = torch.randn(120, 5) @ torch.randn(5, 400), torch.randn(3, 400)
    solution = solve_ridge(x[:100].clone(), x[:100] @ true_weight.T, torch.ones(3, 400))
    assert (x[100:] @ (solution - true_weight).T).norm() < 0.02 * (x[100:] @ true_weight.T).norm()


def test_slack_reduces_error_after_relu():
    x = torch.cat([torch.randn(4000, 3), torch.ones(4000, 1)], 1)
    target = x[:, :1].where(x[:, :1] > 0, 5 * x[:, :1])  # linear only where it is positive
    without_slack, with_slack = (
        (x @ solve_ridge(x.clone(), target, torch.zeros(1, 4), slack).T).relu() - target.relu()
        for slack in (None, (-target).relu())
    )
    assert with_slack.norm() < 0.5 * without_slack.norm()


@pytest.mark.parametrize("column_count", [30, 1024])
def test_ridge_in_bfloat16_is_accurate_for_singular_inputs(column_count):
    x = torch.randn(2300, 12) @ torch.randn(12, column_count)
    true_weight = torch.randn(4, column_count)
    target, prior = x @ true_weight.T, true_weight * (torch.rand(column_count) < 0.5)
    with use_matmul_precision("bf16"):
        solution = solve_ridge(x[:2200].clone(), target[:2200], prior)
    assert (x[2200:] @ solution.T - target[2200:]).norm() < 0.01 * target[2200:].norm()


def test_grouped_ridge_fits_each_group_and_keeps_prior_of_inactive_group():
    x, true_weight, prior = torch.randn(3, 2000, 6), torch.randn(3, 4, 6), torch.ones(3, 4, 6)
    x[2] = 0
    solution = solve_grouped_ridge(x, x @ true_weight.mT, prior)
    torch.testing.assert_close(solution[:2], true_weight[:2], atol=5e-3, rtol=0)
    assert torch.equal(solution[2], prior[2])


def test_mps_tensor_moves_to_cpu_before_float64_cast():
    mps_tensor = Mock(spec=["is_mps", "cpu"], is_mps=True, cpu=lambda: torch.ones(2))
    assert to_float64(mps_tensor).dtype == torch.float64
    assert to_float64(torch.ones(2, device="meta")).is_meta
