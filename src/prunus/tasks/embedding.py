"""Embedding models, scored by the recall of the original model's nearest neighbors."""

import math
from collections.abc import Callable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from prunus.data.batch import Batch
from prunus.data.outputs import (
    Model,
    find_padding_mask,
    get_main_output,
    get_output_field,
    mask_padding,
)
from prunus.tasks.libraries import get_library_class_name, has_transformers_head
from prunus.tasks.losses import (
    compute_random_projection,
    compute_relative_square_error,
    promote_precision,
)
from prunus.tasks.metrics import MetricAccumulator, QueryAccumulator, SquareErrorAccumulator
from prunus.tasks.sentence_head import SentenceHead, build_sentence_head
from prunus.tasks.spec import TaskEvidence, TaskSpec
from prunus.tasks.task import Task

_NEIGHBOR_COUNT = 10
_MIN_RECALL = 50  # below which the model has collapsed
_TIE_TOLERANCE = 1e-6


class Embedding(Task):
    """Vectors from the sentence-transformers `head`, or else pooled unit vectors."""

    name = "embedding"
    metric_name = f"recall at {_NEIGHBOR_COUNT}"
    higher_is_better = has_quality_metric = True
    # The last of ten neighbors is often almost as far away as the next sample.
    tolerance_factor = 10.0
    output_weight = 1.0

    def __init__(self, head: SentenceHead | None = None) -> None:
        self.head = head

    def compute_embeddings(self, output: Any, batch: Batch) -> Tensor:
        """Return the vector by which each sample of `batch` is searched, given its `output`."""
        if self.head is None:
            return F.normalize(_pool_output(output, batch), dim=-1)
        vectors = self.head.compute_embeddings(get_main_output(output), batch)
        return F.normalize(vectors, dim=-1) if self.head.similarity_name == "cosine" else vectors

    def compute_fisher_loss(self, output: Any, batch: Batch, generator: torch.Generator) -> Tensor:
        return compute_random_projection([self.compute_embeddings(output, batch)], generator)

    def compute_distillation_loss(self, output: Any, teacher_output: Any, batch: Batch) -> Tensor:
        student, teacher = (self.compute_embeddings(o, batch) for o in (output, teacher_output))
        error = compute_relative_square_error(student, teacher)
        if self.head is None:  # The user may read any of the outputs.
            return error + super().compute_distillation_loss(output, teacher_output, batch)
        return error

    def compute_predictions(self, model: Model, batch: Batch) -> Any:
        return self.compute_embeddings(batch.call_model(model), batch)

    def create_accumulator(self, with_interval: bool) -> MetricAccumulator:
        return _RecallAccumulator(self.head.compute_similarities if self.head else torch.inner)

    def is_collapsed(self, before: float, after: float) -> bool:
        return not after >= _MIN_RECALL


class _RecallAccumulator(QueryAccumulator):
    """Each sample searches all the others, with the vectors of one model on both sides."""

    def __init__(self, compute_similarities: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self._compute_similarities = compute_similarities
        # For unit vectors, the squared error is 2 (1 − cosine). Comparing it with the variance
        # matters where all vectors are so similar that a constant would score well.
        self._cosine = SquareErrorAccumulator(lambda ratio: 100 - 50 * ratio)
        self._cosine.max_error_fraction *= 2

    def add_batch(self, predictions: Any, references: Any, batch: Batch) -> None:
        super().add_batch(predictions, references, batch)
        self._cosine.add_batch(F.normalize(predictions), F.normalize(references), batch)

    def compute_query_scores(
        self, predictions: Tensor, references: Tensor, indices: Tensor
    ) -> Tensor:
        after, before = (
            self._compute_similarities(vectors[indices], vectors).scatter(
                1, indices[:, None], -math.inf
            )
            for vectors in (predictions, references)
        )
        # Among few samples, ten neighbors would be found by chance.
        count = min(_NEIGHBOR_COUNT, math.ceil(len(references) / 4))
        threshold = before.topk(count).values[:, -1:]
        # Any of several duplicates at the threshold is a correct neighbor.
        found = before.gather(1, after.topk(count).indices)
        return 100 * (found >= threshold - _TIE_TOLERANCE * threshold.abs()).double().mean(1)

    def compute_secondary_scores(self) -> dict[str, float]:
        return {"similarity": self._cosine.compute_score()}

    def has_collapsed(self, original: Self) -> bool:
        return self._cosine.has_collapsed(original._cosine)


def _pool_output(output: Any, batch: Batch) -> Tensor:
    """Return one vector per sample: the model's pooled output, or the mean of unpadded tokens."""
    names = ["sentence_embedding", "image_embeds", "text_embeds"]
    if "input_ids" not in batch.kwargs:  # The pooler of a text encoder is often untrained.
        names.append("pooler_output")
    for name in names:
        if (vectors := get_output_field(output, name)) is not None:
            return promote_precision(vectors).flatten(1)
    states = get_main_output(output)
    if states.ndim != 3:
        return states.flatten(1)
    mask = find_padding_mask(states.shape, batch)
    token_count = states.shape[1] if mask is None else mask.sum(1, keepdim=True).clamp_min(1)
    return mask_padding(states, batch).sum(1) / token_count


def _is_backbone(model: nn.Module) -> bool:
    if get_library_class_name(model, "timm.models"):
        return getattr(model, "num_classes", None) == 0
    return has_transformers_head(model, "Model")


def _build_task(evidence: TaskEvidence) -> Task:
    return Embedding(build_sentence_head(evidence.model, evidence.tokenizer))


EMBEDDING = TaskSpec(
    "embedding", _build_task, ("feature-extraction", "sentence-similarity"), _is_backbone
)
