import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from method_contexts import build_context, build_digits_context
from torch import nn

from prunus.data.batch import Batch
from prunus.measure.size import compute_sparsity
from prunus.methods import ExactL0
from prunus.methods.exact_l0.lagrangian import Lagrangian, compute_slack
from prunus.methods.exact_l0.units import ChannelUnits, WeightUnits
from prunus.recovery.updates import Updater
from prunus.transforms.structured import analyze_structure, copy_original


def make_sgd_factory(learning_rate):
    return lambda parameters: torch.optim.SGD(parameters, lr=learning_rate)


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.lists(st.sampled_from([0.0, 0.0, 1.0, -1.0, 0.01, -7.0]), min_size=1, max_size=5))
def test_minimum_feasible_sum_of_squares_equals_l0_norm(values):
    w = torch.tensor(values)
    grid = torch.tensor(list(itertools.product([0, 0.5, 1], repeat=len(w))))
    feasible = grid[(1 - grid) @ w.abs() == 0]
    v = 1 - compute_slack(w.abs(), 1e-3)
    assert feasible.square().sum(1).min() == v.square().sum() == w.count_nonzero()


def test_proximal_step_matches_closed_form():
    model = nn.Linear(4, 1, bias=False)
    model.weight.data = torch.tensor([[4.0, -2.0, -1.0, 0.2]])
    batches = [Batch((torch.eye(4),), {}, torch.full((4, 1), 0.5), 4)]
    context = build_context(model, batches, batches, sparsity=0.5)
    units = WeightUnits((), 0.5, copy_original(context), 1.0)
    z, weight = units.compute_magnitudes(), units.compressed.model.weight
    assert [units.find_threshold(z, p) for p in (0, 0.4, 0.8)] == pytest.approx([0.2, 1, 2])
    lagrangian = Lagrangian(z, beta=1.8 * 8, growth=100, penalty=None)
    # β = 8, q = 2, 1 − v = (0, 0, 0.5, 0.9), C = 0.68 and τ = 8 * 0.68 / 4.
    gradient = lagrangian.compute_gradient(z, units.find_threshold, 0.0)
    assert gradient.tolist() == pytest.approx([0, 0, 0.68, 1.224])
    with torch.no_grad():
        after = units.apply_soft_threshold(z, gradient, Updater([weight], make_sgd_factory(0.5), 0))
    assert weight[0].tolist() == pytest.approx([4, -2, -0.66, 0])
    lagrangian.update_multiplier(after)
    assert lagrangian.y == pytest.approx(8 * 0.33 / 4)
    lagrangian.compute_gradient(z, units.find_threshold, 0.5)
    assert lagrangian.beta == pytest.approx(80)


def test_projection_keeps_the_weights_that_the_loss_depends_on():
    model = nn.Linear(2, 1, bias=False)
    model.weight.data = torch.tensor([[5.0, 1.0]])
    inputs = torch.tensor([[0.01, 1.0]] * 4)
    batches = [Batch((inputs,), {}, torch.full((4, 1), 0.5), 4)]
    context = build_context(model, batches, batches, sparsity=0.5)
    units = WeightUnits((), 0.5, copy_original(context), 1.0)
    assert units.project_model().model.weight.tolist() == [[5, 0]]
    trained = units.compressed.model.requires_grad_()
    updater = Updater([trained.weight], None, 0)
    updater.update_parameters(trained(inputs).sum(), 1.0)
    units.update_scales(updater)
    assert float(units.compute_magnitudes().sum()) == pytest.approx(6)
    assert units.project_model().model.weight.tolist() == [[0, 1]]


def test_fixed_penalty_finds_tau_by_bisection():
    z = torch.tensor([1.0, 1.0])
    # τ = 2 (1 − τ / 2) gives τ = 1 and v = 1/2.
    gradient = Lagrangian(z, beta=2, growth=1, penalty=1).compute_gradient(z, None, 0.0)
    assert gradient.tolist() == pytest.approx([0.5, 0.5], abs=1e-5)


def test_channel_is_soft_thresholded_as_one_block():
    model = nn.Sequential(nn.Linear(1, 2), nn.ReLU(), nn.Linear(2, 1, bias=False))
    for parameter, values in zip(
        model.parameters(), ([[2.0], [0.3]], [1.0, 0], [[2.0, 0.4]]), strict=True
    ):
        parameter.data = torch.tensor(values)
    batches = [Batch((torch.linspace(-1, 1, 4)[:, None],), size=4)]
    context = build_context(model, batches, batches, params=0.5)
    dense = copy_original(context)
    units = ChannelUnits(context, 0, analyze_structure(context, dense), [], dense, 1.0)
    assert units.compute_magnitudes().tolist() == pytest.approx([3, 0.5])
    parameters = list(units.compressed.model.parameters())
    with torch.no_grad():
        units.apply_soft_threshold(
            units.compute_magnitudes(),
            torch.tensor([3.0, 2.0]),
            Updater(parameters, make_sgd_factory(0.5), 0),
        )
    assert [p.flatten().tolist() for p in parameters] == [[1, 0], [0.5, 0], [1, 0]]


@pytest.mark.parametrize("seed", [0, 1])
def test_known_support_is_recovered(seed):
    torch.manual_seed(seed)
    x, truth = torch.randn(120, 400), torch.zeros(400)
    support = torch.randperm(400)[:10]
    truth[support] = (1 + torch.rand(10)) * torch.randn(10).sign()
    y = (x @ truth + 0.02 * torch.randn(120))[:, None]
    model = nn.Linear(400, 1, bias=False)
    model.weight.data = (torch.linalg.pinv(x[:100]) @ y[:100]).T.contiguous()
    assert set(model.weight[0].abs().topk(10).indices.tolist()) != set(support.tolist())
    train, holdout = [Batch((x[:100],), {}, y[:100], 100)], [Batch((x[100:],), {}, y[100:], 20)]
    context = build_context(
        model,
        train,
        holdout,
        sparsity=0.975,
        steps=1500,
        recover="finetune",
        optimizer=make_sgd_factory(0.05),
    )
    actual = ExactL0(target=0.05).compress_model(context).model.weight[0]
    assert actual.nonzero().flatten().tolist() == sorted(support.tolist())
    torch.testing.assert_close(actual, truth, atol=0.02, rtol=0)


def test_training_stops_once_sparsity_and_accuracy_both_hold():
    def count_steps(target):
        context = build_digits_context(sparsity=0.5, steps=1000, optimizer=make_sgd_factory(0.2))
        ExactL0(target=target, share=1, beta=0.1).compress_model(context)
        return context.record.history[0]["steps"]

    assert count_steps(target=50) < count_steps(target=101) == 1000


def test_zero_fraction_before_projection_reflects_weak_penalty():
    context = build_digits_context(sparsity=0.8, steps=30)
    assert compute_sparsity(ExactL0(beta=1e-12, growth=1).compress_model(context).model) >= 0.8
    assert "Before the final projection, 0.0% of the weights" in context.record.notes[0]


def test_penalty_alone_keeps_the_weights_that_training_leaves():
    sparsities = []
    for penalty in (1e-6, 1e-4):
        context = build_digits_context(steps=300)
        model = ExactL0(penalty=penalty).compress_model(context).model
        trained, tuned = context.record.history
        assert trained["sparsity"] == tuned["sparsity"] == compute_sparsity(model)
        assert context.evaluator.compute_score(model) > 90
        sparsities.append(compute_sparsity(model))
    assert 0 < sparsities[0] < sparsities[1] - 0.1


def test_penalty_that_exceeds_max_drop_is_reverted():
    context = build_digits_context(max_drop=1, steps=100)
    assert compute_sparsity(ExactL0(penalty=10.0).compress_model(context).model) == 0
    assert "exceeded max_drop" in context.record.notes[-1]
