"""Speech recognition, scored by word error rate."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from prunus.data.batch import Batch
from prunus.data.decoding import is_text_generator
from prunus.data.outputs import Model
from prunus.tasks.categorical import CategoricalTask
from prunus.tasks.language import TextGeneration, build_decoder_task
from prunus.tasks.libraries import get_config_value, has_transformers_head
from prunus.tasks.metrics import MetricAccumulator, RatioAccumulator
from prunus.tasks.spec import TaskEvidence, TaskSpec
from prunus.tasks.task import Task
from prunus.tasks.text_metrics import count_word_errors

_CHANCE_ERROR_RATE = 90


class _SpeechRecognition(CategoricalTask):
    """A task whose predictions and references are transcripts."""

    name = "speech-recognition"
    metric_name = "word error rate"
    higher_is_better = False
    temperature = 1.0

    def create_accumulator(self, with_interval: bool) -> MetricAccumulator:
        return RatioAccumulator(count_word_errors, empty_ratio=0.0)

    def is_near_chance(self, score: float, sample_count: int) -> bool:
        return score >= _CHANCE_ERROR_RATE


class CtcRecognition(_SpeechRecognition):
    """One token or `blank_id` for each frame. Without a `tokenizer`, each token is a word."""

    def __init__(self, labelled: bool, tokenizer: Any, blank_id: int) -> None:
        super().__init__("token error rate" if tokenizer is None else self.metric_name, labelled)
        self.tokenizer, self.blank_id = tokenizer, blank_id

    def compute_loss(self, output: Any, batch: Batch) -> Tensor:
        if not self.labelled:
            return super().compute_loss(output, batch)
        log_probabilities, is_label = self.extract_logits(output).log_softmax(-1), batch.target >= 0
        return F.ctc_loss(
            log_probabilities.transpose(0, 1),
            batch.target[is_label],
            _count_frames(log_probabilities, batch),
            is_label.sum(1),
            blank=self.blank_id,
            zero_infinity=True,
        )

    def compute_predictions(self, model: Model, batch: Batch) -> Any:
        token_ids = self.extract_logits(batch.call_model(model)).argmax(-1)
        samples = zip(token_ids, _count_frames(token_ids, batch), strict=True)
        return [self._decode_text(ids[:count].unique_consecutive()) for ids, count in samples]

    def get_references(self, batch: Batch, original_predictions: Any) -> Any:
        if self.compares_with_original:
            return original_predictions
        return [self._decode_text(token_ids) for token_ids in batch.target]

    def _decode_text(self, token_ids: Tensor) -> str:
        ids = token_ids[(token_ids >= 0) & (token_ids != self.blank_id)].tolist()
        if self.tokenizer is None:
            return " ".join(map(str, ids))
        return self.tokenizer.decode(ids, group_tokens=False)


class DecoderRecognition(_SpeechRecognition, TextGeneration):
    """An encoder-decoder that generates the transcript, such as Whisper."""

    def supports_token_margins(self, batch: Batch) -> bool:
        target, token_ids = batch.target, batch.kwargs["decoder_input_ids"]
        return isinstance(target, Tensor) and target.shape == token_ids.shape


def _count_frames(output: Tensor, batch: Batch) -> Tensor:
    """Return the number of unpadded frames of each sample, assuming evenly spaced frames."""
    frame_count = output.shape[1]
    if not batch.padding_masks:
        return torch.full((len(output),), frame_count)
    return (batch.padding_masks[0].float().mean(1) * frame_count).ceil().long()


def _build_task(evidence: TaskEvidence) -> Task | None:
    if is_text_generator(evidence.model):
        return build_decoder_task(evidence, DecoderRecognition)
    if evidence.values.ndim != 3:
        return None
    blank_id = get_config_value(evidence.model, "pad_token_id") or 0
    return CtcRecognition(evidence.has_labels, evidence.tokenizer, blank_id)


def _is_speech_model(model: nn.Module) -> bool:
    if is_text_generator(model):
        return getattr(model, "main_input_name", None) in ("input_features", "input_values")
    return has_transformers_head(model, "ForCTC")


SPEECH_RECOGNITION = TaskSpec(
    "speech-recognition", _build_task, ("automatic-speech-recognition",), _is_speech_model
)
