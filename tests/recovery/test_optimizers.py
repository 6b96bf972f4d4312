import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from prunus.recovery.optimizers import Muon, create_default_optimizers, orthogonalize_matrix
from prunus.recovery.updates import Updater


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.integers(2, 24), st.integers(2, 24), st.sampled_from([1e-8, 1.0, 1e6]))
def test_orthogonalization_keeps_singular_vectors_and_sets_values_near_one(rows, columns, scale):
    torch.manual_seed(0)
    u, _, v = torch.linalg.svd(torch.randn(rows, columns), full_matrices=False)
    matrix = u * torch.logspace(0, -1.5, len(v)) @ v
    rotated = u.T @ orthogonalize_matrix(scale * matrix) @ v.T
    torch.testing.assert_close(rotated, torch.eye(len(v)), rtol=0, atol=0.35)


def test_zero_gradient_gives_zero_update():
    assert not orthogonalize_matrix(torch.zeros(3, 5)).any()


def test_muon_receives_only_narrow_dense_convolutions():
    shapes = [(16, 8, 3, 3), (16, 1, 3, 3), (256, 8, 1, 1), (16, 8), (16,)]
    parameters = [torch.ones(shape, requires_grad=True) for shape in shapes]
    muon, adam = create_default_optimizers(parameters, 0.01, muon=True)
    assert isinstance(muon, Muon) and len(adam.param_groups) == 4
    assert [p.shape for group in muon.param_groups for p in group["params"]] == shapes[:1]
    assert len(create_default_optimizers(parameters, 0.01, muon=False)) == 1


def test_step_scales_with_weight_rms_and_resumes_exactly():
    torch.manual_seed(0)
    weight, gradients = torch.full((8, 4, 3), 2.0, requires_grad=True), torch.randn(2, 8, 4, 3)
    first = Updater([weight], None, 0.01, muon=True)
    first.update_parameters((weight * gradients[0]).sum(), 1.0)
    assert (weight - 2).square().mean().sqrt().item() == pytest.approx(0.02, rel=0.25)
    resumed_weight = torch.full_like(weight, 2.0, requires_grad=True)
    second = Updater([resumed_weight], None, 0.01, muon=True)
    resumed_weight.data.copy_(weight)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    for updater, parameter in ((first, weight), (second, resumed_weight)):
        updater.update_parameters((parameter * gradients[1]).sum(), 1.0)
    assert torch.equal(weight, resumed_weight)
