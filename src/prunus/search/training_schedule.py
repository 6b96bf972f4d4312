"""The training of one job, divided among a method's rounds."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from prunus.context.context import Context
from prunus.data.batch import Batch, split_batches, take_samples
from prunus.data.batch_store import BatchStore
from prunus.errors import PrunusError
from prunus.execution import ranks
from prunus.recovery.augment import Augmentation
from prunus.recovery.distill import Distillation
from prunus.recovery.features import select_feature_modules
from prunus.recovery.forward import DataParallelForward, is_splittable_by_sample
from prunus.recovery.norms import recalibrate_batch_norms
from prunus.recovery.state import run_model_update
from prunus.recovery.training import DEFAULT_LEARNING_RATE, TrainingConfig, TrainingLimit
from prunus.recovery.tuning import TuningResult, select_learning_rate, tune_model
from prunus.search.history import record_scored_round
from prunus.structure.edits import Edits, create_edited_copy, get_edits
from prunus.structure.pruning import CompressedModel
from prunus.structure.wrappers import Wrapper
from prunus.transforms.masks import compute_nonzero_masks

LossKind = Literal["distill", "finetune"]


@dataclass(frozen=True)
class _ScheduleConfig:
    # Without `steps`, training ends after the larger of these, however much time remains.
    max_epochs: int = 60
    min_step_limit: int = 1000
    time_fraction: float = 0.97
    # Updating a larger embedding costs more than the few entries that the data uses can gain.
    max_trained_embedding_size: int = 2**20
    # Batches are split if time allows under half of this many steps.
    target_step_count: int = 200
    min_batch_size: int = 4
    passes_per_step: int = 3
    learning_rate_backoff: float = 3.0
    # Training on n samples is expected to divide a pruning error by √(1 + n / this).
    gain_sample_count: int = 1600
    max_gain_epochs: int = 10


_CONFIG = _ScheduleConfig()


def estimate_training_gain(context: Context) -> float:
    """Return the factor by which the job's training is expected to reduce a pruning error."""
    config, train = context.config, context.splits.train
    if not config.trains:
        return 1.0
    available = sum(batch.size for batch in train)
    if config.steps is None:
        pass_count = context.time_budget.estimate_sample_count(1.0, context.autocast)
        sample_count = pass_count / _CONFIG.passes_per_step
    else:
        sample_count = config.steps * available / len(train)
    sample_count = min(sample_count, _CONFIG.max_gain_epochs * available)
    return math.sqrt(1 + sample_count / _CONFIG.gain_sample_count)


class TrainingSchedule:
    """Tracks the steps and the learning rate across rounds.

    `loss_kind` forces training with that loss, whatever `recover` is. `supports_refit` says that
    the method refits its rounds, so that `recover="refit"` is valid.
    """

    def __init__(
        self, context: Context, loss_kind: LossKind | None = None, *, supports_refit: bool = False
    ) -> None:
        recover = context.config.recover
        if loss_kind is None and recover == "refit" and not supports_refit:
            raise PrunusError(
                'This method recovers by training, so recover="refit" does not apply. Use '
                'recover="distill", "finetune" or "none", or method="auto".'
            )
        self.context = context
        self.loss_kind = loss_kind or ("finetune" if recover == "finetune" else "distill")
        self.enabled = loss_kind is not None or context.config.trains
        if self.loss_kind == "finetune" and not context.task.supports_finetuning:
            raise PrunusError('Fine-tuning needs labels or a loss. Use recover="distill" instead.')
        self.batches: Sequence[Batch] = context.splits.train
        self.step_count = 0
        self._learning_rate, self._is_learning_rate_tuned = DEFAULT_LEARNING_RATE, False
        self._has_improved = False
        splits_batches = ranks.get_world_size() > 1 and is_splittable_by_sample(
            context.model, self.batches[0]
        )
        self._forward = DataParallelForward(context.autocast, splits_batches)
        self._distillation: Distillation | None = None
        self._variant_distillations: dict[tuple[Wrapper, ...], Distillation] = {}
        self._baseline_losses: dict[str, float] = {}

    def set_loss_kind(self, loss_kind: LossKind) -> None:
        """Train with `loss_kind` from now on, with a newly tuned learning rate."""
        self.loss_kind, self._is_learning_rate_tuned = loss_kind, False

    def compute_limit(self, fraction: float = 1.0) -> TrainingLimit:
        """Return `fraction` of the remaining steps or, without `steps`, of the remaining time."""
        if (steps := self.context.config.steps) is not None:
            return TrainingLimit(steps - self.step_count).scale_by(fraction)
        max_steps = max(_CONFIG.min_step_limit, _CONFIG.max_epochs * len(self.batches))
        seconds = _CONFIG.time_fraction * self.context.time_budget.sync_remaining_seconds()
        return TrainingLimit(max_steps, seconds).scale_by(fraction)

    def run_round(
        self, compressed: CompressedModel, fraction: float = 1.0, *, from_scratch: bool = False
    ) -> None:
        """Call `train_model`, and record the round in the history."""
        steps = self.train_model(compressed, fraction, from_scratch=from_scratch)
        record_scored_round(self.context, compressed.model, steps)

    def train_model(
        self,
        compressed: CompressedModel,
        fraction: float = 1.0,
        *,
        from_scratch: bool = False,
        keep_learning_rate: bool = False,
    ) -> int:
        """Train `compressed` in place for `fraction` of what remains, and return the step count.

        With `keep_learning_rate`, a tuned learning rate is reused, and is lowered after a round
        that gains nothing. `from_scratch` trains every parameter and the BatchNorm statistics.
        """
        context, model = self.context, compressed.model
        if not self.enabled or self.compute_limit(fraction).seconds <= 0:
            return 0
        masks = (
            compute_nonzero_masks(model, context.config.keep) if context.config.goals.sparse else {}
        )
        training = self.build_training_config(compressed, masks)
        if from_scratch:
            training = replace(training, frozen=frozenset(), train_batch_norm=True)
        else:
            training = replace(training, batches=self._resize_batches(fraction), muon=not masks)

        def run_tuning() -> TuningResult:
            # The original's passes come first, or they would count as the time of an evaluation.
            baseline_loss, _ = self._compute_baseline_loss(), context.evaluator.get_scorer()
            return tune_model(
                model,
                training,
                self.compute_loss_and_drop,
                self.compute_limit(fraction),
                stop_early=context.config.steps is None,
                is_learning_rate_tested=self._is_learning_rate_tuned,
                keep_learning_rate=keep_learning_rate and self._is_learning_rate_tuned,
                original_loss=baseline_loss,
                compute_loss=self.compute_holdout_loss,
            )

        outcome = run_model_update("tuning", model, run_tuning, [TuningResult])
        self._learning_rate = outcome.learning_rate
        self.step_count += outcome.steps
        self._is_learning_rate_tuned |= outcome.is_learning_rate_tested
        self._has_improved |= outcome.improved
        if outcome.steps and not outcome.improved:
            if keep_learning_rate:
                self._learning_rate /= _CONFIG.learning_rate_backoff
            if fraction == 1 and not self._has_improved:
                note = "Training did not improve the held-out score, so its result was not used."
                context.record.add_note(note)
        return outcome.steps

    def build_training_config(
        self, compressed: CompressedModel, masks: dict[str, Tensor]
    ) -> TrainingConfig:
        """Return the configuration that trains `compressed` with the zeros of `masks` fixed."""
        model, config = compressed.model, self.context.config
        embeddings = (m.weight for m in model.modules() if isinstance(m, nn.Embedding))
        frozen = {w for w in embeddings if w.numel() > _CONFIG.max_trained_embedding_size}
        loss: Callable[[nn.Module, Batch], Tensor] = self._compute_task_loss
        if self.loss_kind == "distill":
            distillation = self._get_training_distillation(compressed)
            kept = self.context.compose_teacher_kept(compressed)
            loss = partial(distillation.compute_training_loss, kept=kept)
        return TrainingConfig(
            loss,
            self.batches,
            config.optimizer,
            self._learning_rate,
            masks,
            frozen=frozenset(name for name, p in model.named_parameters() if p in frozen),
            seed=config.seed + self.step_count,
        )

    def tune_learning_rate(self, trial: CompressedModel, masks: dict[str, Tensor]) -> int:
        """Adopt the learning rate that recovers `trial` best, and return the steps that took."""
        training = replace(self.build_training_config(trial, masks), train_batch_norm=True)
        recalibrate_batch_norms(trial.model, self.batches)
        self._learning_rate, steps = select_learning_rate(
            trial.model,
            training,
            self.compute_loss_and_drop,
            self.compute_limit(0.5),
            compute_loss=self.compute_holdout_loss,
        )
        self._is_learning_rate_tuned |= steps > 0
        self.step_count += steps
        return steps

    def compute_loss_and_drop(self, model: nn.Module) -> tuple[float, float]:
        """Return the loss of `model` on the holdout split, and the drop of its score there."""
        evaluator, loss = self.context.evaluator, self._get_holdout_loss()
        scorer = evaluator.get_scorer()
        score, losses = scorer.compute_score_and_values(
            evaluator.apply_autocast(model), lambda output, batch: float(loss(output, batch))
        )
        mean = float(np.average(losses, weights=[b.size for b in self.context.splits.holdout]))
        return mean, self.context.task.compute_drop(scorer.baseline, score)

    def compute_holdout_loss(self, model: nn.Module) -> float:
        """Return the loss of `model` on the holdout split, which needs no decoding."""
        loss, autocast = self._get_holdout_loss(), self.context.autocast
        return self._average_over_holdout(
            lambda batch: loss(
                autocast.run_model(model.eval(), batch.map_tensors(torch.clone)), batch
            )
        )

    def _compute_baseline_loss(self) -> float:
        """Return the holdout loss of the original."""
        if self.loss_kind not in self._baseline_losses:
            self._baseline_losses[self.loss_kind] = (
                self.compute_holdout_loss(self.context.teacher)
                if self.loss_kind == "finetune"
                else self._average_over_holdout(self._get_distillation().compute_original_loss)
            )
        return self._baseline_losses[self.loss_kind]

    @torch.no_grad()
    def _average_over_holdout(self, compute_loss: Callable[[Batch], Tensor]) -> float:
        results = list(
            ranks.map_across_ranks(self.context.splits.holdout, lambda b: float(compute_loss(b)))
        )
        return float(np.average([r[1] for r in results], weights=[r[0].size for r in results]))

    def _resize_batches(self, fraction: float) -> Sequence[Batch]:
        """Return smaller batches if `fraction` of the time allows few steps on the user's."""
        context, first = self.context, self.batches[0]
        pass_count = context.time_budget.estimate_sample_count(fraction, context.autocast)
        sample_count = pass_count / _CONFIG.passes_per_step
        size = max(
            sample_count / _CONFIG.target_step_count,
            _CONFIG.min_batch_size * ranks.get_world_size(),
        )
        if 2 * size > first.size or context.config.optimizer:
            return self.batches
        if not is_splittable_by_sample(context.model, first):
            return self.batches
        generator = random.Random(context.config.seed + self.step_count)
        shuffled = generator.sample(self.batches, len(self.batches))
        size = math.ceil(first.size / (first.size // size))
        return list(
            map(BatchStore(), split_batches(take_samples(shuffled, 2 * sample_count), size))
        )

    def _get_holdout_loss(self) -> Callable[[Any, Batch], Tensor]:
        if self.loss_kind == "distill":
            return self._get_distillation().compute_holdout_loss
        return self.context.task.compute_loss

    def _compute_task_loss(self, model: nn.Module, batch: Batch) -> Tensor:
        batch, _ = Augmentation(shift=self.context.get_augmentation().shift)(batch)
        task = self.context.task
        return task.compute_training_loss(model, batch, lambda *call: self._forward(*call)[0])

    def _get_distillation(self) -> Distillation:
        if self._distillation is None:
            self._distillation = self._create_distillation(self.context.teacher)
        return self._distillation

    def _get_training_distillation(self, compressed: CompressedModel) -> Distillation:
        """Return the distillation from the variant that `compressed` was pruned from.

        Only its features have the same positions. The teacher is the original if the variant has
        no features to match, or is unpruned and would learn nothing from itself.
        """
        model = compressed.model
        edits, original = get_edits(model), get_edits(self.context.teacher)
        wrappers = edits.wrappers
        is_unpruned = edits == replace(original, wrappers=wrappers)
        if wrappers == original.wrappers or is_unpruned or not select_feature_modules(model):
            return self._get_distillation()
        if wrappers not in self._variant_distillations:
            teacher = create_edited_copy(
                self.context.teacher, Edits(wrappers=wrappers), share_weights=True
            )
            # Each caches its teacher's outputs, so only the latest is kept.
            self._variant_distillations = {wrappers: self._create_distillation(teacher)}
        return self._variant_distillations[wrappers]

    def _create_distillation(self, teacher: nn.Module) -> Distillation:
        context = self.context
        augmentation, is_aligned = context.get_augmentation(), context.has_aligned_teacher
        return Distillation(context.task, teacher, augmentation, self._forward, is_aligned)
