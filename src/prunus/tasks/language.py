"""Next-token prediction by causal language models and encoder-decoders."""

import sys
from itertools import takewhile
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from prunus.data.batch import Batch
from prunus.data.decoding import (
    IGNORE_INDEX,
    generate_sequences,
    get_decoding_options,
    get_end_token_ids,
    get_max_decoder_length,
    is_text_generator,
)
from prunus.data.outputs import Model, find_padding_mask
from prunus.data.prompts import TextGenerator, get_input_ids
from prunus.tasks.categorical import CategoricalTask
from prunus.tasks.classification import Classification
from prunus.tasks.libraries import get_library_class_name, has_transformers_head
from prunus.tasks.metrics import MetricAccumulator, RatioAccumulator
from prunus.tasks.spec import TaskEvidence, TaskSpec
from prunus.tasks.task import Task
from prunus.tasks.text_metrics import compute_rouge_l


class LanguageModeling(CategoricalTask):
    """Scored by perplexity. With `shift`, labels are aligned with the inputs, not the logits."""

    temperature = output_weight = 1.0
    higher_is_better = is_percentage = False
    predicts_text = True

    def __init__(self, name: str, vocabulary_size: int, shift: bool) -> None:
        super().__init__("perplexity", labelled=True)
        self.name, self.vocabulary_size, self.shift = name, vocabulary_size, shift

    def extract_labels(self, batch: Batch) -> Tensor:
        labels = get_input_ids(batch) if batch.target is None else batch.target
        labels = labels.long().where(labels >= 0, IGNORE_INDEX)
        if not self.shift:
            return labels
        mask = find_padding_mask(labels.shape, batch)
        if mask is not None:
            # With left padding, the first unpadded token has no context to be predicted from.
            labels = labels.where(mask & mask.roll(1, dims=1), IGNORE_INDEX)
        return F.pad(labels[:, 1:], (0, 1), value=IGNORE_INDEX)

    def align_logits(self, output: Any, labels: Tensor) -> Tensor:
        # Prompt tuning prepends virtual tokens, which have no labels.
        return self.extract_logits(output)[:, -labels.shape[1] :]

    def compute_predictions(self, model: Model, batch: Batch) -> Any:
        labels = self.extract_labels(batch)
        samples = zip(self.align_logits(batch.call_model(model), labels), labels, strict=True)
        return [float(F.cross_entropy(*sample, reduction="sum")) for sample in samples]

    def get_references(self, batch: Batch, original_predictions: Any) -> Any:
        return (self.extract_labels(batch) >= 0).sum(1)

    def create_accumulator(self, with_interval: bool) -> MetricAccumulator:
        return RatioAccumulator(lambda losses, token_counts: (losses, token_counts), np.exp)


class CausalLanguageModeling(LanguageModeling):
    """A decoder-only model. `generator` is None if it has no `generate` method.

    Every loss covers only the tokens that have a label: in a chat, those of the answers.
    """

    supports_finetuning = True

    def __init__(self, vocabulary_size: int, shift: bool, generator: TextGenerator | None) -> None:
        super().__init__("causal-lm", vocabulary_size, shift)
        self.generator = generator
        # A label term in distillation would adapt the model to the data, away from the original.
        self.labelled = False

    def get_token_mask(self, logits: Tensor, batch: Batch) -> Tensor | None:
        is_aligned = isinstance(batch.target, Tensor) and batch.target.shape == logits.shape[:2]
        if is_aligned and (is_labelled := self.extract_labels(batch) >= 0).any():
            return is_labelled
        return super().get_token_mask(logits, batch)


def get_causal_task(task: Task) -> CausalLanguageModeling | None:
    """Return `task`, or the task that it customizes, if that is a causal language model's."""
    base = getattr(task, "base", task)
    return base if isinstance(base, CausalLanguageModeling) else None


class TextGeneration(CategoricalTask):
    """An encoder-decoder, scored by the mean ROUGE-L of its greedily decoded text."""

    name = "seq2seq"
    metric_name = "ROUGE-L"
    temperature = output_weight = 1.0

    def __init__(self, model: nn.Module, labelled: bool, tokenizer: Any) -> None:
        super().__init__(self.metric_name, labelled)
        self.tokenizer = tokenizer
        self.max_length = get_max_decoder_length(model)
        self.end_token_ids = get_end_token_ids(model, tokenizer)
        self.decoding_options = get_decoding_options(model)
        self.decoding_options["eos_token_id"] = self.end_token_ids or None

    def compute_predictions(self, model: Model, batch: Batch) -> Any:
        # A degraded model may never emit an end token. Twice the reference length reveals that.
        max_length = min(2 * batch.kwargs["decoder_input_ids"].shape[1] + 8, self.max_length)
        prompt_length = self._count_prompt_tokens(batch)
        token_ids = generate_sequences(
            model, batch, prompt_length, max_length, self.decoding_options
        )
        return self._decode_texts(token_ids)

    def get_references(self, batch: Batch, original_predictions: Any) -> Any:
        return (
            original_predictions
            if self.compares_with_original
            else self._decode_texts(batch.target)
        )

    def create_accumulator(self, with_interval: bool) -> MetricAccumulator:
        return RatioAccumulator(lambda *texts: (list(map(compute_rouge_l, *texts)), 1))

    def _count_prompt_tokens(self, batch: Batch) -> int:
        """Return the number of leading decoder tokens, which select the language or the task."""
        special_ids = set(self.tokenizer.all_special_ids)
        special_ids -= {*self.end_token_ids, self.tokenizer.unk_token_id}
        samples = batch.kwargs["decoder_input_ids"][:, 1:].tolist()
        return 1 + min(len(list(takewhile(special_ids.__contains__, ids))) for ids in samples)

    def _decode_texts(self, token_ids: Tensor) -> list[str]:
        return [
            self.tokenizer.decode(ids[ids >= 0], skip_special_tokens=True)
            for ids in token_ids.cpu()
        ]


def build_decoder_task(
    evidence: TaskEvidence, task_class: type[TextGeneration] = TextGeneration
) -> Task | None:
    """Return `task_class` for an encoder-decoder with a tokenizer, else a task on its logits."""
    if evidence.values.ndim != 3:
        return None
    if evidence.tokenizer is not None and is_text_generator(evidence.model):
        return task_class(evidence.model, evidence.has_labels, evidence.tokenizer)
    vocabulary_size = evidence.values.shape[-1]
    if evidence.has_labels:
        return LanguageModeling(task_class.name, vocabulary_size, shift=False)
    task = Classification(vocabulary_size, labelled=False)
    task.tracks_classes = False
    return task


def _build_causal_task(evidence: TaskEvidence) -> Task | None:
    if evidence.values.ndim != 3:
        return None
    shift = (
        not evidence.has_labels
        or get_library_class_name(evidence.model, "transformers") is not None
    )
    model: Any = evidence.model
    generator = None
    if hasattr(model, "can_generate") and model.can_generate():
        # Models without position embeddings have no limit.
        max_length = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        end_token_ids = get_end_token_ids(model, evidence.tokenizer)
        generator = TextGenerator(
            evidence.tokenizer, end_token_ids, max_length or sys.maxsize, evidence.values.device
        )
    return CausalLanguageModeling(evidence.values.shape[-1], shift, generator)


CAUSAL_LM = TaskSpec(
    "causal-lm",
    _build_causal_task,
    ("text-generation",),
    lambda model: has_transformers_head(model, "ForCausalLM", "LMHeadModel"),
)
SEQ2SEQ = TaskSpec(
    "seq2seq", build_decoder_task, ("summarization", "translation"), is_text_generator
)
