"""The zero norm without approximation (Tencent, Shen et al.)."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, ClassVar

from pydantic import Field

from prunus.config.types import Fraction, PositiveFloat, PositiveFraction
from prunus.config.validation import validate_fields
from prunus.context.context import Context
from prunus.context.record import MAX_DROP_OBSTACLE
from prunus.methods.exact_l0.lagrangian import Lagrangian
from prunus.methods.exact_l0.units import ChannelUnits, WeightUnits, find_channel_budgets
from prunus.methods.interface import ALL_GOALS
from prunus.recovery.checkpoints import CheckSchedule
from prunus.recovery.training import TrainingStep, compute_warmup, train_model
from prunus.search.history import record_scored_round
from prunus.search.training_schedule import TrainingSchedule
from prunus.structure.edits import copy_model
from prunus.structure.pruning import CompressedModel
from prunus.transforms.structured import copy_original

_MULTIPLIER_INTERVAL = 10  # steps
_EVALUATION_COUNT = 20
_LEVELS = (1.0, 0.5, 0.25, 0.125)  # tried in turn while max_drop is exceeded
_TRIAL_SPARSITY = 0.8  # at which learning rates are ranked if no goal sets one

Units = ChannelUnits | WeightUnits


@dataclass(frozen=True)
class ExactL0:
    """Minimize loss + λ‖w‖₀ through an equivalent smooth problem, by an augmented Lagrangian.

    penalty  a fixed λ, which needs no goal: the weights that it leaves nonzero are kept. By default
             λ follows the goal, so that just enough units are kept
    target   score at which training may stop once the goal holds; by default the original's less
             `max_drop`, or less one point
    beta     the initial penalty β, in units of 1 / mean |w|
    growth   the factor by which β grows during training
    share    fraction of the training spent on the Lagrangian. The rest fine-tunes what is kept
    floor    fraction of each group that is always kept
    """

    is_one_shot: ClassVar[bool] = False

    penalty: PositiveFloat | None = None
    target: float | None = None
    beta: PositiveFloat = 1e-3
    growth: Annotated[float, Field(ge=1)] = 1e4
    share: PositiveFraction = 0.7
    floor: Fraction = 0.1

    def __post_init__(self) -> None:
        validate_fields(self)

    def get_supported_goals(self) -> frozenset[str]:
        return ALL_GOALS - {"pattern"}

    def requires_goal(self) -> bool:
        return self.penalty is None

    def compress_model(self, context: Context) -> CompressedModel:
        goals = context.config.goals
        if not goals.to_dict() and self.requires_goal():
            return CompressedModel(context.model)  # the job only quantizes
        compressed, schedule = copy_original(context), TrainingSchedule(context)
        context.record.target_score = self.target
        if self.penalty is not None and not (goals.structural or goals.sparse):
            return self._minimize_penalized_loss(schedule, compressed)
        if goals.prunes_channels:
            structure, budgets = find_channel_budgets(context, self.floor)
            create_channels = partial(ChannelUnits, context, self.floor, structure, budgets)
            fraction = 0.5 if goals.sparsity else 1.0
            compressed = self._search_levels(schedule, compressed, create_channels, fraction)
        if goals.sparsity is not None:
            create_weights = partial(WeightUnits, context.config.keep, goals.sparsity)
            compressed = self._search_levels(schedule, compressed, create_weights, 1.0)
        return compressed

    def _minimize_penalized_loss(
        self, schedule: TrainingSchedule, dense: CompressedModel
    ) -> CompressedModel:
        """Return the minimizer of loss + `penalty` ‖w‖₀, or `dense` if that exceeds `max_drop`."""
        context = schedule.context
        units = WeightUnits(context.config.keep, None, copy_original(context), 1.0)
        # Fine-tuning preserves zeros only under a sparsity goal, whose value it does not read.
        goals = replace(context.config.goals, sparsity=_TRIAL_SPARSITY)
        schedule.context = replace(context, config=replace(context.config, goals=goals))
        trial = WeightUnits(context.config.keep, _TRIAL_SPARSITY, dense, 1.0).project_model()
        result = self._solve_level(schedule, units, 1.0, trial)
        if not context.evaluator.exceeds_max_drop(result.model):
            return result
        note = f"The solution for penalty={self.penalty:g} exceeded max_drop and was reverted."
        context.record.add_note(note, MAX_DROP_OBSTACLE)
        return dense

    def _search_levels(
        self,
        schedule: TrainingSchedule,
        start: CompressedModel,
        create_units: Callable[[CompressedModel, float], Units],
        fraction: float,
    ) -> CompressedModel:
        """Return the solution at the goal or, if that exceeds `max_drop`, at a lower level."""
        context = schedule.context
        for level in _LEVELS:
            units = create_units(CompressedModel(copy_model(start.model), start.kept), level)
            if not len(units.compute_magnitudes()):
                context.record.add_note("The model has no prunable group.")
                return start
            can_retry = context.config.goals.max_drop is not None and level != _LEVELS[-1]
            level_fraction = fraction / 2 if can_retry else fraction
            result = self._solve_level(schedule, units, level_fraction, units.project_model())
            if not context.evaluator.exceeds_max_drop(result.model):
                return result
            context.record.obstacle = MAX_DROP_OBSTACLE
        context.record.add_note("Every solution exceeded max_drop and was reverted.")
        return start

    def _solve_level(
        self, schedule: TrainingSchedule, units: Units, fraction: float, trial: CompressedModel
    ) -> CompressedModel:
        """Train the Lagrangian over `units`, project onto any goal, and fine-tune.

        The dense model has nothing to learn, so learning rates are ranked on the pruned `trial`.
        """
        context, model = schedule.context, units.compressed.model
        tuning_steps = schedule.tune_learning_rate(trial, units.get_masks(trial))
        # The gradient of a block's norm gives each of its entries 1 / √size of it.
        beta = self.beta * units.mean_size**0.5
        lagrangian = Lagrangian(units.compute_magnitudes(), beta, self.growth, self.penalty)
        baseline, evaluation = context.evaluator.get_scorer().baseline, CheckSchedule(1)
        allowed_drop = context.evaluator.compute_allowed_drop(baseline, self.target)

        def after_step(step: TrainingStep) -> bool:
            units.update_scales(step.updater)
            magnitudes = units.compute_magnitudes()
            find_threshold = partial(units.find_threshold, progress=step.progress)
            gradient = lagrangian.compute_gradient(magnitudes, find_threshold, step.progress)
            magnitudes = units.apply_soft_threshold(magnitudes, gradient, step.updater)
            if step.update_count % _MULTIPLIER_INTERVAL == 0:
                lagrangian.update_multiplier(magnitudes)
            if step.progress * _EVALUATION_COUNT < evaluation.due:
                return False
            evaluation.due = int(step.progress * _EVALUATION_COUNT) + 1
            units.update_selection()
            return units.meets_goal() and schedule.compute_loss_and_drop(model)[1] <= allowed_drop

        steps = train_model(
            model,
            replace(schedule.build_training_config(units.compressed, {}), train_batch_norm=True),
            schedule.compute_limit(self.share * fraction if schedule.enabled else fraction),
            schedule=compute_warmup,
            after_step=after_step,
            checkpointables=(lagrangian, units, evaluation),
        )
        schedule.step_count += steps
        record_scored_round(context, model, tuning_steps + steps)
        zero_fraction = float((units.compute_magnitudes() == 0).float().mean())
        stage = "Before the final projection" if units.has_goal else "With no projection"
        context.record.add_note(
            f"{stage}, {zero_fraction:.1%} of the {units.name} were exactly zero."
        )
        result = units.project_model()
        schedule.run_round(result, fraction)
        return result
