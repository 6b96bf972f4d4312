"""Regression, scored by root mean square error."""

import math
from typing import Any, Self

import torch.nn.functional as F
from torch import Tensor

from prunus.data.batch import Batch
from prunus.data.outputs import Model, get_main_output
from prunus.tasks.libraries import get_config_value, has_transformers_head
from prunus.tasks.metrics import COLLAPSE, MetricAccumulator, SquareErrorAccumulator
from prunus.tasks.spec import TaskEvidence, TaskSpec
from prunus.tasks.task import Task


class Regression(Task):
    """Scored by RMSE in the units of the target. A NaN target is a missing label."""

    name = "regression"
    metric_name = "RMSE"
    labelled = has_quality_metric = True
    compares_with_original = is_percentage = False

    def compute_loss(self, output: Any, batch: Batch) -> Tensor:
        values = get_main_output(output)
        targets = batch.target.reshape(values.shape).to(values.dtype)
        is_missing = targets.isnan()
        loss = F.mse_loss(values, targets.where(~is_missing, values.detach()))
        return loss * (targets.numel() / (~is_missing).sum().clamp_min(1).to(loss))

    def compute_predictions(self, model: Model, batch: Batch) -> Any:
        return get_main_output(batch.call_model(model))

    def create_accumulator(self, with_interval: bool) -> MetricAccumulator:
        return _RmseAccumulator()

    def copy_without_labels(self) -> Task:
        return Task()


class _RmseAccumulator(SquareErrorAccumulator):
    """RMSE. With noisy targets even a constant cannot double it, so R² also decides collapse."""

    def __init__(self) -> None:
        super().__init__(lambda ratio: ratio**0.5, math.nan)

    def compute_square_errors(
        self, predictions: Tensor, references: Tensor
    ) -> tuple[Tensor, Tensor]:
        values, targets = (t.reshape(len(predictions), -1) for t in (predictions, references))
        square_errors, _ = super().compute_square_errors(values, targets)
        return square_errors.masked_fill(targets.isinf().any(1), math.inf), targets.isfinite().sum(
            1
        )

    def has_collapsed(self, original: Self) -> bool:
        before, after = (1 - each.compute_unexplained_fraction() for each in (original, self))
        is_measurable = (
            before >= COLLAPSE.min_r_squared and self.compute_sums()[1] >= COLLAPSE.min_target_count
        )
        return bool(is_measurable and after < (1 - COLLAPSE.max_r_squared_fraction) * before)


def _detect_task(evidence: TaskEvidence) -> Task | None:
    target = evidence.first_batch.target
    fits = isinstance(target, Tensor) and target.squeeze().shape == evidence.values.squeeze().shape
    return Regression() if fits else None


REGRESSION = TaskSpec(
    "regression",
    lambda evidence: _detect_task(evidence) if evidence.has_labels else Task(),
    is_declared_by=lambda model: (
        has_transformers_head(model, "Classification")
        and get_config_value(model, "problem_type") == "regression"
    ),
    detect_task=_detect_task,
)
