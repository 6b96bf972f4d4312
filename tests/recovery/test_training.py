import copy
import math
from dataclasses import replace

import pytest
import torch
from torch import nn

from prunus import PrunusError
from prunus.data.batch import Batch
from prunus.execution import journal
from prunus.recovery import tuning
from prunus.recovery.training import (
    TrainingConfig,
    TrainingLimit,
    TrainingStep,
    compute_linear_decay,
    train_model,
)
from prunus.recovery.tuning import select_learning_rate, tune_model
from prunus.recovery.updates import Updater


def compute_squared_error(model, batch):
    return (batch.call_model(model).float() - batch.target).square().mean()


def create_problem(dtype=torch.float32, noise=0.0):
    torch.manual_seed(0)
    true_weight = torch.randn(6, 2) / 3
    inputs = torch.randn(9, 16, 6)
    batches = [
        Batch((x.to(dtype),), {}, x @ true_weight + noise * torch.randn(16, 2), 16) for x in inputs
    ]

    def compute_holdout_loss(model):
        return compute_squared_error(model, batches[0]).item()

    return (
        nn.Linear(6, 2).to(dtype),
        TrainingConfig(compute_squared_error, batches[1:]),
        lambda m: (compute_holdout_loss(m),) * 2,
    )


def create_sgd_factory(learning_rate):
    return lambda parameters: torch.optim.SGD(parameters, lr=learning_rate)


class FakeClock:
    """A clock that advances only when `model` is called."""

    def __init__(self, monkeypatch, model, seconds_per_call):
        self.now = 0.0
        monkeypatch.setattr(journal, "time", self)
        model.register_forward_hook(lambda *_: setattr(self, "now", self.now + seconds_per_call))

    def monotonic(self):
        return self.now


def test_custom_optimizer_step_matches_manual_computation():
    model = nn.Linear(1, 1, bias=False)
    nn.init.constant_(model.weight, 2.0)
    config = TrainingConfig(
        compute_squared_error,
        [Batch((torch.ones(1, 1),), {}, torch.zeros(1, 1))],
        create_sgd_factory(0.1),
    )
    assert train_model(model, config, TrainingLimit(1), schedule=lambda step: 1.0) == 1
    assert model.weight.item() == pytest.approx(2 - 0.1 * 4)
    assert model.weight.grad is None


def test_schedule_warms_up_then_decays():
    factors = [
        compute_linear_decay(TrainingStep(done, done / 1000, None))
        for done in (0, 19, 500, 750, 1000)
    ]
    assert factors == [0.05, 1, 1, 0.5, 0]


def test_fixed_steps_are_reproducible_and_preserve_global_rng():
    model, config, evaluate = create_problem()
    models = [copy.deepcopy(model) for _ in range(3)]
    state = torch.get_rng_state()
    for candidate, seed in zip(models, (1, 1, 2), strict=True):
        assert (
            tune_model(
                candidate,
                replace(config, seed=seed),
                evaluate,
                TrainingLimit(150),
                stop_early=False,
            ).steps
            == 150
        )
    assert torch.equal(models[0].weight, models[1].weight)
    assert not torch.equal(models[0].weight, models[2].weight)
    assert torch.equal(state, torch.get_rng_state())


def test_masked_weights_stay_zero_and_frozen_weights_are_unchanged():
    model, config, _ = create_problem()
    mask, bias = torch.rand(2, 6) < 0.5, model.bias.clone()
    train_model(
        model,
        replace(config, masks={"weight": mask}, frozen=frozenset({"bias"})),
        TrainingLimit(20),
    )
    assert torch.equal(model.weight != 0, mask)
    assert torch.equal(model.bias, bias)
    assert list(model.state_dict()) == ["weight", "bias"]


def test_after_step_can_end_training():
    model, config, _ = create_problem()
    assert (
        train_model(
            model, config, TrainingLimit(50), after_step=lambda step: step.update_count == 7
        )
        == 7
    )


@pytest.mark.parametrize("seconds", [3, 10, 40])
def test_time_limit_is_met_within_ten_percent(monkeypatch, seconds):
    model, config, evaluate = create_problem()
    clock = FakeClock(monkeypatch, model, 0.1)
    tune_model(model, config, evaluate, TrainingLimit(seconds=seconds))
    assert clock.now == pytest.approx(seconds, rel=0.1)


def test_converged_run_stops_early(monkeypatch):
    model, config, evaluate = create_problem(noise=0.3)
    clock = FakeClock(monkeypatch, model, 0.01)
    tune_model(model, config, evaluate, TrainingLimit(seconds=600))
    assert clock.now < 60
    assert evaluate(model)[0] < 0.15


@pytest.mark.parametrize("learning_rate", [3.0, 1e30])
def test_diverging_optimizer_leaves_model_unchanged(learning_rate):
    model, config, evaluate = create_problem()
    before = model.weight.clone()
    outcome = tune_model(
        model,
        replace(config, optimizer=create_sgd_factory(learning_rate * 100)),
        evaluate,
        TrainingLimit(60),
    )
    assert not outcome.improved
    assert torch.equal(model.weight, before)


def test_lower_loss_with_worse_score_is_rejected():
    model, config, evaluate = create_problem()
    before = model.weight.clone()
    tune_model(model, config, lambda m: (evaluate(m)[0], -evaluate(m)[0]), TrainingLimit(60))
    assert torch.equal(model.weight, before)


@pytest.mark.parametrize(("score_threshold", "expected"), [(9, 8), (5, 4), (3, 2), (1, 0)])
def test_final_weights_with_worse_score_are_interpolated(score_threshold, expected):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    best = tuning._BestState(
        model, lambda m: (-m.weight.item(), m.weight.item() >= score_threshold)
    )
    nn.init.constant_(model.weight, 8)
    best.evaluate_final_weights()
    assert best.state["weight"].item() == expected


def test_nan_batch_changes_neither_weights_nor_norm_statistics():
    _, config, _ = create_problem()
    model = nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 2))
    nan_batch = replace(config.batches[0], args=(torch.full((16, 6), math.nan),))
    before = copy.deepcopy(model.state_dict())
    assert (
        train_model(
            model, replace(config, batches=[nan_batch], train_batch_norm=True), TrainingLimit(5)
        )
        == 0
    )
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    mixed = replace(config, batches=[nan_batch, *config.batches], train_batch_norm=True)
    assert train_model(model, mixed, TrainingLimit(30)) == 30
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())
    assert not any(module.training for module in model.modules())


@pytest.mark.parametrize(("first", "direction"), [(0.01, 1), (30.0, -1)])
def test_trials_adjust_learning_rate_and_leave_model_unchanged(first, direction):
    model, config, evaluate = create_problem()
    before = model.weight.clone()
    rate, steps = select_learning_rate(
        model, replace(config, learning_rate=first), evaluate, TrainingLimit(250)
    )
    assert direction * math.log(rate / first) > 1
    assert 0 < steps <= 40
    assert torch.equal(model.weight, before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_training_keeps_dtype(dtype):
    model, config, evaluate = create_problem(dtype)
    before = evaluate(model)[0]
    tune_model(model, config, evaluate, TrainingLimit(300), stop_early=False)
    assert evaluate(model)[0] < before / 10
    assert model.weight.dtype == dtype


def test_step_sizes_of_sgd_and_adam():
    weight = nn.Parameter(torch.ones(2))
    assert Updater([weight], create_sgd_factory(0.1), 0).get_step_size(
        weight
    ).item() == pytest.approx(0.1)
    adam = Updater([weight], lambda parameters: torch.optim.Adam(parameters, lr=0.1), 0)
    adam.update_parameters(weight @ torch.tensor([2.0, -4.0]), 1.0)
    torch.testing.assert_close(adam.get_step_size(weight), torch.tensor([0.1 / 2, 0.1 / 4]))


def test_invalid_optimizer_factory_is_rejected():
    model, config, _ = create_problem()
    with pytest.raises(PrunusError, match="optimizer must"):
        train_model(model, replace(config, optimizer=lambda parameters: None), TrainingLimit(1))


def test_short_run_reduces_diverging_learning_rate():
    model, config, evaluate = create_problem()
    train_model(model, replace(config, learning_rate=0.1), TrainingLimit(30))
    before = evaluate(model)[0]
    outcome = tune_model(model, replace(config, learning_rate=2.0), evaluate, TrainingLimit(80))
    assert outcome.learning_rate < 2.0 and outcome.steps == 80
    assert evaluate(model)[0] < before / 2


@pytest.mark.parametrize(("drop", "expected"), [(1.0, True), (9.0, False)])
def test_recalibration_is_kept_only_if_score_is_not_worse(drop, expected):
    model, results = nn.BatchNorm1d(6).eval(), iter([(2.0, 5.0), (1.0, drop)])
    best = tuning._BestState(model, lambda _: next(results))
    assert best.try_recalibration(create_problem()[1]) == expected
    assert bool(model.running_mean.any()) == expected


@pytest.mark.parametrize(
    ("losses", "original_loss", "expected", "trial_count"),
    [
        # No loss is far below the initial 1.0: use a quarter of the largest stable learning rate.
        ({1 / 9: 0.85, 1 / 3: 0.9, 1: 1.15, 3: 2.1}, 0, 1 / 4, 2),
        ({1 / 9: 0.95, 1 / 3: 1.1, 1: 1.8}, 0, 1 / 12, 2),
        # Compression added almost no loss, so the tolerance is a tenth of the whole loss.
        ({1 / 3: 1.02, 1: 1.05, 3: 1.2}, 0.99, 1 / 4, 2),
        # A loss is far below the initial one, so the lowest wins.
        ({1 / 9: 0.4, 1 / 3: 0.3, 1: 0.5, 3: 0.9}, 0, 1 / 3, 4),
        ({1: math.inf}, 0, 1 / 27 / 4, 4),
    ],
)
def test_long_run_learning_rate(monkeypatch, losses, original_loss, expected, trial_count):
    def run_fake_trial(_model, _config, _compute_loss, _limit, factor):
        return 10, losses[min(losses, key=lambda key: abs(key - factor))]

    monkeypatch.setattr(tuning, "_run_trial", run_fake_trial)
    model, config, evaluate = create_problem()
    config = replace(config, learning_rate=1.0)
    result = select_learning_rate(
        model, config, evaluate, TrainingLimit(250), 0.0, 1.0, original_loss
    )
    assert result == (pytest.approx(expected), 10 * trial_count)


@pytest.mark.parametrize(
    ("results", "expected"),
    [
        ([(0.9, 3)], 1),
        ([(1.5, 1)], 1),
        ([(1.05, 3)], 1 / 4),
        ([(3.0, 3), (0.9, 3)], 1 / 8),
        ([(math.nan, 1), (1.05, 3)], 1 / 8 / 4),
    ],
)
def test_short_run_keeps_learning_rate_only_if_loss_or_score_improves(results, expected):
    model, config, _ = create_problem()
    remaining = iter(results)
    result = tuning._select_short_run_learning_rate(
        model, replace(config, learning_rate=1.0), lambda _: next(remaining), 1.0, 2.0, 0.0
    )
    assert result == (expected, 5 * len(results))


def test_trials_use_compute_loss_without_scoring():
    model, config, evaluate = create_problem()
    result = select_learning_rate(
        model, config, None, TrainingLimit(125), compute_loss=lambda m: evaluate(m)[0]
    )
    assert result == select_learning_rate(model, config, evaluate, TrainingLimit(125))
