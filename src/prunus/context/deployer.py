"""The job's models in the requested runtime and precision."""

import copy
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

from torch import nn

from prunus.config.compression import CompressionConfig
from prunus.context.evaluator import Evaluator
from prunus.context.record import RunRecord
from prunus.context.splits import DataSplits
from prunus.context.time_budget import TimeBudget
from prunus.context.weight_only import WeightOnlyDeployer
from prunus.data.batch import take_samples
from prunus.errors import PrunusError
from prunus.execution.journal import sync_clock
from prunus.execution.progress import track_stage
from prunus.measure.drop_estimate import DropEstimator
from prunus.quantization.bit_allocation import DEFAULT_BITS
from prunus.runtimes.deployed import DeployedModel
from prunus.runtimes.interface import ExportedModel, Runtime
from prunus.runtimes.mixed_precision import (
    AccuracyCheck,
    deploy_trial,
    find_fastest,
    select_precision,
)
from prunus.structure.edits import copy_model
from prunus.structure.pruning import CompressedModel
from prunus.tasks.task import Task

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _DeploymentConfig:
    # Fractions of the remaining time.
    initial_int8_reservation: float = 0.2  # until the original's quantization has been timed
    max_reservation: float = 0.4
    unpruned_time_fraction: float = 0.45
    default_relative_drop: float = 0.01  # of the score, which int8 may lose without max_drop


_CONFIG = _DeploymentConfig()


@dataclass(frozen=True, eq=False)
class OriginalExport:
    """The original in `runtime`, how long that export took, and its int8 calibration size."""

    runtime: Runtime
    exported: ExportedModel
    seconds: float
    sample_count: int


class Deployment(NamedTuple):
    """A finished model, what it was made from, and the original in the same runtime."""

    deployed: DeployedModel
    compressed: CompressedModel
    original: DeployedModel


class Deployer:
    """Exports and quantizes models, and reserves the time for the result's deployment.

    Trials use the runtime of the first of `exports`, and the result the fastest of them.
    """

    def __init__(
        self,
        exports: Sequence[OriginalExport],
        config: CompressionConfig,
        task: Task,
        splits: DataSplits,
        evaluator: Evaluator,
        time_budget: TimeBudget,
        record: RunRecord,
    ) -> None:
        self._exports, self._config, self._task, self._splits = exports, config, task, splits
        self._evaluator, self._time_budget, self._record = evaluator, time_budget, record
        # A model and its int4 deployment, whose weights another runtime reuses.
        self._last_weights: tuple[nn.Module | None, DeployedModel | None] = None, None
        self.trial_bits = DEFAULT_BITS  # per weight, in a trial with int4
        self.runtime, self.original = exports[0].runtime, exports[0].exported.float_model
        self.unpruned: DeployedModel | None = None  # set by `deploy_unpruned`
        int8_seconds = config.quantizes * _CONFIG.initial_int8_reservation * config.time_budget
        time_budget.reserve_seconds(sum(export.seconds for export in exports) + int8_seconds)

    @cached_property
    def precision(self) -> str:
        """The job's precision. "auto" becomes "int8" or "int4" if a `size` goal calls for it."""
        precision, goals = self._config.precision or "original", self._config.goals
        exported = self._exports[0].exported
        if precision != "auto":
            return precision
        # A standard checkpoint has no format for the int8 layers of PyTorch.
        allows_int8 = not (self._config.uniform and self.runtime.is_eager)
        if goals.size is None or exported.float_model.size_bytes <= goals.size:
            return "auto" if allows_int8 else "original"
        if allows_int8 and (
            not self.original_weights.quantizer.is_mostly_linear
            or deploy_trial(exported, precision="int8").size_bytes <= goals.size
        ):
            return "int8"
        return "int4"

    @cached_property
    def original_weights(self) -> WeightOnlyDeployer:
        """The weight-only quantization of the original, in the runtime of the trials."""
        return self._create_weight_only(self._exports[0].exported, None)

    def deploy_unpruned(self) -> DeployedModel:
        """Return the original at the job's precision, which pruned models are compared with."""
        if self.unpruned is None:
            start, budget, export = sync_clock(), self._time_budget, self._exports[0]
            seconds = _CONFIG.unpruned_time_fraction * budget.sync_remaining_seconds()
            self.unpruned = self._quantize_model(export.exported, None, seconds)
            # The result's deployment will take about as long as this one, in each runtime.
            expected_seconds = len(self._exports) * (sync_clock() - start + export.seconds)
            max_seconds = _CONFIG.max_reservation * budget.sync_remaining_seconds()
            budget.reserve_seconds(min(expected_seconds, max_seconds))
        return self.unpruned

    def deploy_trial(self, compressed: CompressedModel) -> DeployedModel:
        """Return `compressed` deployed only well enough to measure its latency and size."""
        exported = self._exports[0].exported
        if compressed.model is not exported.source.model:
            exported = self._export_model(compressed, self._exports[0], sample_count=2)
        if self.precision == "int4":
            weights = self._create_weight_only(exported, compressed.quantized_modules)
            return weights.deploy_trial(self.trial_bits)
        return deploy_trial(
            exported,
            precision=self.precision,
            int8_modules=compressed.quantized_modules,
            reference=self.unpruned,
        )

    def deploy_result(self, compressed: CompressedModel) -> Deployment:
        """Return the fastest deployment of `compressed`.

        That is one of the original if speed is the only goal and pruning did not gain any.
        """
        self._time_budget.reserve_seconds(0)
        candidates = [self._deploy_in(self._exports[0], compressed)]
        for export in self._exports[1:]:
            try:
                if not self._time_budget.sync_expires_within(export.seconds):
                    candidates.append(self._deploy_in(export, compressed))
            except PrunusError as error:
                logger.info("The runtime %s is left out: %s", export.runtime.name, error)
        original = self._exports[0].exported.source.model
        goal_names = self._config.goals.to_dict().keys()
        wants_only_speed = goal_names and goal_names <= {"max_drop", "speedup"}
        if self.unpruned and wants_only_speed and compressed.model is not original:
            candidates.append(Deployment(self.unpruned, CompressedModel(original), self.original))
        deployed_models = [candidate.deployed for candidate in candidates]
        best = candidates[find_fastest(deployed_models, self._splits.example, self._config.threads)]
        if best.compressed is not compressed:
            self._record.add_note("No pruned model ran faster than the unpruned one.")
        if best.compressed.model is not original:
            return best
        # The original shares its weights with the user's model, and a result must not.
        deployed = copy.copy(best.deployed)
        deployed.model = copy_model(deployed.model)
        return Deployment(deployed, CompressedModel(deployed.model), best.original)

    def _deploy_in(self, export: OriginalExport, compressed: CompressedModel) -> Deployment:
        is_unpruned = compressed.model is export.exported.source.model
        if is_unpruned and export is self._exports[0] and self.unpruned:
            return Deployment(self.unpruned, compressed, self.original)
        exported = export.exported
        if not is_unpruned:
            exported = self._export_model(compressed, export, export.sample_count)
        seconds = self._time_budget.sync_remaining_seconds()
        deployed = self._quantize_model(exported, compressed.quantized_modules, seconds)
        return Deployment(deployed, compressed, export.exported.float_model)

    @track_stage("Exporting")
    def _export_model(
        self, compressed: CompressedModel, original: OriginalExport, sample_count: int
    ) -> ExportedModel:
        return original.runtime.export_model(
            compressed.model.eval(),
            self._splits.example,
            self._splits.train,
            self._config.threads,
            sample_count=sample_count,
            reference=original.exported,
        )

    def _create_weight_only(
        self, exported: ExportedModel, modules: list[str] | None
    ) -> WeightOnlyDeployer:
        return WeightOnlyDeployer(
            exported, modules, self._config, self._task, self._splits.train, self._time_budget
        )

    @track_stage("Quantizing")
    def _quantize_model(
        self, exported: ExportedModel, modules: list[str] | None, seconds: float
    ) -> DeployedModel:
        if self.precision == "int4":
            is_original = exported is self._exports[0].exported and modules is None
            weights = (
                self.original_weights
                if is_original
                else self._create_weight_only(exported, modules)
            )
            source, earlier = self._last_weights
            earlier = earlier if source is exported.source.model else None
            deployed = weights.select_model(self._build_accuracy_check(exported), seconds, earlier)
            self._last_weights = exported.source.model, deployed
            return deployed
        is_trial_runtime = exported.float_model.runtime == self.runtime.name
        return select_precision(
            exported,
            self._task,
            self._build_accuracy_check(exported),
            precision=self.precision,
            int8_modules=modules,
            reference=self.unpruned if is_trial_runtime else None,
            deadline=sync_clock() + seconds,
        )

    def _build_accuracy_check(self, exported: ExportedModel) -> AccuracyCheck:
        if self._config.goals.max_drop is not None:
            exceeds_max_drop = self._evaluator.exceeds_max_drop
            return AccuracyCheck(lambda model: not exceeds_max_drop(model), is_required=True)

        @cache
        def get_estimator() -> DropEstimator:
            # int8 is not fitted to labels, so training samples may fill up the holdout split.
            holdout, train = self._splits.holdout, self._splits.train
            sample_count = max(self._exports[0].sample_count, sum(batch.size for batch in holdout))
            batches = take_samples([*holdout, *train], sample_count)
            return DropEstimator(self._task, exported.float_model, batches, limit=1.0)

        def keeps_score(deployed: DeployedModel) -> bool:
            estimate = get_estimator()(deployed)
            relative_drop = _CONFIG.default_relative_drop * self._task.tolerance_factor
            allowed = relative_drop * abs(get_estimator().baseline)
            is_within = estimate.drop <= allowed + min(estimate.standard_error, allowed)
            return is_within and not estimate.has_lost_class

        return AccuracyCheck(keeps_score)
