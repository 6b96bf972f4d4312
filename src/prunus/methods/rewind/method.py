"""Rewinding with a gradient guide (China Mobile, "network model pruning method")."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import ClassVar, Literal

import torch
from pydantic import SkipValidation
from torch import Tensor, nn

from prunus.config.types import NonNegativeFloat, PositiveFloat, PositiveFraction, PositiveInt
from prunus.config.validation import validate_fields, validate_value
from prunus.context.context import Context
from prunus.errors import PrunusError
from prunus.methods.rewind.accuracy_gate import AccuracyGate
from prunus.methods.rewind.guide import GradientGuide
from prunus.methods.rewind.initial_weights import load_initial_weights
from prunus.methods.rewind.tensor_files import TensorSource, match_tensors, read_tensors
from prunus.recovery.checkpoints import CheckSchedule
from prunus.recovery.state import StateDict, copy_state, restore_state
from prunus.recovery.training import TrainingStep, train_model
from prunus.search.history import record_scored_round
from prunus.search.training_schedule import TrainingSchedule
from prunus.structure.edits import copy_model
from prunus.structure.pruning import CompressedModel
from prunus.transforms.importance import Importance, compute_validated_scores
from prunus.transforms.masks import (
    apply_masks,
    count_allowed_weights,
    count_nonzero_weights,
    mask_highest_scores,
    prune_by_magnitude,
    require_prunable_weights,
)
from prunus.transforms.structured import copy_original

_EVALUATIONS_PER_ROUND = 40
_MIN_GUIDE_STEPS = 400
_DENSE_TRAINING_FRACTION = 0.3
_EXTRA_TRAINING_FRACTION = 0.5  # of what remains, for a round that misses the target


@dataclass(frozen=True)
class Rewind:
    """Reset to θ0, retrain along a guide, remove the least important weights, and repeat.

    initial      θ0: a state dict, a weights file, or a pretrained checkpoint's name or directory
    untrained    the given model is θ0, and the method trains it first
    target       score that each round trains to; by default the dense model's less `max_drop`,
                 or less one point
    guide        whether G is added to the update or multiplies it
    rho, k       the acceleration ρ (0 is plain rewinding) and the adjustment k. By default
                 1 and 32 when additive, 4 and 2 when multiplicative
    guide_steps  n; by default two epochs, and at least 400
    mu, sigma    importance is m = μ|θj| + σ|θj − θ0|
    ratio        fraction of the remaining weights that the default threshold removes
    threshold    a fixed threshold: a number, or a tensor for each weight (a dict or a file)
    score        whether θj in m is from this round's training or the previous one's
    compare      what is compared with the threshold. The default threshold is a quantile of it
    importance   a custom score in place of m
    """

    is_one_shot: ClassVar[bool] = False

    initial: SkipValidation[TensorSource | None] = field(default=None, repr=False)
    untrained: bool = False
    target: float | None = None
    guide: Literal["additive", "multiplicative"] = "additive"
    rho: NonNegativeFloat | None = None
    k: PositiveFloat | None = None
    guide_steps: PositiveInt | None = None
    mu: NonNegativeFloat = 1.0
    sigma: NonNegativeFloat = 1.0
    ratio: PositiveFraction = 0.2
    threshold: SkipValidation[float | TensorSource | None] = field(default=None, repr=False)
    score: Literal["newest", "previous"] = "newest"
    compare: Literal["importance", "weight"] = "importance"
    importance: Importance | None = None

    def __post_init__(self) -> None:
        validate_fields(self)
        if isinstance(self.threshold, int | float):
            validate_value("threshold", self.threshold, NonNegativeFloat)
        if self.untrained and self.initial is not None:
            raise PrunusError("Rewind takes either initial or untrained, not both.")

    def get_supported_goals(self) -> frozenset[str]:
        return frozenset({"sparsity", "max_drop"})

    def compress_model(self, context: Context) -> CompressedModel:
        record, keep, sparsity = context.record, context.config.keep, context.config.goals.sparsity
        if not context.config.goals.to_dict():
            return CompressedModel(context.model)  # the job only quantizes
        if sparsity is None:
            raise PrunusError('Rewind needs the goal sparsity. Without it, use method="saliency".')
        if not context.task.supports_finetuning:
            raise PrunusError('Rewind needs labels. Without them, use method="auto".')
        record.target_score = self.target
        compressed = copy_original(context)
        model, weights = compressed.model, require_prunable_weights(compressed.model, keep)
        initial, thresholds = (
            self._load_initial(context, model),
            self._load_thresholds(model, weights),
        )
        schedule = TrainingSchedule(context, "finetune")
        max_count = count_allowed_weights(model, keep, sparsity)
        if self.untrained:
            schedule.run_round(compressed, _DENSE_TRAINING_FRACTION, from_scratch=True)
            record.add_note(
                "The original is untrained. The first round is the trained dense model."
            )
        gate = self._create_gate(context, model)
        # The learning rate is tuned at the sparsity of the middle round.
        trial, middle_count = (
            CompressedModel(copy_model(model)),
            math.isqrt(count_nonzero_weights(weights) * max_count),
        )
        trial_masks = prune_by_magnitude(require_prunable_weights(trial.model, keep), middle_count)
        steps = schedule.tune_learning_rate(trial, trial_masks)

        trained, masks = copy_state(model), {name: weight != 0 for name, weight in weights.items()}
        while True:
            count = count_nonzero_weights(masks)
            fraction = self._compute_round_fraction(self._count_remaining_rounds(count, max_count))
            steps += self._retrain_model(schedule, compressed, initial, masks, fraction, gate)
            if not (is_met := gate.accepts_model(model)):
                steps += schedule.train_model(compressed, _EXTRA_TRAINING_FRACTION)
                is_met = gate.accepts_model(model)
            record_scored_round(context, model, steps)
            if not is_met:
                restore_state(model, trained)
                outcome = "the last model that met it" if gate.is_met(model) else "the dense model"
                record.add_note(
                    f"With {count:,} weights left, rewinding missed its target of "
                    f"{gate.target_score:.4g} on the held-out samples, so the result is {outcome}. "
                    "Give more training, a lower target or a larger max_drop. If the model was "
                    "trained on data, its score there is too high: give unseen val and max_drop.",
                    "a round missed the target score",
                )
                return compressed
            previous, trained, steps = trained, copy_state(model), 0
            if count <= max_count:
                break
            scored = previous if self.score == "previous" else trained
            scores = self._compute_scores(context, model, scored, initial, list(weights))
            ratio = 1.0 if context.time_budget.sync_expires_within() else self.ratio
            kept_count = max(max_count, count - max(1, round(ratio * count)))
            masks = self._build_masks(weights, scores, thresholds, kept_count)
            if count_nonzero_weights(masks) >= count:
                cause = "no remaining weight is below the threshold"
                record.add_note(f"Rewinding stopped: {cause}.", cause)
                break
            apply_masks(weights, masks)
        if context.config.recover != "none":
            steps = schedule.train_model(compressed)
            if not gate.accepts_model(model):  # fine-tuning selects by the loss, not by the score
                restore_state(model, trained)
            record_scored_round(context, model, steps)
        return compressed

    def _create_gate(self, context: Context, dense: nn.Module) -> AccuracyGate:
        return AccuracyGate(context, dense, self.target)

    def _compute_round_fraction(self, remaining_rounds: int) -> float:
        """Return the fraction of the remaining training that limits a round. Most end early."""
        return 2 / (remaining_rounds + 2)

    def _retrain_model(
        self,
        schedule: TrainingSchedule,
        compressed: CompressedModel,
        initial: StateDict,
        masks: StateDict,
        fraction: float,
        gate: AccuracyGate,
    ) -> int:
        """Reset to `initial` and train along the guide until `gate` is met. Return the steps."""
        model = compressed.model
        guide = GradientGuide(model, initial, masks, self.guide, self.rho, self.k)
        limit, evaluation = schedule.compute_limit(fraction), CheckSchedule()
        default_steps = max(_MIN_GUIDE_STEPS, 2 * len(schedule.batches))
        guide_steps = min(self.guide_steps or default_steps, limit.steps)
        # Between evaluations, training takes at least as many samples as an evaluation.
        min_interval = gate.sample_count / fmean(batch.size for batch in schedule.batches)

        def after_step(step: TrainingStep) -> bool:
            position = max(step.update_count / guide_steps, step.progress)
            guide.apply_step(min(1.0, position))
            if position < evaluation.due + 1 / _EVALUATIONS_PER_ROUND:
                return False
            evaluation.due = position * max(1.05, 1 + min_interval / step.update_count)
            return gate.is_met(model)

        training = schedule.build_training_config(compressed, masks)
        training = replace(training, frozen=frozenset(), train_batch_norm=True)
        steps = train_model(
            model, training, limit, after_step=after_step, checkpointables=(guide, evaluation)
        )
        if not steps:
            guide.apply_step(1.0)
        schedule.step_count += steps
        return steps

    def _compute_scores(
        self,
        context: Context,
        model: nn.Module,
        trained: StateDict,
        initial: StateDict,
        names: list[str],
    ) -> StateDict:
        if self.importance is None:
            return {
                n: compute_importance(trained[n], initial[n], self.mu, self.sigma) for n in names
            }
        scored_model = copy_model(model)
        restore_state(scored_model, trained)
        return compute_validated_scores(self.importance, scored_model, context.splits.train, names)

    def _build_masks(
        self,
        weights: Mapping[str, Tensor],
        scores: StateDict,
        thresholds: StateDict | None,
        count: int,
    ) -> StateDict:
        """Return masks of what reaches `thresholds`, by default the `count`-th highest value."""
        values = (
            scores if self.compare == "importance" else {n: w.abs() for n, w in weights.items()}
        )
        if thresholds is None:
            return mask_highest_scores(weights, values, count)
        return {name: (values[name] >= thresholds[name]) & (w != 0) for name, w in weights.items()}

    def _count_remaining_rounds(self, count: int, max_count: int) -> int:
        if count <= max_count:
            return 0
        return math.ceil(
            math.log(max(max_count, 0.5) / count) / math.log(max(1 - self.ratio, 1e-9))
        )

    def _load_initial(self, context: Context, model: nn.Module) -> StateDict:
        current = {name: p.detach().clone() for name, p in model.named_parameters()}
        if self.untrained:
            return current
        if self.initial is None:
            raise PrunusError(
                "Rewind needs the weights that training began from: pass "
                "Rewind(initial=state_dict_or_checkpoint), or an untrained model and "
                'Rewind(untrained=True). Without them, use method="exact-l0".'
            )
        initial, missing = load_initial_weights(self.initial, model, context.config.seed)
        if all(torch.equal(initial[name], current[name]) for name in current):
            raise PrunusError(
                "initial holds the trained weights themselves. state_dict() shares the model's "
                "memory, so take copy.deepcopy(model.state_dict()) before training."
            )
        if missing:
            context.record.add_note(
                f"initial lacks {', '.join(missing)}, which were initialized from the seed."
            )
        return initial

    def _load_thresholds(self, model: nn.Module, weights: Mapping[str, Tensor]) -> StateDict | None:
        if self.threshold is None:
            return None
        if isinstance(self.threshold, int | float):
            return dict.fromkeys(weights, torch.tensor(self.threshold))
        thresholds = match_tensors(read_tensors("threshold", self.threshold), model)
        for name, weight in weights.items():
            if name not in thresholds:
                raise PrunusError(f"threshold has no {name!r} of shape {tuple(weight.shape)}.")
        return thresholds


def compute_importance(trained: Tensor, initial: Tensor, mu: float, sigma: float) -> Tensor:
    """Return m = μ|θj| + σ|θj − θ0|, where θj is `trained` and θ0 is `initial`."""
    return mu * trained.float().abs() + sigma * (trained.float() - initial.float()).abs()
