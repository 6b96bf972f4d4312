"""The search for the highest compression level within `max_drop`."""

import logging
import math
from bisect import bisect_left
from dataclasses import dataclass

from prunus.context.record import TIME_BUDGET_OBSTACLE
from prunus.execution.journal import sync_clock
from prunus.search.bracket import Bracket
from prunus.search.candidates import CandidateBuilder
from prunus.search.history import record_round
from prunus.search.training_schedule import TrainingSchedule
from prunus.search.variants import Variant
from prunus.structure.edits import copy_model, get_edits
from prunus.structure.pruning import CompressedModel

logger = logging.getLogger(__name__)

# Unlike a reverted round, this candidate was pruned as far as the goals ask, or as far as possible.
REJECTED_CANDIDATE_OBSTACLE = "the candidate for the goals exceeded max_drop"


@dataclass(frozen=True)
class _SearchConfig:
    max_candidates: int = 8
    # These first levels keep 90% and 42% of the latency. The second needs time for
    # `ample_sample_count` forward passes.
    min_first_level: float = 0.03
    default_first_level: float = 0.25
    ample_sample_count: int = 20_000
    max_int8_fraction: float = 0.7  # of max_drop
    # The factor by which training is expected to reduce a drop: initially, at least and at most.
    initial_training_gain: float = 3.0
    min_training_gain: float = 1.2
    max_training_gain: float = 20.0
    training_optimism: float = 1.5  # a candidate within this multiple of that factor is trained
    finetune_threshold: float = 0.8  # fine-tuning replaces distillation below this drop ratio


_CONFIG = _SearchConfig()


class MaxDropSearch:
    """Searches the candidates of `builder`, and trains them if there is a `schedule`."""

    def __init__(
        self, builder: CandidateBuilder, schedule: TrainingSchedule | None, max_drop: float
    ) -> None:
        self._context = context = builder.context
        self._builder, self._schedule, self._max_drop = builder, schedule, max_drop
        self._training_gain = _CONFIG.initial_training_gain if schedule else 1.0
        self._can_try_finetuning = context.config.recover is None and context.task.labelled

    def find_best_candidate(self) -> CompressedModel:
        """Return the most compressed candidate whose estimated drop is within `max_drop`.

        A candidate that needed training to pass becomes the base of the later ones.
        """
        context, builder, bracket = self._context, self._builder, Bracket()
        expires_within = context.time_budget.sync_expires_within
        allowed_drop = max(self._max_drop - self._estimate_int8_drop(), 1e-9)
        best, best_drop = self._find_unpruned_candidate(allowed_drop, bracket)
        level: float | None = self._choose_first_level(bracket)
        if best and expires_within():
            context.record.obstacle, level = TIME_BUDGET_OBSTACLE, None
        is_retry = False
        for attempt in range(1, _CONFIG.max_candidates + 1):
            if level is None:
                break
            builder.calibrate_at(level)  # runs once, so it is not part of a candidate's cost
            start = sync_clock()
            candidate = builder.build_candidate(level)
            drop_ratio, is_trained = self._evaluate_candidate(candidate) / allowed_drop, False
            candidate_seconds = sync_clock() - start
            is_last = is_retry or attempt == _CONFIG.max_candidates
            is_last |= context.config.goals.pattern is not None
            is_last |= expires_within(2 * candidate_seconds)
            is_promising = drop_ratio < _CONFIG.training_optimism * self._training_gain
            if self._schedule and drop_ratio > 1 and (is_promising or is_last or level == 1):
                drop_ratio = self._train_candidate(candidate, drop_ratio, allowed_drop, is_last)
                is_trained = True
            logger.debug("Level %.3f has %.2f times the allowed drop", level, drop_ratio)
            bracket.add_trial(level, drop_ratio / (1.0 if is_trained else self._training_gain))
            if drop_ratio <= 1:
                best, best_drop = candidate, drop_ratio * allowed_drop
                if level == 1 and context.record.obstacle == REJECTED_CANDIDATE_OBSTACLE:
                    context.record.obstacle = None  # a retry has passed
            else:
                context.record.obstacle = REJECTED_CANDIDATE_OBSTACLE
            if is_last or expires_within(1.3 * candidate_seconds):
                if level < 1 and context.record.obstacle is None:
                    context.record.obstacle = TIME_BUDGET_OBSTACLE
                break
            if drop_ratio <= 1 and is_trained and self._can_be_base(candidate, candidate_seconds):
                builder.set_base(candidate, level)
                bracket.failed = None
            level = bracket.propose_level()
            if level is None and bracket.failed and self._schedule:
                # A level that failed after part of the training may pass after the rest.
                level, is_retry = bracket.failed.level, True
        if best is None:
            sample_count = context.evaluator.get_drop_estimator().sample_count
            context.record.add_note(
                f"No candidate was within max_drop on {sample_count} samples, with a margin for "
                "their sampling error, so the model is unpruned. More samples narrow that margin, "
                "if time_budget allows them to be scored."
            )
            exact = builder.variants.exact.model
            return CompressedModel(exact if exact is context.model else copy_model(exact))
        return self._continue_training(best, best_drop)

    def _find_unpruned_candidate(
        self, allowed_drop: float, bracket: Bracket
    ) -> tuple[CompressedModel | None, float]:
        """Return the fastest inexact variant within `allowed_drop`, and its drop.

        It is added to `bracket`. These candidates come first because they need no calibration.
        """
        builder, variants = self._builder, self._builder.variants
        if not builder.minimizes_latency:
            return None, math.inf
        drops: dict[Variant, float] = {}

        def exceeds_drop(variant: Variant) -> bool:
            drops[variant] = self._evaluate_candidate(CompressedModel(variant.model))
            return drops[variant] > allowed_drop

        for series in variants.series:
            bisect_left(series, True, key=exceeds_drop)
        passed = [variant for variant, drop in drops.items() if drop <= allowed_drop]
        best = min([variants.exact, *passed], key=variants.estimate_latency_fraction)
        if best is variants.exact:
            return None, math.inf
        drop = drops[best]
        bracket.add_trial(builder.compute_level(best), drop / allowed_drop / self._training_gain)
        return CompressedModel(copy_model(best.model)), drop

    def _choose_first_level(self, bracket: Bracket) -> float | None:
        """Return a level above those that passed in `bracket`: lower if time allows few samples."""
        if not self._builder.minimizes_latency:
            return 1.0
        coverage = self._context.time_budget.estimate_sample_count(1.0) / _CONFIG.ample_sample_count
        level = max(_CONFIG.default_first_level * min(coverage, 1), _CONFIG.min_first_level)
        proposed = bracket.propose_level()
        return proposed and max(level, proposed)

    def _train_candidate(
        self, candidate: CompressedModel, initial_ratio: float, allowed_drop: float, is_last: bool
    ) -> float:
        """Train `candidate` for as long as it may pass, and return its drop over `allowed_drop`."""
        schedule = self._schedule
        assert schedule

        def train_for(fraction: float) -> float:
            steps = schedule.train_model(candidate, fraction, keep_learning_rate=True)
            return self._evaluate_candidate(candidate, steps) / allowed_drop

        ratio = train_for(1.0 if is_last else 0.2 if self._builder.minimizes_latency else 0.5)
        if not is_last and ratio > 1 and self._can_try_finetuning:
            # Distillation cannot exceed the original's score. Training on enough labels can.
            self._can_try_finetuning, distilled_ratio = False, ratio
            schedule.set_loss_kind("finetune")
            if (ratio := train_for(0.3)) > _CONFIG.finetune_threshold * distilled_ratio:
                schedule.set_loss_kind("distill")
        if not is_last and 1 < ratio < max(1.3, math.sqrt(initial_ratio)):
            ratio = train_for(0.5)
        gain = max(initial_ratio / max(ratio, 1e-9), _CONFIG.min_training_gain)
        self._training_gain = min(gain, _CONFIG.max_training_gain)
        return ratio

    def _continue_training(self, best: CompressedModel, best_drop: float) -> CompressedModel:
        """Return `best` after the remaining training, unless that raises its drop."""
        if self._schedule is None or self._schedule.compute_limit().seconds < 1:
            return best
        trained = CompressedModel(copy_model(best.model), best.kept)
        steps = self._schedule.train_model(trained, keep_learning_rate=True)
        return trained if self._evaluate_candidate(trained, steps) <= best_drop else best

    def _can_be_base(self, candidate: CompressedModel, candidate_seconds: float) -> bool:
        context = self._context
        # `kept` could not express the pruning of new factors in the original's indices.
        factors = (
            get_edits(candidate.model).factors.keys() - get_edits(context.model).factors.keys()
        )
        expires = context.time_budget.sync_expires_within(4 * candidate_seconds)
        return self._builder.minimizes_latency and not expires and not factors

    def _evaluate_candidate(self, candidate: CompressedModel, steps: int = 0) -> float:
        """Record `candidate` in the history, and return the upper bound of its drop."""
        context = self._context
        estimate = context.evaluator.estimate_drop(candidate.model)
        baseline = context.evaluator.get_drop_estimator().baseline
        assert context.splits.selection
        sign = -1 if context.splits.selection.task.higher_is_better else 1
        score = baseline + sign * estimate.drop
        record_round(context, candidate.model, score=score, baseline=baseline, steps=steps)
        return estimate.upper_bound

    def _estimate_int8_drop(self) -> float:
        """Return the part of `max_drop` to reserve for quantization."""
        context = self._context
        if not context.config.quantizes:
            return 0.0
        unpruned = context.deployer.deploy_unpruned()
        drop = context.evaluator.estimate_drop(unpruned).drop if unpruned.int8_layers else 0.0
        return min(max(drop, 0), _CONFIG.max_int8_fraction * self._max_drop)
