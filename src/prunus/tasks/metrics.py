"""Metric accumulators: functions of per-sample sums, and metrics that need the whole data set."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from scipy.special import bdtr
from torch import Tensor
from torch.utils._pytree import tree_map

from prunus.data.batch import Batch
from prunus.errors import PrunusError, summarize_error

_JACKKNIFE_GROUP_COUNT = 10
# These bound the time and the memory of a `QueryAccumulator`.
_MAX_QUERY_COUNT, _MAX_PAIR_COUNT = 4096, 2**23


@dataclass(frozen=True)
class CollapseConfig:
    """The thresholds at which a compressed model has collapsed."""

    max_score_fraction: float = 0.2  # of the overall score that may be lost
    max_class_fraction: float = 0.5  # of the score of a monitored class that may be lost
    minority_ratio: float = 0.5  # max size of a minority class, relative to the largest class
    major_class_fraction: float = 0.25  # min size of a major class, relative to all samples
    max_r_squared_fraction: float = 0.5  # of a regressor's R² that may be lost
    min_r_squared: float = 0.2  # below which a regressor has too little R² to compare
    min_target_count: int = 30  # for an estimate of R²
    significance_level: float = 0.05  # over all classes together


COLLAPSE = CollapseConfig()


class ClassResult(NamedTuple):
    """The score of one class in percent, and the number of its occurrences in the references."""

    score: float
    support: int
    is_monitored: bool  # whether losing the class is a collapse


def is_monitored_class(size: float, max_size: float, total_size: float) -> bool:
    """Return whether a class of `size` is a minority or a major part of `total_size`.

    That excludes only the classes of a balanced set of many, which the overall score represents.
    """
    is_minority = size <= COLLAPSE.minority_ratio * max_size
    return is_minority or size >= COLLAPSE.major_class_fraction * total_size


def find_lost_classes(before: dict[int, ClassResult], after: dict[int, ClassResult]) -> list[int]:
    """Return the monitored classes whose score in `after` is under half of that in `before`.

    A Bonferroni-corrected binomial test must also reject that the class lost at most a fifth of
    its correct predictions, so that one error in a class of two samples is not a collapse.
    """
    lost_classes = []
    for index, (score, support, is_monitored) in before.items():
        if is_monitored and after[index].score < (1 - COLLAPSE.max_class_fraction) * score:
            hits_before, hits_after = (
                round(s * support / 100) for s in (score, after[index].score)
            )
            p_value = bdtr(hits_after, hits_before, 1 - COLLAPSE.max_score_fraction)
            if p_value < COLLAPSE.significance_level / len(before):
                lost_classes.append(index)
    return lost_classes


class MetricAccumulator(ABC):
    """The score of one model, accumulated batch by batch."""

    # Whether the score is a percentage of discrete outcomes, whose interval needs pseudo-counts.
    is_proportion = False

    @abstractmethod
    def add_batch(self, predictions: Any, references: Any, batch: Batch) -> None:
        """Accumulate the `predictions` and `references` of `batch`."""

    @abstractmethod
    def compute_score(self) -> float:
        """Return the score of all accumulated batches."""

    @abstractmethod
    def compute_jackknife_scores(self) -> np.ndarray:
        """Return the scores with each sample, or each group of samples, omitted in turn."""

    def compute_class_results(self) -> dict[int, ClassResult]:
        """Return the result of each class that occurs in the references, by class index."""
        return {}

    def compute_secondary_scores(self) -> dict[str, float]:
        """Return the scores that are reported beside the main one, by metric name."""
        return {}

    def has_collapsed(self, original: Self) -> bool:
        """Return whether the statistics show a collapse from `original` that the score hides."""
        return False


class SumAccumulator(MetricAccumulator):
    """A score that is a function of sums of per-sample statistics."""

    def __init__(self) -> None:
        self._chunks: list[np.ndarray] = []

    @abstractmethod
    def compute_statistics(self, predictions: Any, references: Any) -> Sequence[Any]:
        """Return the statistics of a batch, each with one value per sample or a scalar."""

    @abstractmethod
    def score_sums(self, sums: np.ndarray) -> Any:
        """Return the score for `sums`, whose last axis indexes the statistics."""

    def add_batch(self, predictions: Any, references: Any, batch: Batch) -> None:
        statistics = self.compute_statistics(predictions, references)
        columns = [torch.as_tensor(column).cpu().double() for column in statistics]
        self._chunks.append(torch.stack(torch.broadcast_tensors(*columns), dim=1).numpy())

    def compute_sums(self) -> np.ndarray:
        """Return the sum of each statistic over all samples."""
        return np.concatenate(self._chunks).sum(0)

    def compute_score(self) -> float:
        with np.errstate(all="ignore"):
            return float(self.score_sums(self.compute_sums()))

    def compute_jackknife_scores(self) -> np.ndarray:
        statistics = np.concatenate(self._chunks)
        with np.errstate(all="ignore"):
            return self.score_sums(statistics.sum(0) - statistics)


class RatioAccumulator(SumAccumulator):
    """score = transform(Σ numerator / Σ denominator), with both from `compute_terms`.

    `empty_ratio` replaces 0 / 0. Its default makes a score without any valid label NaN.
    """

    def __init__(
        self,
        compute_terms: Callable[[Any, Any], tuple[Any, Any]],
        transform: Callable[[Any], Any] = lambda ratio: 100 * ratio,
        empty_ratio: float = math.nan,
    ) -> None:
        super().__init__()
        self._compute_terms, self._transform = compute_terms, transform
        self._empty_ratio = empty_ratio

    def compute_statistics(self, predictions: Any, references: Any) -> Sequence[Any]:
        return self._compute_terms(predictions, references)

    def score_sums(self, sums: np.ndarray) -> Any:
        ratio = sums[..., 0] / np.maximum(sums[..., 1], 1e-30)
        return self._transform(np.where(sums.any(-1), ratio, self._empty_ratio))


class SquareErrorAccumulator(RatioAccumulator):
    """Sums of squared errors, and the variance of the references, which a constant offset lacks.

    By default the score is 100 ‖predictions − references‖ / ‖references‖.
    """

    max_error_fraction = COLLAPSE.max_score_fraction  # of the variance of the references

    def __init__(
        self,
        transform: Callable[[Any], Any] = lambda ratio: 100 * ratio**0.5,
        empty_ratio: float = 0.0,
    ) -> None:
        super().__init__(self.compute_square_errors, transform, empty_ratio)
        # The count, sum and sum of squares of each column of the references, by column count.
        self._moments: dict[int, Tensor] = {}

    def compute_square_errors(
        self, predictions: Tensor, references: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the squared norms of each sample's error and of its finite `references`."""
        is_finite = references.isfinite()
        references = references.where(is_finite, 0).double()
        moments = torch.stack([is_finite.sum(0), references.sum(0), references.square().sum(0)])
        self._moments[moments.shape[1]] = moments + self._moments.get(moments.shape[1], 0)
        square_norms = references.square().sum(1)
        if predictions.shape != references.shape:  # The output size depends on the weights.
            return square_norms, square_norms
        return (predictions.where(is_finite, 0) - references).square().sum(1), square_norms

    def compute_unexplained_fraction(self) -> float:
        """Return 1 − R²: the squared error over that of the best constant prediction."""
        counts, sums, squares = torch.cat(list(self._moments.values()), dim=1)
        variation = (squares - (sums.square() / counts).where(counts > 1, 0)).sum()
        return float(self.compute_sums()[0] / variation.clamp_min(1e-6 * squares.sum()))

    def has_collapsed(self, original: Self) -> bool:
        return self.compute_unexplained_fraction() > self.max_error_fraction


class QueryAccumulator(MetricAccumulator):
    """The mean of a score for each sample that depends on all the other samples."""

    def __init__(self) -> None:
        self._predictions: list[Tensor] = []
        self._references: list[Tensor] = []

    @abstractmethod
    def compute_query_scores(
        self, predictions: Tensor, references: Tensor, indices: Tensor
    ) -> Tensor:
        """Return the scores of the samples at `indices` among all `predictions`, in percent."""

    def add_batch(self, predictions: Any, references: Any, batch: Batch) -> None:
        self._predictions.append(predictions)
        self._references.append(references)

    def compute_score(self) -> float:
        return float(self._query_scores.mean())

    def compute_jackknife_scores(self) -> np.ndarray:
        scores = self._query_scores
        return (scores.sum() - scores) / max(len(scores) - 1, 1)

    @cached_property
    def _query_scores(self) -> np.ndarray:
        predictions, references = torch.cat(self._predictions), torch.cat(self._references)
        indices = torch.arange(0, len(predictions), math.ceil(len(predictions) / _MAX_QUERY_COUNT))
        if not predictions.isfinite().all():
            return np.full(len(indices), math.nan)
        chunks = indices.split(max(_MAX_PAIR_COUNT // len(predictions), 1))
        scores = [self.compute_query_scores(predictions, references, chunk) for chunk in chunks]
        return torch.cat(scores).double().numpy()


class DatasetAccumulator(MetricAccumulator):
    """A `metric` with `update` and `compute`, whose result `to_score` converts to a float.

    With `with_interval`, copies that each omit one group of samples give the jackknife.
    """

    def __init__(self, metric: Any, to_score: Callable[[Any], float], with_interval: bool) -> None:
        self._to_score = to_score
        self._metric = copy.deepcopy(metric)
        group_count = _JACKKNIFE_GROUP_COUNT if with_interval else 0
        self._partial_metrics = [copy.deepcopy(metric) for _ in range(group_count)]
        self._sample_count = 0

    def add_batch(self, predictions: Any, references: Any, batch: Batch) -> None:
        try:
            self._metric.update(predictions, references)
        except Exception as error:
            raise PrunusError(f"The metric rejected a batch: {summarize_error(error)}") from error
        # Labels for each graph node or time step do not have `batch.size` entries on axis 0.
        count = (
            len(references) if isinstance(references, Tensor) and references.ndim else batch.size
        )
        groups = (self._sample_count + np.arange(count)) % _JACKKNIFE_GROUP_COUNT
        for group, metric in enumerate(self._partial_metrics):
            if indices := np.flatnonzero(groups != group).tolist():
                metric.update(
                    *(_select_samples(v, indices, count) for v in (predictions, references))
                )
        self._sample_count += count

    def compute_score(self) -> float:
        return self._to_score(self._metric.compute())

    def compute_jackknife_scores(self) -> np.ndarray:
        metrics = self._partial_metrics[: self._sample_count] if self._sample_count > 2 else []
        return np.array([self._to_score(metric.compute()) for metric in metrics])


def _select_samples(value: Any, indices: list[int], batch_size: int) -> Any:
    """Return the samples at `indices` of a nested `value` that holds `batch_size` samples."""
    if isinstance(value, list) and len(value) == batch_size:
        return [value[index] for index in indices]
    return tree_map(
        lambda t: t[indices] if isinstance(t, Tensor) and t.ndim and len(t) == batch_size else t,
        value,
    )
