"""Extractive question answering, scored by the F1 and the exact match of the answer span."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prunus.data.batch import Batch
from prunus.data.decoding import IGNORE_INDEX
from prunus.data.outputs import Model, collect_tensors, find_padding_mask, get_output_field
from prunus.errors import PrunusError
from prunus.tasks.categorical import MIN_LOGIT, CategoricalTask
from prunus.tasks.libraries import has_transformers_head
from prunus.tasks.losses import promote_precision
from prunus.tasks.metrics import MetricAccumulator, SumAccumulator
from prunus.tasks.spec import TaskEvidence, TaskSpec
from prunus.tasks.task import Task
from prunus.tasks.text_metrics import split_words

# The normalized words of an answer, or its token ids if there is no tokenizer.
Answer = list[Any]

_ARTICLES = frozenset({"a", "an", "the"})  # The SQuAD evaluation removes these.


class QuestionAnswering(CategoricalTask):
    """A model with `start_logits` and `end_logits`, whose classes are the token positions.

    The target holds inclusive [start, end] indices, as (samples, 2) or (samples, answers, 2).
    """

    name = "question-answering"

    def __init__(self, labelled: bool, tokenizer: Any) -> None:
        super().__init__("F1", labelled)
        self.tokenizer = tokenizer

    def extract_logits(self, output: Any) -> Tensor:
        logits = [get_output_field(output, "start_logits"), get_output_field(output, "end_logits")]
        return promote_precision(torch.stack(logits, dim=1))

    def select_unpadded_logits(self, output: Any, batch: Batch) -> Tensor:
        logits = self.extract_logits(output)
        mask = find_padding_mask(logits[:, 0].shape, batch)
        return (logits if mask is None else logits.where(mask[:, None], MIN_LOGIT)).flatten(0, 1)

    def extract_labels(self, batch: Batch) -> Tensor:
        return self._extract_spans(batch)[:, 0]

    def compute_predictions(self, model: Model, batch: Batch) -> Any:
        """Return the answers of the spans with start ≤ end and the largest sum of logits."""
        logits = self.select_unpadded_logits(batch.call_model(model), batch)
        best_start_logits, best_starts = logits[0::2].cummax(1)
        span_logits, ends = (best_start_logits + logits[1::2]).max(1, keepdim=True)
        spans = torch.cat([best_starts.gather(1, ends), ends], dim=1)
        return self._decode_answers(spans.where(~span_logits.isnan(), IGNORE_INDEX)[:, None], batch)

    def get_references(self, batch: Batch, original_predictions: Any) -> Any:
        if self.compares_with_original:
            return original_predictions
        return self._decode_answers(self._extract_spans(batch), batch)

    def create_accumulator(self, with_interval: bool) -> MetricAccumulator:
        return _AnswerAccumulator()

    def _extract_spans(self, batch: Batch) -> Tensor:
        """Return the (samples, answers, 2) labels. A span beyond the input is ignored."""
        spans = super().extract_labels(batch).reshape(batch.size, -1, 2).long()
        is_valid = (spans >= 0) & (spans < _get_input_ids(batch).shape[1])
        return spans.where(is_valid.all(-1, keepdim=True), IGNORE_INDEX)

    def _decode_answers(self, spans: Tensor, batch: Batch) -> list[list[Answer]]:
        samples = zip(_get_input_ids(batch).tolist(), spans.tolist(), strict=True)
        return [
            [self._normalize_answer(ids[start : end + 1]) for start, end in answers if start >= 0]
            for ids, answers in samples
        ]

    def _normalize_answer(self, token_ids: list[int]) -> Answer:
        if self.tokenizer is None:
            return token_ids
        text = self.tokenizer.decode(token_ids, skip_special_tokens=True)
        return [word for word in split_words(text) if word not in _ARTICLES]


class _AnswerAccumulator(SumAccumulator):
    """Mean F1 and exact match against the best reference answer (Rajpurkar et al., 2016)."""

    is_proportion = True

    def compute_statistics(self, predictions: Any, references: Any) -> Sequence[Any]:
        f1_scores, exact_matches = [], []
        for predicted, expected in zip(predictions, references, strict=True):
            pairs = [(answer, reference) for answer in predicted for reference in expected]
            f1_scores.append(max((_compute_answer_f1(*pair) for pair in pairs), default=0.0))
            exact_matches.append(any(answer == reference for answer, reference in pairs))
        return f1_scores, exact_matches, [bool(expected) for expected in references]

    def score_sums(self, sums: np.ndarray) -> Any:
        return 100 * sums[..., 0] / sums[..., 2]

    def compute_secondary_scores(self) -> dict[str, float]:
        _, exact_match_count, sample_count = self.compute_sums()
        return {"exact match": float(100 * exact_match_count / max(sample_count, 1))}


def _compute_answer_f1(answer: Answer, reference: Answer) -> float:
    if not answer and not reference:
        return 1.0
    return 2 * (Counter(answer) & Counter(reference)).total() / (len(answer) + len(reference))


def _get_input_ids(batch: Batch) -> Tensor:
    return batch.kwargs.get("input_ids", collect_tensors((batch.args, batch.kwargs))[0])


def _build_task(evidence: TaskEvidence) -> Task | None:
    if any(
        get_output_field(evidence.output, name) is None for name in ("start_logits", "end_logits")
    ):
        return None
    target = evidence.first_batch.target
    if target is not None and not (isinstance(target, Tensor) and target.shape[1:][-1:] == (2,)):
        raise PrunusError(
            "The labels for question-answering must be start_positions and end_positions, "
            "or one tensor of shape (samples, 2)."
        )
    return QuestionAnswering(evidence.has_labels, evidence.tokenizer)


QUESTION_ANSWERING = TaskSpec(
    "question-answering",
    _build_task,
    is_declared_by=lambda model: has_transformers_head(
        model, "ForQuestionAnswering", "ForQuestionAnsweringSimple"
    ),
    detect_task=_build_task,
)
