"""A task whose loss or metric is supplied by the user."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from prunus.data.batch import Batch
from prunus.data.outputs import Model, get_main_output, get_output_field
from prunus.data.streams import concatenate_leaves
from prunus.errors import PrunusError, summarize_error
from prunus.tasks.metrics import DatasetAccumulator, MetricAccumulator
from prunus.tasks.task import Task


class CustomTask(Task):
    """The task `base`, with `loss(output, target)`, `metric` or both replacing its own."""

    def __init__(self, base: Task, loss: Callable[[Any, Any], Tensor] | None, metric: Any) -> None:
        self.base, self.custom_loss, self.custom_metric = base, loss, metric
        self.name = base.name
        self.class_names = base.class_names
        self.autocast_tolerance = base.autocast_tolerance
        self.output_weight = base.output_weight
        self.predicts_text = base.predicts_text
        self.labelled = base.labelled or loss is not None
        self.has_quality_metric = base.has_quality_metric or metric is not None
        self.compares_with_original = base.compares_with_original and metric is None
        self.metric_name = base.metric_name
        self.higher_is_better = base.higher_is_better
        self.is_percentage = base.is_percentage
        self.tolerance_factor = base.tolerance_factor if metric is None else 1.0
        if metric is not None:
            self._empty_metric = _create_empty_metric(metric)
            self._scale = getattr(metric, "scale", 100 if _has_unit_range(metric) else 1)
            self.metric_name = getattr(metric, "__name__", type(metric).__name__)
            self.higher_is_better = metric.higher_is_better
            self.is_percentage = self._scale == 100

    @property
    def supports_finetuning(self) -> bool:
        return self.labelled or self.base.supports_finetuning

    def compute_training_loss(
        self, model: nn.Module, batch: Batch, run_model: Callable[[nn.Module, Batch], Any]
    ) -> Tensor:
        if self.custom_loss is None:
            return self.base.compute_training_loss(model, batch, run_model)
        return super().compute_training_loss(model, batch, run_model)

    def compute_loss(self, output: Any, batch: Batch) -> Tensor:
        if self.custom_loss is None:
            return self.base.compute_loss(output, batch)
        try:
            return self.custom_loss(_adapt_output(output, self.custom_loss), batch.target).mean()
        except Exception as error:
            raise PrunusError(f"loss(output, target) failed: {summarize_error(error)}") from error

    def compute_fisher_loss(self, output: Any, batch: Batch, generator: torch.Generator) -> Tensor:
        return self.base.compute_fisher_loss(output, batch, generator)

    def compute_sensitivity_loss(
        self, output: Any, batch: Batch, generator: torch.Generator
    ) -> Tensor:
        return self.base.compute_sensitivity_loss(output, batch, generator)

    def compute_distillation_loss(self, output: Any, teacher_output: Any, batch: Batch) -> Tensor:
        return self.base.compute_distillation_loss(output, teacher_output, batch)

    def compute_predictions(self, model: Model, batch: Batch) -> Any:
        if self.custom_metric is None:
            return self.base.compute_predictions(model, batch)
        return _adapt_output(batch.call_model(model), self.custom_metric)

    def get_references(self, batch: Batch, original_predictions: Any) -> Any:
        if self.custom_metric is None:
            return self.base.get_references(batch, original_predictions)
        return batch.target

    def create_accumulator(self, with_interval: bool) -> MetricAccumulator:
        if self.custom_metric is None:
            return self.base.create_accumulator(with_interval)
        return DatasetAccumulator(self._empty_metric, self._scale_score, with_interval)

    def copy_without_labels(self) -> Task | None:
        base = self.base.copy_without_labels()
        return base and CustomTask(base, self.custom_loss, self.custom_metric)

    def is_near_chance(self, score: float, sample_count: int) -> bool:
        return self.custom_metric is None and self.base.is_near_chance(score, sample_count)

    def _scale_score(self, value: Any) -> float:
        try:
            return self._scale * float(value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise PrunusError(f"The metric {self.metric_name} must return one number.") from error


class _FunctionMetric:
    """Adapts a `function` of all outputs and all targets to `update` and `compute`."""

    def __init__(self, function: Callable[[Any, Any], Any]) -> None:
        self.function = function
        self.batches: list[tuple[Any, Any]] = []

    def update(self, output: Any, target: Any) -> None:
        self.batches.append((output, target))

    def compute(self) -> Any:
        return self.function(*tree_map(concatenate_leaves, *self.batches))


def _create_empty_metric(metric: Any) -> Any:
    """Return a copy of `metric` on the CPU, with `update` and `compute` and without state."""
    if not isinstance(getattr(metric, "higher_is_better", None), bool):
        raise PrunusError(
            "metric.higher_is_better must be True or False. Set it, or pass a torchmetrics object."
        )
    if not hasattr(metric, "update"):
        return _FunctionMetric(metric)
    metric = copy.deepcopy(metric)
    if hasattr(metric, "reset"):
        metric.reset()
    return metric.cpu() if isinstance(metric, nn.Module) else metric


def _has_unit_range(metric: Any) -> bool:
    # torchmetrics declares the range of each metric in these attributes.
    bounds = getattr(metric, "plot_lower_bound", None), getattr(metric, "plot_upper_bound", None)
    return bounds == (0, 1)


def _adapt_output(output: Any, function: Any) -> Any:
    """Return the logits for a torch or torchmetrics `function`, and all of `output` otherwise."""
    module_name = getattr(function, "__module__", "") or ""
    takes_logits = module_name.startswith(("torch.", "torchmetrics."))
    return (
        get_main_output(output)
        if takes_logits and get_output_field(output, "logits") is not None
        else output
    )
