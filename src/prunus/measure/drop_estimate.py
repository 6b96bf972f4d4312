"""Estimation of a model's score drop on unseen data from a few held-out samples.

Accuracy is noisy, since each sample contributes 0 or 1. Here a sample contributes Φ(m / τ), where
the margin m is its label's logit minus the largest other logit. This kernel estimate of accuracy
registers a small change to every sample in full, instead of through a few flipped predictions.
"""

import logging
import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch
from scipy.special import ndtr
from torch import nn

from prunus.data.batch import Batch, take_samples
from prunus.data.outputs import Model, use_evaluation_mode
from prunus.execution.progress import create_progress_bar
from prunus.execution.ranks import map_across_ranks
from prunus.measure.score import Scorer
from prunus.tasks.categorical import CategoricalTask
from prunus.tasks.class_metrics import compute_class_recalls
from prunus.tasks.metrics import find_lost_classes
from prunus.tasks.task import Task

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DropEstimateConfig:
    """The constants of the kernel estimate and of its sequential test."""

    # τ spans as many samples as the original misclassifies, up to this fraction, to limit bias.
    max_kernel_fraction: float = 0.15
    # The sample count doubles until the drop is `decisive_z_score` standard errors from the limit.
    initial_sample_count: int = 512
    decisive_z_score: float = 2.5
    # Of the limit. A larger standard error of decoded text is replaced by that of its tokens.
    max_standard_error_fraction: float = 0.5


_CONFIG = DropEstimateConfig()


@dataclass(frozen=True)
class DropEstimate:
    """A drop in the score, in the metric's units, and its standard error."""

    drop: float
    standard_error: float
    has_lost_class: bool = False
    # Whether outputs of unknown meaning collapsed, which a constant offset hides from the drop.
    has_collapsed_outputs: bool = False
    observed_drop: float = -math.inf  # a lower limit for `upper_bound`

    @property
    def upper_bound(self) -> float:
        """The drop plus one standard error: infinity if that is NaN or hides a collapse.

        A search evaluates many candidates, and some gain by chance. So a gain counts only as far
        as it is significant.
        """
        significant_gain = -self.drop - _CONFIG.decisive_z_score * self.standard_error
        total = max(self.drop, -max(significant_gain, 0)) + self.standard_error
        hides_collapse = self.has_lost_class or self.has_collapsed_outputs
        return math.inf if math.isnan(total) or hides_collapse else max(total, self.observed_drop)


class DropEstimator:
    """Estimates drops from `original`, on as few `batches` as a comparison with `limit` needs.

    If the report is scored on the same samples, `bounds_observed_drop` also holds the plain
    accuracy on them to the limit.
    """

    def __init__(
        self,
        task: Task,
        original: Model,
        batches: Sequence[Batch],
        limit: float,
        *,
        bounds_observed_drop: bool = False,
    ) -> None:
        self._task, self._original, self._limit = task, original, limit
        self._batches, self._bounds_observed_drop = batches, bounds_observed_drop
        self.sample_count = sum(batch.size for batch in batches)
        has_margins = all(map(task.supports_margins, batches))
        self._scorer = None if has_margins else Scorer(task, original, batches)
        # For each batch read so far, an array whose rows are the margins and the labels.
        self._original_margins: list[np.ndarray] = []
        self._cache: weakref.WeakKeyDictionary[Model, DropEstimate] = weakref.WeakKeyDictionary()

    @property
    def baseline(self) -> float:
        """The original model's score on the samples read so far."""
        if self._scorer:
            return self._scorer.baseline
        return 100 * float((np.hstack(self._original_margins)[0] > 0).mean())

    def __call__(self, model: Model) -> DropEstimate:
        """Return the estimated drop of `model`."""
        if isinstance(model, nn.Module):  # Its weights may have changed since the last call.
            return self._estimate_drop(model)
        if model not in self._cache:
            self._cache[model] = self._estimate_drop(model)
        return self._cache[model]

    def _estimate_drop(self, model: Model) -> DropEstimate:
        if self._scorer:
            estimate = self._estimate_from_score(self._scorer, model)
        else:
            estimate = self._estimate_from_margins(model)
        logger.debug("On up to %d samples: %s", self.sample_count, estimate)
        return estimate

    def _estimate_from_score(self, scorer: Scorer, model: Model) -> DropEstimate:
        comparison = scorer.compare_model(model, self._limit)
        drop = self._task.compute_drop(comparison.before, comparison.after)
        if comparison.implied_drop is not None:
            drop = max(drop, comparison.implied_drop)
        standard_error = (comparison.high - comparison.low) / 4
        is_noisy = standard_error > _CONFIG.max_standard_error_fraction * self._limit
        has_margins = all(map(self._task.supports_token_margins, self._batches))
        if drop <= self._limit and is_noisy and has_margins:
            return replace(self._estimate_from_tokens(model), observed_drop=drop)
        collapsed = comparison.collapsed and not self._task.has_quality_metric
        collapsed |= comparison.has_degenerate_answers
        return DropEstimate(drop, standard_error, bool(comparison.lost_classes), collapsed)

    def _estimate_from_tokens(self, model: Model) -> DropEstimate:
        """Return the rise in the error rate that the margins of teacher-forced tokens predict.

        A wrong token causes further errors in decoding, at the ratio measured on the original.
        """
        if not self._original_margins:
            self._original_margins = self._compute_margins(self._original, self._batches)
        before = np.hstack(self._original_margins)[0]
        after = np.hstack(self._compute_margins(model, self._batches))[0]
        estimate = estimate_accuracy_drop(before, after)
        token_error_rate = 100 * max(int((before <= 0).sum()), 1) / len(before)
        ratio = max(self.baseline / token_error_rate, 1.0)
        return DropEstimate(ratio * estimate.drop, ratio * estimate.standard_error)

    def _estimate_from_margins(self, model: Model) -> DropEstimate:
        original_margins, margins = self._original_margins, list[np.ndarray]()
        sample_count = _CONFIG.initial_sample_count
        while True:
            batches = take_samples(self._batches, sample_count)
            for known, each_model in ((original_margins, self._original), (margins, model)):
                known += self._compute_margins(each_model, batches[len(known) :])
            before, labels = np.hstack(original_margins[: len(margins)])
            after = np.hstack(margins)[0]
            estimate = estimate_accuracy_drop(before, after)
            distance = estimate.drop - self._limit
            if not self._bounds_observed_drop:  # otherwise only a failure can be decided early
                distance = abs(distance)
            is_decided = distance > _CONFIG.decisive_z_score * estimate.standard_error
            if is_decided or len(batches) == len(self._batches):
                break
            sample_count *= 2
        if self._bounds_observed_drop:
            observed_drop = 100 * float((before > 0).mean() - (after > 0).mean())
            estimate = replace(estimate, observed_drop=observed_drop)
        recalls = (compute_class_recalls(labels.astype(int), m > 0) for m in (before, after))
        return replace(estimate, has_lost_class=bool(find_lost_classes(*recalls)))

    def _compute_margins(self, model: Model, batches: Sequence[Batch]) -> list[np.ndarray]:
        task = cast(CategoricalTask, self._task)

        def compute_batch_margins(batch: Batch) -> torch.Tensor:
            with use_evaluation_mode(model):
                margins, labels = task.compute_margins(
                    batch.map_tensors(torch.clone).call_model(model), batch
                )
                return torch.stack([margins.cpu().double(), labels.cpu().double()])

        results = map_across_ranks(create_progress_bar(batches, "Scoring"), compute_batch_margins)
        return [margins.numpy() for _, margins in results]


def estimate_accuracy_drop(before: np.ndarray, after: np.ndarray) -> DropEstimate:
    """Return the accuracy drop, in points, between the paired margins `before` and `after`."""
    sample_count = len(before)
    if sample_count < 2:
        return DropEstimate(0.0, math.inf)
    after = np.nan_to_num(after, nan=-np.inf)
    kernel_count = int(min((before <= 0).sum(), _CONFIG.max_kernel_fraction * sample_count))
    scales = [np.median(np.abs(margins)) for margins in (before, after)]
    bandwidth = np.sort(np.abs(before))[kernel_count - 1] if kernel_count else 0.0
    if bandwidth > 0 and all(0 < scale < np.inf for scale in scales):
        # Scaling the logits changes no prediction, so each bandwidth follows its model's scale.
        drops = ndtr(before / bandwidth) - ndtr(after / (bandwidth * scales[1] / scales[0]))
    else:
        kernel_count, drops = 0, (before > 0).astype(float) - (after > 0)
    # A pseudo-count of one flipped sample keeps the error above zero when the models agree.
    variance = drops.var(ddof=1) / sample_count + 1 / (sample_count**2 * (1 + kernel_count))
    return DropEstimate(100 * float(drops.mean()), 100 * math.sqrt(variance))
