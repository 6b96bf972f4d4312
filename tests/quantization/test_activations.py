import pytest
import torch

from prunus.quantization.activations import (
    ActivationStatistics,
    Consumer,
    select_range,
    select_smoothing,
)


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


def collect_statistics(values):
    statistics = ActivationStatistics()
    statistics.add_batch(values)
    return statistics


def compute_scales(values):
    statistics = collect_statistics(values)
    consumer = Consumer(statistics, torch.randn(1, 16, values.shape[1], 1))
    return select_smoothing([statistics], [consumer], min_gain=1.5).scales


def test_range_of_a_uniform_activation_is_not_clipped():
    values = torch.linspace(-1, 3, 100).expand(8, 4, 100)
    assert select_range(collect_statistics(values), None) == (pytest.approx(4 / 255), 64)


def test_range_clips_a_rare_outlier():
    values = torch.rand(16, 64, 4096)
    values[0, 0, 0] = 4
    step, zero_point = select_range(collect_statistics(values), None)
    assert 1 < 255 * step < 3.5 and zero_point == 0


@pytest.mark.parametrize("value", [0.0, torch.inf, torch.nan])
def test_range_without_finite_nonzero_values_has_a_positive_step(value):
    assert select_range(collect_statistics(torch.full((2, 3, 4), value)), None) == (1.0, 0)


def test_smoothing_shrinks_only_an_outlier_channel():
    values = torch.randn(32, 64, 50)
    assert (compute_scales(values) == 1).all()
    values[:, 3] *= 100
    scales = compute_scales(values)
    assert scales[3] > 5 and (scales > 1.5).sum() == 1


def test_smoothing_ignores_peaks_that_do_not_recur():
    assert (compute_scales(torch.randn(16, 256, 1).mul(2).exp()) == 1).all()
