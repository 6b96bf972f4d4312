"""Scoring of models on the same samples as the original model, with a paired interval."""

import math
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.special import stdtrit
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from prunus.data.batch import Batch
from prunus.data.batch_store import BatchStore
from prunus.data.outputs import Model, collect_tensors, run_model_checked, use_evaluation_mode
from prunus.errors import PrunusError, summarize_error
from prunus.execution.offload import get_raw_bytes
from prunus.execution.progress import create_progress_bar
from prunus.execution.ranks import map_across_ranks, run_on_rank_zero
from prunus.measure.fidelity import Fidelity, FidelityScorer
from prunus.tasks.language import get_causal_task
from prunus.tasks.metrics import ClassResult, MetricAccumulator, find_lost_classes
from prunus.tasks.task import Task

_MAX_REPORTED_CLASSES = 10


@dataclass(frozen=True)
class Comparison:
    """Two scores on the same samples. `low` and `high` bound `after - before` at 95%."""

    before: float
    after: float
    low: float
    high: float
    sample_count: int
    collapsed: bool = False
    # The name, score before, score after and support of the classes with the largest drop.
    worst_classes: list[tuple[str, float, float, int]] = field(default_factory=list)
    # The names of the monitored classes that lost over half of their score.
    lost_classes: list[str] = field(default_factory=list)
    # The scores before and after of metrics that are reported beside the main one.
    secondary_scores: dict[str, tuple[float, float]] = field(default_factory=dict)
    # For a language model: KL(original ‖ model) in nats per token, on the scored text and on the
    # original's answers, and the increase in perplexity that the larger one implies.
    kl_divergence: float | None = None
    answer_kl_divergence: float | None = None
    implied_drop: float | None = None
    # Examples of generated text: the prompt, the original's answer and the model's answer.
    answers: list[tuple[str, str, str]] = field(default_factory=list)
    # Why a language model collapsed, if its perplexity does not show that.
    collapse_cause: str = ""
    has_degenerate_answers: bool = False

    @property
    def is_unacceptable(self) -> bool:
        """Whether the model has collapsed in a way that no `max_drop` permits."""
        is_finite = math.isfinite(self.after - self.before)
        return bool(self.lost_classes) or self.has_degenerate_answers or not is_finite


class _ModelWrapper(nn.Module):
    """Forwards `generate` to `model`."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        return self.model.generate(*args, **kwargs)


class _CheckedModel(_ModelWrapper):
    """Wraps the original `model`, so that its exceptions are reported as errors in the data."""

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        return run_model_checked(self.model.generate, Batch(args, kwargs))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return run_model_checked(self.model, Batch(args, kwargs))


class _MemoizedModel(_ModelWrapper):
    """Returns `output` for `batch`, and runs `model` for other inputs."""

    def __init__(self, model: Model, batch: Batch, output: Any) -> None:
        super().__init__(model)
        self.batch, self.output = batch, output

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        input_ids = list(map(id, collect_tensors((args, kwargs))))
        memoized_ids = list(map(id, collect_tensors((self.batch.args, self.batch.kwargs))))
        if kwargs.keys() == self.batch.kwargs.keys() and input_ids == memoized_ids:
            return self.output
        return self.model(*args, **kwargs)


class Scorer:
    """Scores models on `batches`. Runs `original` once, and keeps its per-sample statistics."""

    def __init__(self, task: Task, original: Model, batches: Iterable[Batch]) -> None:
        self.task = task
        self.original = original
        self.batches = batches
        self._fidelity_scorer: FidelityScorer | None = None
        self._score_original()

    @property
    def secondary_baselines(self) -> dict[str, float]:
        """The original model's scores on the metrics that are reported beside the main one."""
        return self._original_accumulator.compute_secondary_scores()

    def compute_score(self, model: Model) -> float:
        """Return the score of `model`."""
        return self._accumulate_model(model, with_interval=False).compute_score()

    def compute_score_and_values(
        self, model: Model, measure: Callable[[Any, Batch], float]
    ) -> tuple[float, list[float]]:
        """Return the score of `model`, and `measure(output, batch)` of each batch, in one pass.

        The batches must be identical in every pass.
        """

        def predict_and_measure(batch: Batch) -> tuple[Any, float]:
            with use_evaluation_mode(model):
                # An offloaded batch returns new tensors at each access, which memoization misses.
                loaded = batch.map_tensors(Tensor.detach)
                output = loaded.map_tensors(torch.clone).call_model(model)
                value = measure(output, batch)
                return self._predict_batch(_MemoizedModel(model, loaded, output), loaded), value

        accumulator, values = self.task.create_accumulator(with_interval=False), []
        results = zip(
            map_across_ranks(self.batches, predict_and_measure), self._records, strict=True
        )
        for (batch, (predictions, value)), (_, original_predictions) in results:
            self._add_batch(accumulator, predictions, original_predictions, batch)
            values.append(value)
        return accumulator.compute_score(), values

    def compare_model(self, model: Model, drop_limit: float = math.inf) -> Comparison:
        """Return the scores of the original and of `model`, with a jackknife interval.

        A language model is also judged by its fidelity, unless its drop exceeds `drop_limit`.
        """
        compressed = self._accumulate_model(model, with_interval=True)
        original = self._original_accumulator
        before, after = self.baseline, compressed.compute_score()
        with np.errstate(invalid="ignore"):
            changes = compressed.compute_jackknife_scores() - original.compute_jackknife_scores()
        half_width = _compute_half_width(changes, compressed.is_proportion)
        low, high = after - before - half_width, after - before + half_width
        if compressed.is_proportion:
            low, high = max(low, -before), min(high, 100 - before)
        class_results = original.compute_class_results(), compressed.compute_class_results()
        lost_classes = list(map(self._get_class_name, find_lost_classes(*class_results)))
        collapsed = self.task.is_collapsed(before, after) or compressed.has_collapsed(original)
        secondary_scores = compressed.compute_secondary_scores()
        comparison = Comparison(
            before,
            after,
            low,
            high,
            self.sample_count,
            bool(collapsed or lost_classes),
            self._rank_worst_classes(*class_results),
            lost_classes,
            {name: (old, secondary_scores[name]) for name, old in self.secondary_baselines.items()},
        )
        task = get_causal_task(self.task)
        if task is None or self.task.compute_drop(before, after) > drop_limit:
            return comparison
        self._fidelity_scorer = self._fidelity_scorer or FidelityScorer(
            task, self.original, self.batches, len(self._records)
        )
        fidelity = run_on_rank_zero(partial(self._fidelity_scorer.compare_model, model))
        return _add_fidelity(comparison, fidelity, self.task.metric_name == task.metric_name)

    def check_baseline(self) -> None:
        """Raise a PrunusError if the original model's score on the labels is near chance."""
        if not self.task.compares_with_original and self.task.is_near_chance(
            self.baseline, self.sample_count
        ):
            raise PrunusError(
                f"The original model's {self.task.metric_name} is {self.baseline:.1f} on "
                f"{self.sample_count} samples, which is no better than chance: the labels or the "
                "preprocessing look wrong. Correct them, or omit the labels."
            )

    def _score_original(self) -> None:
        accumulator = self._original_accumulator = self.task.create_accumulator(with_interval=True)
        # The checksum of each batch, and its predictions if they are the references.
        self._records: list[tuple[int, Any]] = []
        self.sample_count = 0
        model, batches = (
            _CheckedModel(self.original),
            create_progress_bar(self.batches, "Scoring the original"),
        )
        for batch, checksum, predictions in self._predict_batches(model, batches):
            self._add_batch(accumulator, predictions, predictions, batch)
            self._records.append(
                (checksum, predictions if self.task.compares_with_original else None)
            )
            self.sample_count += batch.size
        if not self.sample_count:
            raise PrunusError("The data is empty: it yielded no batches.")
        self.baseline = accumulator.compute_score()

    def _accumulate_model(self, model: Model, with_interval: bool) -> MetricAccumulator:
        accumulator, records = self.task.create_accumulator(with_interval), iter(self._records)
        batches = create_progress_bar(self.batches, "Scoring", len(self._records))
        for batch, checksum, predictions in self._predict_batches(model, batches):
            expected_checksum, original_predictions = next(records, (None, None))
            if checksum != expected_checksum:
                break
            self._add_batch(accumulator, predictions, original_predictions, batch)
        else:
            if next(records, None) is None:
                return accumulator
        # The data is shuffled or augmented in each pass, so one pass is stored to pair the samples.
        store = BatchStore()
        self.batches = [store(batch.map_tensors(torch.clone)) for batch in self.batches]
        self._score_original()
        return self._accumulate_model(model, with_interval)

    def _predict_batches(
        self, model: Model, batches: Iterable[Batch]
    ) -> Iterator[tuple[Batch, int, Any]]:
        """Yield each batch, its checksum and its predictions, which one of the ranks computes."""

        def predict_copy(item: tuple[Batch, int]) -> tuple[int, Any]:
            # Some models modify their inputs in place.
            return item[1], self._predict_batch(model, item[0].map_tensors(torch.clone))

        items = ((batch, _compute_checksum(batch)) for batch in batches)
        for (batch, checksum), (remote_checksum, predictions) in map_across_ranks(
            items, predict_copy
        ):
            if remote_checksum != checksum:
                raise PrunusError(
                    "The processes of this job read different samples to score. Give each the "
                    "whole data, without a DistributedSampler."
                )
            yield batch, checksum, predictions

    def _predict_batch(self, model: Model, batch: Batch) -> Any:
        with use_evaluation_mode(model):
            return tree_map_only(Tensor, Tensor.cpu, self.task.compute_predictions(model, batch))

    def _add_batch(
        self, accumulator: MetricAccumulator, predictions: Any, original: Any, batch: Batch
    ) -> None:
        try:
            references = self.task.get_references(batch, original)
            accumulator.add_batch(predictions, tree_map_only(Tensor, Tensor.cpu, references), batch)
        except (AttributeError, KeyError, RuntimeError, TypeError) as error:
            raise PrunusError(
                f"The labels do not fit the {self.task.metric_name}: {summarize_error(error)}"
            ) from error

    def _get_class_name(self, index: int) -> str:
        return str((self.task.class_names or {}).get(index, index))

    def _rank_worst_classes(
        self, before: dict[int, ClassResult], after: dict[int, ClassResult]
    ) -> list[tuple[str, float, float, int]]:
        entries = [
            (self._get_class_name(index), score, after[index].score, support)
            for index, (score, support, _) in before.items()
            if after[index].score < score
        ]
        # Weighted by support, since the score of a class with one sample is either 0 or 100.
        entries.sort(key=lambda entry: (entry[2] - entry[1]) * entry[3])
        return entries[:_MAX_REPORTED_CLASSES]


def _add_fidelity(comparison: Comparison, fidelity: Fidelity, is_perplexity: bool) -> Comparison:
    """Return `comparison` with `fidelity`. The implied drop needs `is_perplexity`."""
    with np.errstate(over="ignore"):
        implied_drop = comparison.before * float(np.expm1(fidelity.max_divergence))
    return replace(
        comparison,
        collapsed=comparison.collapsed or bool(fidelity.collapse_cause),
        kl_divergence=fidelity.kl_divergence,
        answer_kl_divergence=fidelity.answer_kl_divergence,
        implied_drop=implied_drop if is_perplexity and fidelity.is_binding else None,
        answers=fidelity.answers,
        collapse_cause=fidelity.collapse_cause,
        has_degenerate_answers=bool(fidelity.answer_failure),
    )


def _compute_half_width(changes: np.ndarray, is_proportion: bool) -> float:
    """Return t √((n − 1) var(changes)): half the 95% interval from n jackknife `changes`."""
    count = len(changes)
    if count < 2 or not np.isfinite(changes).all():
        return math.inf
    variance = (count - 1) * changes.var()
    if is_proportion:
        # Pseudo-counts of half a sample gained and half lost (Agresti and Min, 2005) keep the
        # interval from vanishing when two models agree on a few samples.
        variance += (100 / count) ** 2
    return float(stdtrit(count - 1, 0.975) * math.sqrt(variance))


def _compute_checksum(batch: Batch) -> int:
    """Return a CRC-32 of the tensors in `batch`, to detect data that differs between passes."""
    checksum = 0
    for tensor in collect_tensors((batch.args, batch.kwargs, batch.target)):
        if tensor.layout == torch.strided and tensor.numel():
            checksum = zlib.crc32(get_raw_bytes(tensor), checksum)
    return checksum
