"""Classification of samples or tokens, with one class each or with independent binary labels."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from prunus.data.batch import Batch
from prunus.data.decoding import IGNORE_INDEX
from prunus.data.outputs import Model, collect_float_tensors, find_padding_mask, get_main_output
from prunus.tasks.categorical import MIN_LOGIT, CategoricalTask
from prunus.tasks.class_metrics import AccuracyAccumulator, F1Accumulator
from prunus.tasks.labels import LabelEncoding
from prunus.tasks.metrics import MetricAccumulator
from prunus.tasks.task import Task


@dataclass(frozen=True)
class ChanceConfig:
    """The thresholds below which a score is indistinguishable from random guessing."""

    min_sample_count: int = 30
    standard_errors: float = 2.5
    max_excess_fraction: float = 0.2  # of the range between chance and 100%
    max_overlap_score: float = 1.0  # for F1 and mIoU, in percent


CHANCE = ChanceConfig()


class Classification(CategoricalTask):
    """Scored by accuracy or, without labels, by agreement with the original model.

    `axis` is the class axis of the output. With `axis=None`, each output is a binary decision.
    `outputs_probabilities` is true if the model ends with a softmax or a sigmoid.
    """

    name = "classification"
    metric_name = "accuracy"
    # False when the classes are a vocabulary, whose rare tokens any compression loses.
    tracks_classes = True
    # The index of the logits among the output's floating-point tensors, if they are not the first.
    output_index = 0

    def __init__(
        self,
        class_count: int,
        labelled: bool,
        axis: int | None = -1,
        outputs_probabilities: bool = False,
        encoding: LabelEncoding | None = None,
    ) -> None:
        super().__init__(self.metric_name, labelled)
        self.class_count, self.axis = class_count, axis
        self.outputs_probabilities = outputs_probabilities
        self.encoding = encoding or LabelEncoding()

    def extract_logits(self, output: Any) -> Tensor:
        if self.output_index:
            output = collect_float_tensors(output)[self.output_index]
        values = get_main_output(output)
        if self.axis is None:
            values = values.logit(eps=1e-6) if self.outputs_probabilities else values
            return torch.stack([torch.zeros_like(values), values], dim=-1)
        values = values.clamp_min(1e-12).log() if self.outputs_probabilities else values
        return values.movedim(self.axis, -1)

    def extract_labels(self, batch: Batch) -> Tensor:
        labels = self.encoding.convert_labels(
            super().extract_labels(batch), self.class_count, self.axis
        )
        is_per_token = labels.ndim == 2 and labels.shape[1] > 1 and self.axis is not None
        mask = find_padding_mask(labels.shape, batch) if is_per_token else None
        return labels if mask is None else labels.where(mask.to(labels.device), IGNORE_INDEX)

    def get_token_mask(self, logits: Tensor, batch: Batch) -> Tensor | None:
        return None if self.axis is None else super().get_token_mask(logits, batch)

    def compute_loss(self, output: Any, batch: Batch) -> Tensor:
        if not (self.labelled and self.encoding.is_soft):
            return super().compute_loss(output, batch)
        labels = self.extract_labels(batch)
        log_probabilities = self.align_logits(output, labels).flatten(0, -2).log_softmax(-1)
        targets = batch.target.to(log_probabilities)
        if self.axis is None:
            targets = torch.stack([1 - targets, targets], dim=-1)
        targets = targets.movedim(self.axis or -1, -1).flatten(0, -2)
        is_valid = labels.flatten() >= 0
        total = -(targets[is_valid] * log_probabilities[is_valid].clamp_min(MIN_LOGIT)).sum()
        return total / is_valid.sum().clamp_min(1)

    def compute_predictions(self, model: Model, batch: Batch) -> Any:
        output = batch.call_model(model)
        if self.labelled:
            logits = self.align_logits(output, self.extract_labels(batch))
        else:
            logits = self.extract_logits(output)
        max_logits, classes = logits.max(-1)
        classes = classes.masked_fill(max_logits.isnan(), IGNORE_INDEX)
        mask = self.get_token_mask(logits, batch)
        return classes if mask is None else classes.where(mask, IGNORE_INDEX)

    def get_references(self, batch: Batch, original_predictions: Any) -> Any:
        return original_predictions if self.compares_with_original else self.extract_labels(batch)

    def create_accumulator(self, with_interval: bool) -> MetricAccumulator:
        return AccuracyAccumulator(self.tracks_classes)

    def supports_margins(self, batch: Batch) -> bool:
        return self.labelled and self.extract_labels(batch).numel() == batch.size

    def copy_without_labels(self) -> Task:
        task = copy.copy(self)
        task._remove_labels()
        return task

    def is_near_chance(self, score: float, sample_count: int) -> bool:
        if sample_count < CHANCE.min_sample_count:
            return False
        chance = 1 / self.class_count
        standard_error = (chance * (1 - chance) / sample_count) ** 0.5
        noise = CHANCE.standard_errors * standard_error + 1 / sample_count
        return score / 100 <= chance + min(noise, CHANCE.max_excess_fraction * (1 - chance))

    def _remove_labels(self) -> None:
        super()._remove_labels()
        self.metric_name = "agreement"


class OverlapClassification(Classification):
    """A classification whose metric is an overlap ratio, such as F1 or IoU, instead of accuracy."""

    def supports_margins(self, batch: Batch) -> bool:
        return False

    def is_near_chance(self, score: float, sample_count: int) -> bool:
        return sample_count >= CHANCE.min_sample_count and score < CHANCE.max_overlap_score

    def _remove_labels(self) -> None:
        CategoricalTask._remove_labels(self)


class MultiLabelClassification(OverlapClassification):
    """Independent binary labels, scored by micro-averaged F1 at a probability of 0.5."""

    name = "multi-label"
    metric_name = "F1"

    def create_accumulator(self, with_interval: bool) -> MetricAccumulator:
        return F1Accumulator(_count_label_matches)


def _count_label_matches(predictions: Tensor, labels: Tensor) -> Tensor:
    """Return the true, predicted and actual positives. A NaN output counts as an error."""
    labels = labels.reshape(predictions.shape)
    is_actual = labels == 1
    is_predicted = (predictions == 1).where(predictions >= 0, ~is_actual) & (labels >= 0)
    counts = torch.stack([is_predicted & is_actual, is_predicted, is_actual])
    # Images have their labels on the channel axis, and sequences on the last axis.
    counts = counts.movedim(2, -1) if predictions.ndim > 3 else counts
    return counts.reshape(3, len(labels), -1, counts.shape[-1] if labels.ndim > 1 else 1).sum(2)
