import pytest
import torch

from prunus.quantization.rounding import InputMoments, round_weight


@pytest.mark.parametrize(("group_count", "input_count"), [(1, 40), (3, 70), (1, 601)])
def test_compensated_rounding_reduces_the_error_on_new_inputs(group_count, input_count):
    torch.manual_seed(0)
    basis = torch.randn(group_count, 4, input_count)
    scales = torch.rand(group_count, 1, input_count) * 9 + 1
    rows = torch.randn(group_count, 2000, 4) @ basis + 0.1 * torch.randn(2000, input_count)
    moments, levels = InputMoments(), 20 * torch.randn(group_count, 8, input_count)
    for part in rows[:, :1000].split(500, dim=1):
        moments.add_rows(part * scales)
    values = round_weight(levels, moments, scales, max_level=127)
    error, nearest_error = (
        (rows[:, 1000:] @ (levels - each).mT).square().sum() for each in (values, levels.round())
    )
    assert values.dtype == torch.int8 and error < 0.3 * nearest_error


@pytest.mark.parametrize("rows", [torch.zeros(5, 5), torch.eye(5), torch.full((5, 5), torch.nan)])
def test_uncorrelated_inputs_round_to_the_nearest_level(rows):
    moments = InputMoments()
    moments.add_rows(rows[None])
    levels = torch.tensor([[[0.4, -1.6, 2.3, 70.0, -70.0]]])
    values = round_weight(levels, moments, torch.ones(1, 1, 5), max_level=63)
    assert values.flatten().tolist() == [0, -2, 2, 63, -63]
