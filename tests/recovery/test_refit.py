from dataclasses import replace

import numpy as np
import pytest
import torch
from pruning_helpers import analyze_inputs, make_random_selection
from torch import nn

from prunus.calibration import sequential
from prunus.calibration.collection import collect_statistics
from prunus.data.batch import Batch
from prunus.recovery.refit import refit_model
from prunus.structure.groups import Selection
from prunus.structure.pruning import prune_model
from prunus.tasks.task import Task
from prunus.transforms.obs import _compute_curve, _Consumer


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("unit_size", [1, 3])
def test_error_curve_equals_least_squares_error(unit_size):
    x = torch.randn(500, 12, dtype=torch.float64) @ torch.randn(12, 12, dtype=torch.float64)
    weight = torch.randn(12, 7, dtype=torch.float64)
    curve = _compute_curve(
        [_Consumer((x.T @ x).inverse(), weight, unit_size)], torch.zeros(12 // unit_size)
    )
    for removed_count in range(1, 12 // unit_size):
        columns = (curve.order[removed_count:, None] * unit_size + np.arange(unit_size)).ravel()
        fitted = x[:, columns] @ torch.linalg.lstsq(x[:, columns], x @ weight).solution
        error = float((fitted - x @ weight).square().sum())
        assert curve.errors[:removed_count].sum() == pytest.approx(error, rel=1e-2)


def prune_and_refit(model, x, select):
    batches = [Batch((part,), size=len(part)) for part in x.split(32)]
    structure = analyze_inputs(model.eval(), (x[:2],))
    selection = select(structure)
    pruned = prune_model(model, structure, selection).model
    statistics = collect_statistics(
        model, structure, batches, Task(), covariance_indices=range(len(structure.layers))
    )
    refit_model(model, pruned, structure, selection, statistics, batches)
    return pruned


def compute_relative_error(pruned, model, x):
    with torch.no_grad():
        return float((pruned(x) - model(x)).norm() / (model(x) - model(x).mean(0)).norm())


class CalledTwice(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x) * self.inner(-x)


@pytest.mark.parametrize("wrap", [nn.Sequential, CalledTwice])
@pytest.mark.parametrize("after", ["bias", "norm"])
def test_duplicate_and_constant_channels_are_pruned_without_error(after, wrap):
    first, second = nn.Conv2d(3, 17, 1), nn.Conv2d(17, 6, 3, bias=after == "bias")
    with torch.no_grad():
        first.weight[8:16], first.bias[8:16] = 2 * first.weight[:8], 2 * first.bias[:8]
        first.weight[16], first.bias[16] = 0, 3
    norm = nn.BatchNorm2d(6) if after == "norm" else nn.Identity()
    model = wrap(nn.Sequential(first, nn.ReLU(), second, norm))
    pruned = prune_and_refit(model, torch.randn(256, 3, 6, 6), lambda _: Selection((np.arange(8),)))
    assert compute_relative_error(pruned, model, torch.randn(50, 3, 6, 6)) < 0.02


class TwoBranches(nn.Module):
    """The second branch has the same hidden features as the first."""

    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 6))
        self.second = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 6))
        self.second[0].load_state_dict(self.first[0].state_dict())
        self.scale = nn.Parameter(torch.rand(6) + 0.5)

    def forward(self, x):
        residual = x + self.first(x)
        return residual + self.scale * self.second(x)


def test_later_layer_cancels_residual_stream_error():
    model = TwoBranches()
    pruned = prune_and_refit(
        model, torch.randn(2048, 6), lambda _: Selection((np.arange(1), np.arange(16)))
    )
    assert compute_relative_error(pruned, model, torch.randn(200, 6)) < 0.01


@pytest.mark.parametrize("wrap", [nn.Sequential, CalledTwice])
def test_bias_free_layer_absorbs_constant_without_new_parameter(wrap):
    first, second = nn.Linear(3, 6), nn.Linear(6, 4, bias=False)
    with torch.no_grad():
        # Outputs 3 and 4 sum to a constant, so they can replace the constant output 5.
        first.weight[4], first.weight[5] = -first.weight[3], 0
        first.bias[3:] = 5
    model = wrap(nn.Sequential(first, nn.ReLU(), second))
    pruned = prune_and_refit(model, torch.randn(2048, 3), lambda _: Selection((np.arange(5),)))
    assert pruned.state_dict().keys() == model.state_dict().keys()
    assert compute_relative_error(pruned, model, torch.randn(200, 3)) < 0.05


def test_memory_limit_bounds_number_of_suspended_batches(monkeypatch):
    model = nn.Sequential(
        nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 4)
    )
    active, counts = set(), []
    advance_to, close = sequential.ForwardPair.advance_to, sequential.ForwardPair.close

    def advance_and_count(pair, layer_index):
        active.add(pair)
        counts.append(len(active))
        return advance_to(pair, layer_index)

    constants = replace(sequential._SEQUENTIAL, max_memory_bytes=400_000)
    monkeypatch.setattr(sequential, "_SEQUENTIAL", constants)
    monkeypatch.setattr(
        sequential.ForwardPair, "close", lambda pair: (active.discard(pair), close(pair))
    )
    monkeypatch.setattr(sequential.ForwardPair, "advance_to", advance_and_count)
    pruned = prune_and_refit(model, torch.randn(4096, 8), make_random_selection)
    assert max(counts) < 32 and not active
    assert compute_relative_error(pruned, model, torch.randn(200, 8)) < 0.5


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_refit_keeps_dtype_and_recovers_duplicate_channels(dtype):
    first = nn.Linear(4, 16)
    with torch.no_grad():
        first.weight[8:], first.bias[8:] = first.weight[:8], first.bias[:8]
    model = nn.Sequential(first, nn.LayerNorm(16), nn.ReLU(), nn.Linear(16, 3)).to(dtype)
    x = torch.randn(512, 4, dtype=dtype)
    pruned = prune_and_refit(model, x, lambda _: Selection((np.arange(8),)))
    assert {parameter.dtype for parameter in pruned.parameters()} == {dtype}
    assert compute_relative_error(pruned, model, x) < 0.03
