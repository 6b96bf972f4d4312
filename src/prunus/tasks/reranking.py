"""Rerankers (cross-encoders), scored by how they order passages relative to the original."""

import math
import zlib
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from prunus.data.batch import Batch
from prunus.data.outputs import Model, get_main_output
from prunus.data.prompts import extract_texts
from prunus.data.sentence_files import get_sentence_files
from prunus.tasks.libraries import get_config_value, has_transformers_head
from prunus.tasks.metrics import MetricAccumulator, QueryAccumulator
from prunus.tasks.spec import TaskEvidence, TaskSpec
from prunus.tasks.task import Task

# The keys in which sentence-transformers records the activation of a `CrossEncoder`.
_CONFIG_KEYS = ("sentence_transformers", "sbert_ce_default_activation_function")


class Reranking(Task):
    """One relevance score for each (query, passage) pair. A query ends at `separator_id`."""

    name = "reranking"
    metric_name = "rank agreement"
    higher_is_better = has_quality_metric = True
    tolerance_factor = 3.0

    def __init__(self, separator_id: int | None) -> None:
        self.separator_id = separator_id

    def compute_predictions(self, model: Model, batch: Batch) -> Any:
        scores = get_main_output(batch.call_model(model)).reshape(-1).cpu().double()
        keys = [0] * len(scores)
        if "input_ids" in batch.kwargs:
            keys = [self._compute_query_key(token_ids) for token_ids in extract_texts(batch)]
        return torch.stack([scores, scores.new_tensor(keys)], dim=1)

    def create_accumulator(self, with_interval: bool) -> MetricAccumulator:
        return _RankAgreementAccumulator()

    def _compute_query_key(self, token_ids: list[int]) -> int:
        ends = (i for i, token in enumerate(token_ids) if i and token == self.separator_id)
        return zlib.crc32(np.array(token_ids[: next(ends, 0)]).tobytes())


class _RankAgreementAccumulator(QueryAccumulator):
    """The percentage of a query's other passages that a passage is ordered against as before.

    A passage whose query has no other is compared with all rows. A new tie counts as half.
    """

    def compute_query_scores(
        self, predictions: Tensor, references: Tensor, indices: Tensor
    ) -> Tensor:
        (after, _), (before, keys) = predictions.T, references.T
        order_before, order_after = ((s[indices, None] - s).sign() for s in (before, after))
        is_ordered = order_before != 0
        is_compared = is_ordered & (keys[indices, None] == keys)
        is_compared = is_compared.where(is_compared.any(1, keepdim=True), is_ordered)
        agreement = (1 + order_before * order_after) / 2
        return 100 * agreement.where(is_compared, math.nan).nanmean(1).nan_to_num(1)


def _build_task(evidence: TaskEvidence) -> Task | None:
    if evidence.values.numel() != evidence.first_batch.size:
        return None
    return Reranking(getattr(evidence.tokenizer, "sep_token_id", None))


def _is_reranker(model: nn.Module) -> bool:
    is_cross_encoder = any(get_config_value(model, key) for key in _CONFIG_KEYS)
    return (
        has_transformers_head(model, "ForSequenceClassification")
        and get_config_value(model, "num_labels") == 1
        and bool(is_cross_encoder or get_sentence_files(model))
    )


RERANKING = TaskSpec("reranking", _build_task, ("text-ranking",), _is_reranker)
