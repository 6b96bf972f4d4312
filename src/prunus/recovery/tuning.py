"""Training with learning rate selection, early stopping and a held-out score guarantee."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from torch import nn

from prunus.execution import journal
from prunus.execution.journal import sync_clock
from prunus.recovery.norms import recalibrate_batch_norms
from prunus.recovery.state import compute_midpoint_state, copy_state, restore_state
from prunus.recovery.training import (
    TrainingConfig,
    TrainingLimit,
    TrainingStep,
    compute_linear_decay,
    compute_warmup,
    train_model,
)

logger = logging.getLogger(__name__)

# Returns a model's held-out loss, and the drop of its held-out score from the original's.
EvaluationFunction = Callable[[nn.Module], tuple[float, float]]
LossFunction = Callable[[nn.Module], float]


@dataclass(frozen=True)
class _SearchGrid:
    """At most `max_trials` learning rates, a factor of `ratio` apart."""

    ratio: float
    max_trials: int
    can_increase: bool


@dataclass(frozen=True)
class _TrialConfig:
    budget_fraction: float = 0.04
    min_steps: int = 5
    max_steps: int = 60
    min_duration_in_evaluations: int = 3
    long_run_grid = _SearchGrid(ratio=3.0, max_trials=4, can_increase=True)
    short_run_grid = _SearchGrid(ratio=8.0, max_trials=2, can_increase=False)
    # The first steps after a refit change the loss at any learning rate. A change counts as noise
    # up to the larger of these fractions of the loss added by compression and of the whole loss.
    excess_loss_tolerance: float = 0.3
    loss_tolerance: float = 0.1
    safety_factor: float = 4.0


@dataclass(frozen=True)
class _StoppingConfig:
    first_evaluation_step: int = 25
    min_steps: int = 200
    min_relative_gain: float = 0.02
    max_evaluation_time_fraction: float = 0.05
    max_interpolations: int = 2


_TRIALS, _STOPPING = _TrialConfig(), _StoppingConfig()


@dataclass(frozen=True)
class TuningResult:
    """The steps taken, including trials, and whether the held-out result improved."""

    steps: int
    learning_rate: float
    improved: bool
    is_learning_rate_tested: bool = False


def tune_model(
    model: nn.Module,
    config: TrainingConfig,
    evaluate: EvaluationFunction,
    limit: TrainingLimit,
    *,
    stop_early: bool = True,
    is_learning_rate_tested: bool = False,
    keep_learning_rate: bool = False,
    original_loss: float = 0.0,
    compute_loss: LossFunction | None = None,
) -> TuningResult:
    """Train `model` in place by `config` within `limit`, never worsening its `evaluate` score.

    `original_loss` is the held-out loss before compression. `stop_early` enables plateau detection.
    `keep_learning_rate` skips the trials of a long run, and `is_learning_rate_tested` those of a
    short run. `compute_loss` returns the loss of `evaluate` without the cost of the score.
    """
    start_time = sync_clock()
    if limit.steps < 1 or limit.seconds <= 0:
        return TuningResult(0, config.learning_rate, improved=False)
    best = _BestState(model, evaluate)
    evaluation_seconds = sync_clock() - start_time
    steps = 0
    if limit.seconds > 4 * evaluation_seconds:
        config = replace(
            config, train_batch_norm=config.train_batch_norm or best.try_recalibration(config)
        )
        learning_rate = config.learning_rate
        if not keep_learning_rate:
            learning_rate, steps = select_learning_rate(
                model,
                config,
                evaluate,
                limit,
                evaluation_seconds,
                best.loss,
                original_loss,
                compute_loss=compute_loss,
            )
        can_test = limit.steps >= 3 * _TRIALS.min_steps and limit.seconds >= 6 * evaluation_seconds
        if (
            steps < _TRIALS.min_steps
            and can_test
            and not (config.optimizer or is_learning_rate_tested)
        ):
            learning_rate, trial_steps = _select_short_run_learning_rate(
                model, config, evaluate, best.loss, best.drop, original_loss
            )
            steps += trial_steps
        config, is_learning_rate_tested = (
            replace(config, learning_rate=learning_rate),
            is_learning_rate_tested or steps > 0,
        )
        plateau = _PlateauSchedule(best, len(config.batches), evaluation_seconds, stop_early)
        steps += train_model(
            model,
            config,
            TrainingLimit(
                limit.steps - steps,
                limit.seconds - (sync_clock() - start_time) - evaluation_seconds,
            ),
            schedule=plateau.compute_factor,
            after_step=plateau.should_stop,
            checkpointables=(best, plateau),
        )
        best.evaluate_final_weights()
    restore_state(model, best.state)
    logger.info("Trained for %d steps; the held-out loss is %.4g", steps, best.loss)
    return TuningResult(steps, config.learning_rate, best.improved, is_learning_rate_tested)


def select_learning_rate(
    model: nn.Module,
    config: TrainingConfig,
    evaluate: EvaluationFunction,
    limit: TrainingLimit,
    evaluation_seconds: float = 0.0,
    initial_loss: float = math.inf,
    original_loss: float = 0.0,
    *,
    compute_loss: LossFunction | None = None,
) -> tuple[float, int]:
    """Return the learning rate for a run of `limit` and the trial steps used. `model` is unchanged.

    `initial_loss` is the loss of `model`; the other arguments are those of `tune_model`. The
    learning rate of `config` is returned if `config` has an optimizer, or if `limit` is too small
    for trials whose evaluation takes `evaluation_seconds` each.
    """
    budget = limit.scale_by(_TRIALS.budget_fraction)
    min_seconds = _TRIALS.min_duration_in_evaluations * evaluation_seconds
    if config.optimizer or budget.steps < _TRIALS.min_steps or budget.seconds < min_seconds:
        return config.learning_rate, 0
    run_trial = partial(_run_trial, model, config, compute_loss or (lambda m: evaluate(m)[0]))
    first_trial = run_trial(
        TrainingLimit(min(budget.steps, _TRIALS.max_steps), budget.seconds), 1.0
    )
    steps, loss = first_trial
    if steps < _TRIALS.min_steps and math.isfinite(loss):
        return config.learning_rate, steps
    # Later trials repeat the step count of the first, so that their losses are comparable.
    run_trial = partial(run_trial, TrainingLimit(max(steps, _TRIALS.min_steps)))
    factor, steps = _search_factor(
        run_trial, first_trial, _TRIALS.long_run_grid, initial_loss, original_loss
    )
    return config.learning_rate * factor, steps


def _select_short_run_learning_rate(
    model: nn.Module,
    config: TrainingConfig,
    evaluate: EvaluationFunction,
    initial_loss: float,
    initial_drop: float,
    original_loss: float,
) -> tuple[float, int]:
    """Return the learning rate and trial steps for a run too short for `select_learning_rate`."""

    def compute_loss(trained: nn.Module) -> float:
        # These trials are too short to show a large gain, so any gain in loss or score wins.
        loss, drop = evaluate(trained)
        improved = math.isfinite(loss) and (loss < initial_loss or drop < initial_drop)
        return -math.inf if improved else loss

    run_trial = partial(_run_trial, model, config, compute_loss, TrainingLimit(_TRIALS.min_steps))
    factor, steps = _search_factor(
        run_trial, run_trial(1.0), _TRIALS.short_run_grid, initial_loss, original_loss
    )
    return config.learning_rate * factor, steps


def _search_factor(
    run_trial: Callable[[float], tuple[int, float]],
    first_trial: tuple[int, float],
    grid: _SearchGrid,
    initial_loss: float,
    original_loss: float,
) -> tuple[float, int]:
    """Return the factor on `grid` for the learning rate, and the steps of all trials.

    `run_trial` maps a factor to (steps, loss), and `first_trial` is its result for 1. If a trial
    reduces `initial_loss` by more than the tolerance, the lowest loss wins. Otherwise the result
    is a safety factor below the largest one that keeps the loss within the tolerance.
    """
    tolerance = 0.0
    if math.isfinite(initial_loss):
        tolerance = max(
            _TRIALS.excess_loss_tolerance * (initial_loss - original_loss),
            _TRIALS.loss_tolerance * abs(initial_loss),
        )
    total_steps, losses = first_trial[0], {0: first_trial[1]}  # Keyed by the exponent of `ratio`.
    while True:
        stable = [exponent for exponent, loss in losses.items() if loss < initial_loss + tolerance]
        improved = min(losses.values()) < initial_loss - tolerance
        best = min(losses, key=losses.__getitem__) if improved else max(stable, default=min(losses))
        should_decrease = not stable or (improved and best + 1 in losses)
        exponent = best - 1 if should_decrease else best + grid.can_increase
        if exponent in losses or len(losses) == grid.max_trials:
            break
        steps, losses[exponent] = run_trial(grid.ratio**exponent)
        total_steps += steps
    factor = grid.ratio**best / (1 if improved else _TRIALS.safety_factor)
    logger.debug("Trial losses %s scale the learning rate by %.3g", losses, factor)
    return factor, total_steps


def _run_trial(
    model: nn.Module,
    config: TrainingConfig,
    compute_loss: LossFunction,
    limit: TrainingLimit,
    factor: float,
) -> tuple[int, float]:
    """Return the steps and loss of training at `factor` times the learning rate, then undo it."""

    def train_and_restore() -> tuple[int, float]:
        initial_state = copy_state(model)
        steps = train_model(
            model, replace(config, learning_rate=config.learning_rate * factor), limit
        )
        loss = compute_loss(model)
        restore_state(model, initial_state)
        return steps, math.inf if math.isnan(loss) else loss

    return journal.run_step("trial", train_and_restore)


def _replace_non_finite(value: float) -> float:
    return value if math.isfinite(value) else math.inf


class _BestState:
    """The best weights of `model` so far, among those that score no worse than the initial ones."""

    checkpoint_attributes = ("loss", "drop", "state", "improved")

    def __init__(self, model: nn.Module, evaluate: EvaluationFunction) -> None:
        self._model, self._evaluate = model, evaluate
        self.loss, self.drop = map(_replace_non_finite, evaluate(model))
        self._initial_drop = self.drop
        self.state = copy_state(model)
        self.improved = False

    def evaluate_weights(self) -> float:
        """Return the loss of the current weights, and store them if they are the best."""
        loss, drop = map(_replace_non_finite, self._evaluate(self._model))
        drop = drop if math.isfinite(loss) else math.inf
        # Both values are noisy on a few hundred samples, so an improvement in either suffices.
        if drop <= self._initial_drop and (loss < self.loss or drop < self.drop):
            self.loss, self.drop, self.state = loss, drop, copy_state(self._model)
            self.improved = True
        return loss

    def evaluate_final_weights(self) -> None:
        """Evaluate the weights; if only their score rejects them, interpolate towards the best."""
        loss = self.evaluate_weights()
        for _ in range(_STOPPING.max_interpolations):
            if loss >= self.loss:
                break
            restore_state(self._model, compute_midpoint_state(self._model, self.state))
            loss = self.evaluate_weights()

    def try_recalibration(self, config: TrainingConfig) -> bool:
        """Recalibrate BatchNorm on `config.batches`; return whether that helped, or undo it."""
        loss, state = self.loss, self.state
        changed = recalibrate_batch_norms(self._model, config.batches)
        if changed and self.evaluate_weights() <= loss and self.state is not state:
            return True
        restore_state(self._model, state)
        return False


class _PlateauSchedule:
    """Evaluates at growing intervals, and decays early once doubling the steps gains little."""

    checkpoint_attributes = ("losses", "next_step", "plateau_step", "evaluation_time")

    def __init__(
        self, best: _BestState, steps_per_epoch: int, evaluation_seconds: float, stop_early: bool
    ) -> None:
        self._best, self._stop_early = best, stop_early
        self._min_steps = max(_STOPPING.min_steps, 2 * steps_per_epoch)
        interval = evaluation_seconds / _STOPPING.max_evaluation_time_fraction
        self._min_interval_seconds = interval if stop_early else 0.0
        self.losses: list[float] = []
        self.next_step: float = _STOPPING.first_evaluation_step
        self.plateau_step: int | None = None
        self.evaluation_time = sync_clock()

    def compute_factor(self, step: TrainingStep) -> float:
        """Return the learning rate factor at `step`."""
        if self.plateau_step is None:
            return compute_linear_decay(step)
        return min(
            compute_linear_decay(step),
            compute_warmup(step) * (2 - step.update_count / self.plateau_step),
        )

    def should_stop(self, step: TrainingStep) -> bool:
        """Evaluate the model if that is due at `step`, and return whether training should end."""
        if self.plateau_step is not None:
            return step.update_count >= 2 * self.plateau_step
        if step.update_count < self.next_step or step.progress > 0.5:
            return False
        if sync_clock() - self.evaluation_time < self._min_interval_seconds:
            return False
        self.losses.append(self._best.evaluate_weights())
        self.next_step, self.evaluation_time = step.update_count * math.sqrt(2), sync_clock()
        if self._stop_early and step.update_count >= self._min_steps and len(self.losses) > 3:
            earlier, recent = min(self.losses[:-2]), min(self.losses[-2:])
            if recent >= earlier - _STOPPING.min_relative_gain * abs(earlier):
                self.plateau_step = step.update_count
        return False
