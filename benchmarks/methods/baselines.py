"""Baseline methods. Each uses the same training loop, loss, learning rate trials and steps."""

from dataclasses import dataclass, replace
from typing import ClassVar

from scipy.stats import rankdata
from torch import nn

from prunus.context.context import Context
from prunus.methods import Rewind
from prunus.methods.interface import CHANNEL_GOALS
from prunus.methods.rewind.accuracy_gate import AccuracyGate
from prunus.recovery.training import TrainingStep, compute_warmup, train_model
from prunus.search.channels import ChannelPruner
from prunus.search.history import record_scored_round
from prunus.search.iterative import prune_in_rounds
from prunus.search.training_schedule import TrainingSchedule
from prunus.structure.pruning import CompressedModel
from prunus.transforms.importance import compute_magnitude_scores, sum_unit_scores
from prunus.transforms.masks import (
    apply_masks,
    compute_nonzero_masks,
    count_allowed_weights,
    prune_by_magnitude,
    require_prunable_weights,
)
from prunus.transforms.structured import copy_original

_MASK_UPDATE_INTERVAL = 20  # steps
_LAST_ROUND_WEIGHT = 6  # the last round trains as long as this many of the others


@dataclass(frozen=True)
class PerLayerL1:
    """Each round prunes the fraction `ratio` of every layer's filters, by L1 norm (Li et al.)."""

    is_one_shot: ClassVar[bool] = False

    ratio: float = 0.2

    def get_supported_goals(self) -> frozenset[str]:
        return CHANNEL_GOALS

    def compress_model(self, context: Context) -> CompressedModel:
        pruner = ChannelPruner(context, floor=0)

        def prune_once(compressed: CompressedModel, to_goal: bool) -> CompressedModel | None:
            structure, scores = (
                pruner.get_structure(compressed),
                compute_magnitude_scores(compressed.model),
            )
            ranks = [
                rankdata(sum_unit_scores(scores, g), "ordinal") / g.unit_count
                for g in structure.groups
            ]
            ratio = 1.0 if to_goal else self.ratio
            return pruner.remove_lowest(compressed, structure, ranks, ratio)

        schedule = TrainingSchedule(context, supports_refit=True)
        return prune_in_rounds(schedule, copy_original(context), prune_once, pruner.compute_excess)


class _NonBindingGate(AccuracyGate):
    def accepts_model(self, model: nn.Module) -> bool:
        return True


@dataclass(frozen=True)
class UngatedRewind(Rewind):
    """Continues after a round that misses the target, so that losses compare at one sparsity."""

    def _create_gate(self, context: Context, dense: nn.Module) -> AccuracyGate:
        return _NonBindingGate(context, dense, self.target)

    def _compute_round_fraction(self, remaining_rounds: int) -> float:
        # A round that misses uses its whole limit, and only the last round's weights are kept.
        return 1 / (remaining_rounds + _LAST_ROUND_WEIGHT) if remaining_rounds else 1.0


@dataclass(frozen=True)
class GradualMagnitude:
    """Global magnitude pruning on a cubic schedule (Zhu and Gupta), then fine-tuning."""

    is_one_shot: ClassVar[bool] = False

    pruning_fraction: float = 0.7  # of the training steps

    def get_supported_goals(self) -> frozenset[str]:
        return frozenset({"sparsity"})

    def compress_model(self, context: Context) -> CompressedModel:
        compressed, trial = copy_original(context), copy_original(context)
        schedule, model = TrainingSchedule(context), compressed.model
        keep, target = context.config.keep, context.config.goals.sparsity
        weights, masks = require_prunable_weights(model, keep), compute_nonzero_masks(model, keep)
        max_count = count_allowed_weights(compressed.model, keep, target)
        trial_masks = prune_by_magnitude(require_prunable_weights(trial.model, keep), max_count)
        tuning_steps = schedule.tune_learning_rate(trial, trial_masks)

        def update_masks(step: TrainingStep) -> None:
            nonlocal masks
            apply_masks(weights, masks)
            if step.update_count % _MASK_UPDATE_INTERVAL == 0:
                sparsity = target * (1 - (1 - step.progress) ** 3)
                masks = prune_by_magnitude(
                    weights, count_allowed_weights(compressed.model, keep, sparsity)
                )

        training = replace(schedule.build_training_config(compressed, {}), train_batch_norm=True)
        limit = schedule.compute_limit(self.pruning_fraction)
        steps = train_model(
            model, training, limit, schedule=compute_warmup, after_step=update_masks
        )
        schedule.step_count += steps
        prune_by_magnitude(weights, max_count)
        record_scored_round(context, model, tuning_steps + steps)
        schedule.run_round(compressed)
        return compressed
