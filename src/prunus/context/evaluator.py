"""Scores of candidate models on the held-out samples."""

from torch import nn

from prunus.calibration.autocast import NO_AUTOCAST, AutocastConfig, AutocastModel
from prunus.context.splits import DataSplits
from prunus.data.outputs import Model
from prunus.measure.drop_estimate import DropEstimate, DropEstimator
from prunus.measure.score import Scorer
from prunus.runtimes.deployed import DeployedModel
from prunus.tasks.task import Task


class Evaluator:
    """Compares candidates with `original`, which is scored on first use.

    `max_drop` is measured against `deployed_original`, the original in the job's runtime. If
    deployed models have another device or dtype, `deployed_evaluator` estimates their drops.
    """

    def __init__(
        self,
        task: Task,
        original: nn.Module,
        deployed_original: Model,
        splits: DataSplits,
        autocast: AutocastConfig,
        max_drop: float | None,
    ) -> None:
        self._task, self._original, self._deployed_original = task, original, deployed_original
        self._splits, self._autocast, self._max_drop = splits, autocast, max_drop
        self._scorer: Scorer | None = None
        self._drop_estimator: DropEstimator | None = None
        self.deployed_evaluator: Evaluator | None = None

    def apply_autocast(self, model: nn.Module) -> nn.Module:
        """Return a module that runs `model` in the number format that the job trains in."""
        return model if self._autocast == NO_AUTOCAST else AutocastModel(model, self._autocast)

    def get_scorer(self) -> Scorer:
        """Return the scorer of the holdout split. Its baseline is the original under autocast."""
        if self._scorer is None:
            original = self.apply_autocast(self._original)
            self._scorer = Scorer(self._task, original, self._splits.holdout)
        return self._scorer

    def compute_score(self, model: nn.Module) -> float:
        """Return the score of `model` on the holdout split, under autocast."""
        return self.get_scorer().compute_score(self.apply_autocast(model))

    def get_drop_estimator(self) -> DropEstimator:
        """Return the estimator that `max_drop` is checked with."""
        if self._drop_estimator is None:
            selection = self._splits.selection
            assert selection and self._max_drop is not None
            self._drop_estimator = DropEstimator(
                selection.task,
                self._deployed_original,
                selection.batches,
                self._max_drop,
                bounds_observed_drop=selection.is_reported,
            )
        return self._drop_estimator

    def estimate_drop(self, model: Model) -> DropEstimate:
        """Return the expected drop of `model` on the selection split."""
        if self.deployed_evaluator and isinstance(model, DeployedModel):
            return self.deployed_evaluator.estimate_drop(model)
        return self.get_drop_estimator()(model)

    def exceeds_max_drop(self, model: Model) -> bool:
        """Return whether the estimated drop of `model`, plus its margin, is over `max_drop`."""
        limit = self._max_drop
        return limit is not None and self.estimate_drop(model).upper_bound > limit

    def compute_allowed_drop(self, baseline: float, target: float | None) -> float:
        """Return the drop from `baseline` that `target` and `max_drop` allow, or else one point."""
        drops = [] if target is None else [self._task.compute_drop(baseline, target)]
        if self._max_drop is not None:
            drops.append(self._max_drop)
        return min(drops, default=self._task.get_point_size(baseline))
