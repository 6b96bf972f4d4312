"""Construction of the `Context` that a method receives."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache, partial

from torch import nn

from prunus.allocation.latency_predictor import LatencyPredictor, SavedLatencyTable
from prunus.allocation.limits import CostLimits
from prunus.calibration.autocast import NO_AUTOCAST, AutocastConfig, select_autocast_config
from prunus.config.compression import CompressionConfig
from prunus.config.goals import Goals
from prunus.context.context import Context
from prunus.context.deployer import Deployer, OriginalExport
from prunus.context.evaluator import Evaluator
from prunus.context.record import RunRecord
from prunus.context.splits import DataSplits
from prunus.context.time_budget import TimeBudget
from prunus.data.batch import Batch, take_samples
from prunus.data.reading import MAX_HOLDOUT_SAMPLES
from prunus.execution import ranks
from prunus.measure.macs import count_macs
from prunus.measure.size import compute_weight_bytes
from prunus.pipeline.conversion import ConvertedBatches, ConvertingDeployer, Placement
from prunus.pipeline.generated_samples import add_generated_samples
from prunus.pipeline.inputs import PreparedInputs
from prunus.pipeline.runtime_selection import export_original
from prunus.pipeline.teacher import match_feature_channels
from prunus.recovery.augment import select_augmentation
from prunus.structure.analysis import analyze_model
from prunus.structure.edits import copy_model
from prunus.structure.model_structure import Structure
from prunus.structure.pruning import KeptIndices


@dataclass(frozen=True)
class _SplitSizeConfig:
    """The fraction of the time budget that one pass over a split may take, and its bounds."""

    holdout_time_fraction: float = 0.015  # a job makes about ten passes
    max_drop_time_fraction: float = 0.04
    min_holdout_count: int = 8


_CONFIG = _SplitSizeConfig()


@dataclass(eq=False)
class References:
    """What a job's measurements refer to, where that is not `PreparedInputs.model`."""

    teacher: nn.Module | None = None  # with the device and dtype of that model
    # The model, only if the result has another device or dtype, and the teacher in the result's.
    deployed_model: nn.Module | None = None
    deployed_teacher: nn.Module | None = None
    latency_table: SavedLatencyTable | None = None


def create_context(inputs: PreparedInputs, spent_seconds: float = 0.0) -> Context:
    """Return the context of one job without references. `spent_seconds` have passed already."""
    factory = ContextFactory(inputs, References(), spent_seconds)
    return factory.create_context(factory.config)


class ContextFactory:
    """Exports the original and sizes the splits once, for any number of contexts.

    The first context continues the time budget, of which `spent_seconds` have passed already.
    """

    def __init__(
        self, inputs: PreparedInputs, references: References, spent_seconds: float
    ) -> None:
        self._inputs, self._references = inputs, references
        config, model, task = inputs.config, inputs.model, inputs.task
        self._teacher = model if references.teacher is None else references.teacher
        self._time_budget = time_budget = self._create_time_budget(config, spent_seconds)
        inputs = add_generated_samples(replace(inputs, model=self._teacher), time_budget)
        self._inputs = inputs = replace(inputs, model=model)
        train, example = inputs.splits.train, inputs.splits.example
        deployed_model = model if references.deployed_model is None else references.deployed_model
        self._placement = None if deployed_model is model else Placement.from_model(deployed_model)
        splits = self._convert_splits(inputs.splits)
        self._exports = export_original(deployed_model, splits, config, time_budget)
        self.config = config = replace(config, runtime=self._exports[0].runtime.name)
        self._teacher_export, self._teacher_kept = self._exports[0], KeptIndices()
        if references.deployed_teacher is not None:
            self._exports = self._exports[:1]
            (self._teacher_export,) = export_original(
                references.deployed_teacher, splits, config, time_budget
            )
            self._teacher_kept = ranks.run_on_rank_zero(
                partial(match_feature_channels, self._teacher, model, train)
            )
        batch_macs = count_macs(model, example) * train[0].size / example.size
        self._autocast = ranks.run_on_rank_zero(
            partial(select_autocast_config, model, example, batch_macs, task.autocast_tolerance)
        )
        self._get_augmentation = cache(
            partial(select_augmentation, task, self._teacher, train, config.seed)
        )
        self._splits = _resize_splits(inputs.splits, time_budget, self._autocast)
        self._deployed_splits = self._convert_splits(self._splits)
        self.predictor: LatencyPredictor | None = None
        if references.latency_table:
            self.predictor = LatencyPredictor(
                references.latency_table, self._teacher, self._analyze_model
            )
        self._previous: Context | None = None

    @property
    def original_bytes(self) -> int:
        """The size of the deployed original."""
        return self._teacher_export.exported.float_model.size_bytes

    @property
    def scored_batches(self) -> Iterable[Batch]:
        """The batches that the report is scored on, as the deployed models take them."""
        batches = self._inputs.scored_batches
        return ConvertedBatches(batches, self._placement) if self._placement else batches

    def get_export(self, runtime: str) -> OriginalExport:
        """Return the export of the model to `runtime`, which must be one that may serve it."""
        return next(export for export in self._exports if export.runtime.name == runtime)

    def create_context(self, config: CompressionConfig) -> Context:
        """Return a context for `config`, which reuses what the previous one has computed.

        `config` may differ from `self.config` in its goals, budget, recovery and precision.
        """
        inputs, previous, goals = self._inputs, self._previous, config.goals
        time_budget = self._create_time_budget(config) if previous else self._time_budget
        record = RunRecord(list(inputs.notes), pins=previous.record.pins if previous else None)
        if previous and previous.config.goals.max_drop == goals.max_drop:
            evaluator = previous.evaluator
        else:
            evaluator = self._create_evaluator(goals.max_drop)
        arguments = (
            self._exports,
            config,
            inputs.task,
            self._deployed_splits,
            evaluator.deployed_evaluator or evaluator,
            time_budget,
            record,
        )
        target = self._references.deployed_model
        deployer = (
            Deployer(*arguments)
            if target is None
            else ConvertingDeployer(inputs.model, target, *arguments)
        )
        deployer.original = self._teacher_export.exported.float_model
        if previous and _get_quantization_key(previous.config) == _get_quantization_key(config):
            deployer.unpruned = previous.deployer.unpruned
        self._previous = Context(
            config=config,
            model=inputs.model,
            task=inputs.task,
            splits=self._splits,
            limits=CostLimits(self._convert_goals(goals), self._teacher, self._splits.example),
            autocast=self._autocast,
            get_augmentation=self._get_augmentation,
            time_budget=time_budget,
            evaluator=evaluator,
            deployer=deployer,
            record=record,
            teacher=self._teacher,
            teacher_kept=self._teacher_kept,
            deployed_example=self._deployed_splits.example,
            latency_predictor=self.predictor,
            shared_state=previous.shared_state if previous else {},
        )
        return self._previous

    def _analyze_model(self, model: nn.Module) -> Structure:
        splits, copy = self._inputs.splits, copy_model(model, share_weights=True)
        return analyze_model(copy, splits.train, splits.example, self.config.keep)

    def _create_time_budget(
        self, config: CompressionConfig, spent_seconds: float = 0
    ) -> TimeBudget:
        return TimeBudget(
            config.time_budget,
            self._inputs.model,
            self._inputs.splits.train,
            binding=config.steps is None,
            spent_seconds=spent_seconds,
        )

    def _create_evaluator(self, max_drop: float | None) -> Evaluator:
        task, deployed = self._inputs.task, self._teacher_export.exported.float_model
        teacher, splits, autocast = self._teacher, self._splits, self._autocast
        if self._placement is None:
            return Evaluator(task, teacher, deployed, splits, autocast, max_drop)
        evaluator = Evaluator(task, teacher, teacher, splits, autocast, max_drop)
        evaluator.deployed_evaluator = Evaluator(
            task, deployed.model, deployed, self._deployed_splits, NO_AUTOCAST, max_drop
        )
        return evaluator

    def _convert_splits(self, splits: DataSplits) -> DataSplits:
        return self._placement.convert_splits(splits) if self._placement else splits

    def _convert_goals(self, goals: Goals) -> Goals:
        """Return `goals` with `size` in the bytes of the dtype that the job computes in."""
        model, target = self._inputs.model, self._references.deployed_model
        if goals.size is None or target is None or not self._exports[0].runtime.is_eager:
            return goals
        dtype, target_dtype = (Placement.from_model(each).dtype for each in (model, target))
        excess = (
            (compute_weight_bytes(target) - goals.size) * dtype.itemsize / target_dtype.itemsize
        )
        return replace(goals, size=max(int(compute_weight_bytes(model) - excess), 1))


def _get_quantization_key(config: CompressionConfig) -> tuple[object, ...]:
    """Return the fields of `config` that the quantization of the unpruned model depends on."""
    return config.precision, config.goals.max_drop, config.goals.size


def _resize_splits(
    splits: DataSplits, time_budget: TimeBudget, autocast: AutocastConfig
) -> DataSplits:
    """Return `splits` with no more held-out samples than the time budget allows."""

    def take_affordable(batches: list[Batch], fraction: float, mode: AutocastConfig) -> list[Batch]:
        count = time_budget.estimate_sample_count(fraction, mode)
        return take_samples(batches, max(_CONFIG.min_holdout_count, count))

    train, selection = splits.train, splits.selection
    holdout = take_samples(splits.holdout, MAX_HOLDOUT_SAMPLES)
    holdout = take_affordable(holdout, _CONFIG.holdout_time_fraction, autocast)
    if selection:
        batches = take_affordable(selection.batches, _CONFIG.max_drop_time_fraction, NO_AUTOCAST)
        selection = replace(selection, batches=batches)
        used = {*map(id, train), *map(id, holdout), *map(id, batches)}
        train = train + [batch for batch in splits.holdout if id(batch) not in used]
    return DataSplits(train, holdout, splits.example, selection)
