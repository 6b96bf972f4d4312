"""Accuracy, F1 and mean IoU, each with a result per class. Negative references are ignored."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prunus.tasks.metrics import ClassResult, RatioAccumulator, SumAccumulator, is_monitored_class


def compute_class_recalls(labels: np.ndarray, is_correct: np.ndarray) -> dict[int, ClassResult]:
    """Return the recall of each class in `labels`, given which predictions are correct."""
    return _build_results(Counter(labels[is_correct].tolist()), Counter(labels.tolist()))


def _build_results(hits: Counter[int], supports: Counter[int]) -> dict[int, ClassResult]:
    sizes = max(supports.values(), default=0), supports.total()
    return {
        index: ClassResult(
            100 * hits[index] / support, support, is_monitored_class(support, *sizes)
        )
        for index, support in sorted(supports.items())
    }


class AccuracyAccumulator(RatioAccumulator):
    """The percentage of correct predictions, and if `tracks_classes` the recall of each class."""

    is_proportion = True

    def __init__(self, tracks_classes: bool) -> None:
        super().__init__(self._count_hits)
        self._tracks_classes = tracks_classes
        self._hits, self._supports = Counter[int](), Counter[int]()

    def compute_class_results(self) -> dict[int, ClassResult]:
        return _build_results(self._hits, self._supports)

    def _count_hits(self, predictions: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        predictions, labels = predictions.reshape(len(labels), -1), labels.reshape(len(labels), -1)
        is_valid = labels >= 0
        is_hit = (predictions == labels) & is_valid
        if self._tracks_classes:
            self._hits.update(labels[is_hit].tolist())
            self._supports.update(labels[is_valid].tolist())
        return is_hit.sum(1), is_valid.sum(1)


class F1Accumulator(RatioAccumulator):
    """Micro-averaged F1 = 2 TP / (predicted + actual positives), in percent.

    `count_matches` returns those three counts for a batch, as a (3, samples, classes) tensor.
    """

    is_proportion = True

    def __init__(self, count_matches: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__(self._compute_f1_terms, empty_ratio=1.0)
        self._count_matches = count_matches
        self._class_counts = torch.zeros(3, 1, dtype=torch.long)

    def compute_class_results(self) -> dict[int, ClassResult]:
        # The majority class is the negative one, which F1 does not count.
        return {
            index: ClassResult(200 * matched / (predicted + actual), actual, is_monitored=True)
            for index, (matched, predicted, actual) in enumerate(self._class_counts.T.tolist())
            if actual
        }

    def _compute_f1_terms(self, predictions: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        counts = self._count_matches(predictions, labels)
        # The number of outputs varies between batches when there is one for each token.
        if self._class_counts.shape[1] in (1, counts.shape[2]):
            self._class_counts = self._class_counts + counts.sum(1)
        matched, predicted, actual = counts.sum(2)
        return 2 * matched, predicted + actual


class IouAccumulator(SumAccumulator):
    """Intersection over union of all pixels, averaged over the labelled or predicted classes."""

    is_proportion = True

    def __init__(self, class_count: int) -> None:
        super().__init__()
        self._class_count = class_count
        self._image_counts = torch.zeros(class_count, dtype=torch.long)

    def compute_statistics(self, predictions: Tensor, references: Tensor) -> Sequence[Any]:
        labels = references.reshape(len(references), -1).long()
        predictions = predictions.reshape(labels.shape).long().where(labels >= 0, -1)
        intersections = self._count_pixels(labels.where(predictions == labels, -1))
        label_areas = self._count_pixels(labels)
        self._image_counts += (label_areas > 0).sum(0)
        unions = label_areas + self._count_pixels(predictions) - intersections
        return [*intersections.T, *unions.T]

    def score_sums(self, sums: np.ndarray) -> Any:
        intersections, unions = np.split(sums, 2, axis=-1)
        return 100 * (intersections / np.maximum(unions, 1)).sum(-1) / (unions > 0).sum(-1)

    def compute_class_results(self) -> dict[int, ClassResult]:
        intersections, unions = np.split(self.compute_sums(), 2)
        scores = (100 * intersections / np.maximum(unions, 1)).tolist()
        is_monitored = [is_monitored_class(size, unions.max(), unions.sum()) for size in unions]
        return {
            index: ClassResult(scores[index], image_count, is_monitored[index])
            for index, image_count in enumerate(self._image_counts.tolist())
            if image_count
        }

    def _count_pixels(self, masks: Tensor) -> Tensor:
        """Return the (samples, classes) pixel counts of `masks`, without negative values."""
        bin_count = self._class_count + 1
        return torch.stack([(m.clamp_min(-1) + 1).bincount(minlength=bin_count)[1:] for m in masks])
