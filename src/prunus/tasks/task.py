"""The base class of all tasks, which is also the task for outputs of unknown meaning."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from prunus.data.batch import Batch
from prunus.data.outputs import Model, collect_float_tensors, mask_padding
from prunus.errors import PrunusError
from prunus.tasks.losses import (
    compute_random_projection,
    compute_relative_square_error,
    promote_precision,
)
from prunus.tasks.metrics import COLLAPSE, MetricAccumulator, SquareErrorAccumulator

_MAX_VALUES_PER_SAMPLE = 4096


class Task:
    """The losses and the metric of a model.

    The base metric is 100 ‖output − original output‖ / ‖original output‖.
    """

    name = "outputs"
    metric_name = "relative error"
    higher_is_better = False
    is_percentage = True
    # Whether distillation adds `compute_loss`, a function of the output and the labels.
    labelled = False
    # Whether the score measures quality in units that `max_drop` can limit.
    has_quality_metric = False
    # Whether every input token is also a label, as in a language model.
    predicts_text = False
    # Whether the references are the original model's predictions instead of labels.
    compares_with_original = True
    class_names: dict[int, str] | None = None
    # The relative output error that is tolerated from calibration and training in bfloat16.
    autocast_tolerance = 0.015
    # The weight of the output loss relative to the feature loss in distillation.
    output_weight = 0.3
    # Multiplies the drop that is tolerated by default, for a metric that small errors lower.
    tolerance_factor = 1.0

    @property
    def supports_finetuning(self) -> bool:
        """Whether `compute_training_loss` is available."""
        return self.labelled

    def compute_training_loss(
        self, model: nn.Module, batch: Batch, run_model: Callable[[nn.Module, Batch], Any]
    ) -> Tensor:
        """Return the supervised loss of `model` on `batch`. `run_model` returns its output."""
        return self.compute_loss(run_model(model, batch), batch)

    def compute_loss(self, output: Any, batch: Batch) -> Tensor:
        """Return the mean supervised loss of `output` on the labels of `batch`."""
        raise PrunusError(
            'Training on labels needs labels, and a known task or a `loss`. Use recover="distill".'
        )

    def compute_fisher_loss(self, output: Any, batch: Batch, generator: torch.Generator) -> Tensor:
        """Return a loss summed over `batch` whose squared gradient estimates the Fisher matrix."""
        tensors = [mask_padding(promote_precision(t), batch) for t in collect_float_tensors(output)]
        return compute_random_projection(tensors, generator)

    def compute_sensitivity_loss(
        self, output: Any, batch: Batch, generator: torch.Generator
    ) -> Tensor:
        """Return the loss for sensitivity estimates: the Fisher loss, or one of lower variance."""
        return self.compute_fisher_loss(output, batch, generator)

    def compute_distillation_loss(self, output: Any, teacher_output: Any, batch: Batch) -> Tensor:
        """Return the mean distance between `output` and `teacher_output` on `batch`."""
        errors = [
            compute_relative_square_error(
                mask_padding(student, batch), mask_padding(teacher, batch)
            )
            for student, teacher in zip(
                collect_float_tensors(output), collect_float_tensors(teacher_output), strict=False
            )
            if student.shape == teacher.shape and student.numel()
        ]
        return torch.stack(errors).mean()

    def compute_predictions(self, model: Model, batch: Batch) -> Any:
        """Run `model` on `batch`, and return the part of its output that the metric needs."""
        tensors = [
            mask_padding(tensor, batch) for tensor in collect_float_tensors(batch.call_model(model))
        ]
        sample_count = batch.size if all(t.ndim and len(t) == batch.size for t in tensors) else 1
        values = torch.cat([promote_precision(t).reshape(sample_count, -1) for t in tensors], dim=1)
        if values.shape[1] <= _MAX_VALUES_PER_SAMPLE:
            return values
        generator = torch.Generator().manual_seed(0)
        indices = torch.randint(values.shape[1], (_MAX_VALUES_PER_SAMPLE,), generator=generator)
        return values[:, indices]

    def get_references(self, batch: Batch, original_predictions: Any) -> Any:
        """Return the metric's references: `original_predictions`, or the labels of `batch`."""
        return original_predictions if self.compares_with_original else batch.target

    def create_accumulator(self, with_interval: bool) -> MetricAccumulator:
        """Return an empty accumulator. Its jackknife is used only if `with_interval`."""
        return SquareErrorAccumulator()

    def supports_margins(self, batch: Batch) -> bool:
        """Return whether the score on `batch` is the percentage of positive `compute_margins`."""
        return False

    def supports_token_margins(self, batch: Batch) -> bool:
        """Return whether the score on `batch` is an error rate that wrong tokens raise."""
        return False

    def copy_without_labels(self) -> "Task | None":
        """Return this task for unlabelled data, or None if inference does not depend on labels."""
        return None

    def is_near_chance(self, score: float, sample_count: int) -> bool:
        """Return whether an untrained model could reach `score` on `sample_count` samples."""
        return False

    def compute_drop(self, before: float, after: float) -> float:
        """Return how much worse `after` is than `before`: infinity if either is not finite."""
        if not (math.isfinite(before) and math.isfinite(after)):
            return math.inf
        return before - after if self.higher_is_better else after - before

    def get_point_size(self, baseline: float) -> float:
        """Return one point in the metric's units: 1 for a percentage, else 1% of `baseline`."""
        return 1.0 if self.is_percentage else 0.01 * abs(baseline)

    def is_collapsed(self, before: float, after: float) -> bool:
        """Return whether `after` lost over a fifth of the score `before`, or doubled the error."""
        drop = self.compute_drop(before, after)
        if math.isinf(drop):
            return True
        if not self.has_quality_metric:
            return drop >= 100  # The relative error of an all-zero output.
        if self.higher_is_better:
            return drop > COLLAPSE.max_score_fraction * abs(before)
        # An error of zero cannot double, so the limit is a fraction of the percent scale.
        return drop > (abs(before) or 100 * COLLAPSE.max_score_fraction)
