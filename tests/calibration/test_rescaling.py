import numpy as np
import pytest
import torch
from torch import nn

from prunus.calibration.collection import collect_statistics
from prunus.data.batch import Batch
from prunus.structure.analysis import analyze_model
from prunus.tasks.task import Task
from prunus.transforms.obs import (
    compute_error_curves,
    estimate_sensitivities,
    find_non_dense_members,
)


class CustomRMSNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return self.weight * x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()


def calibrate_with_outlier(norm):
    """Channel 5 is an outlier that the last layer ignores, but it dominates the normalization."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 24), norm(24), nn.Linear(24, 4)).eval()
    with torch.no_grad():
        model[0].weight[5] *= 30
        model[2].weight[:, 5] = 0
    batches = [Batch((torch.randn(64, 32),), size=64) for _ in range(4)]
    structure = analyze_model(model, batches, batches[0])
    return structure, collect_statistics(
        model, structure, batches, Task(), covariance_indices=range(len(structure.layers))
    )


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm, CustomRMSNorm])
def test_outlier_channel_is_pruned_last(norm):
    structure, statistics = calibrate_with_outlier(norm)
    (curve,) = compute_error_curves(
        structure, statistics, estimate_sensitivities(statistics), find_non_dense_members(structure)
    )
    assert curve.order[-1] == 5


def test_custom_rms_norm_matches_builtin():
    actual, expected = (
        calibrate_with_outlier(norm)[1].rescaling_errors[0] for norm in (CustomRMSNorm, nn.RMSNorm)
    )
    np.testing.assert_allclose(actual, expected, rtol=0.02)


def test_batch_norm_has_no_rescaling_error():
    assert not calibrate_with_outlier(nn.BatchNorm1d)[1].rescaling_errors
