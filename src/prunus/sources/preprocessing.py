"""Build the encoder and label parser of a model from its own tokenizer, processor or transforms."""

import copy
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from prunus.data.sentence_files import INPUT_CONFIG_FILE, get_sentence_config
from prunus.errors import import_optional, wrap_errors
from prunus.serialization.source_metadata import get_model_name, get_processor
from prunus.sources import encoders, text_encoders
from prunus.sources.models import get_torchvision_weights
from prunus.sources.options import DataOptions
from prunus.sources.padding import Padding, get_padding_values, select_padding
from prunus.sources.questions import QuestionEncoder
from prunus.sources.retrieval import build_retrieval_encoder
from prunus.tasks.libraries import has_transformers_head
from prunus.tasks.registry import get_declared_task_name, resolve_task_name

logger = logging.getLogger(__name__)

_MODALITIES = {"pixel_values": "image", "input_values": "audio", "input_features": "audio"}
_DEFAULT_MAX_LENGTH = 512
# The logits of a language model take (tokens x vocabulary) floats per sample.
_LANGUAGE_MODEL_BATCH_SIZE = 2


def infer_modality(model: Any) -> str:
    """Return "image", "audio" or "text", or "numeric" if `model` has no preprocessing."""
    if hasattr(model, "main_input_name") and get_processor(model) is not None:
        return _MODALITIES.get(model.main_input_name, "text")
    if hasattr(model, "pretrained_cfg") or get_torchvision_weights(get_model_name(model)):
        return "image"
    return "numeric"


def select_task(model: Any, options: DataOptions) -> str | None:
    """Return the task that determines the meaning of labels, or None if it is unknown."""
    if options.task:
        return resolve_task_name(options.task)
    has_one_output = getattr(getattr(model, "config", None), "num_labels", 0) == 1
    return get_declared_task_name(model) or ("regression" if has_one_output else None)


def build_encoder(
    model: Any, modality: str, task: str | None, options: DataOptions
) -> encoders.Encoder:
    """Return the encoder that converts cells of `modality` to the inputs of `model`."""
    if modality == "numeric":
        dtypes = (p.dtype for p in model.parameters() if p.is_floating_point())
        return encoders.NumericEncoder(next(dtypes, torch.float32))
    processor = get_processor(model)
    if modality == "image":
        transform = _build_image_transform(model, processor)
        if task == "segmentation":
            return encoders.SegmentationEncoder(transform, transforms_mask=processor is not None)
        image_class = encoders.DetectionEncoder if task == "detection" else encoders.ImageEncoder
        return image_class(transform)
    if modality == "audio":
        return encoders.AudioEncoder(getattr(processor, "feature_extractor", processor))

    tokenizer = getattr(processor, "tokenizer", processor)
    max_length = _get_max_length(model, tokenizer, options)
    if options.max_length and max_length < options.max_length:
        logger.warning("--max-length is reduced to the model's limit of %d tokens", max_length)
    text_class = text_encoders.TextEncoder
    if task == "causal-lm":
        # Under causal attention, right padding cannot affect an earlier token.
        values = get_padding_values(model, tokenizer)
        padding = Padding("right", values, _LANGUAGE_MODEL_BATCH_SIZE)
        return text_encoders.LanguageModelEncoder(tokenizer, max_length, padding, options.prefix)
    if task in ("embedding", "reranking"):
        padding = select_padding(model, tokenizer, max_length)
        return build_retrieval_encoder(model, task, tokenizer, max_length, padding, options.prefix)
    if task == "question-answering":
        text_class = QuestionEncoder
    elif has_transformers_head(model, "TokenClassification"):
        text_class = text_encoders.TaggingEncoder
    padding = select_padding(model, tokenizer, max_length)
    return text_class(tokenizer, max_length, padding, options.prefix)


def build_target_tokenizer(model: Any, task: str, options: DataOptions) -> Callable[[Any], Any]:
    """Return a function that converts a target text or transcript to token ids."""
    processor = get_processor(model)
    tokenizer = getattr(processor, "tokenizer", processor)
    if task == "seq2seq":
        return partial(_tokenize_target, tokenizer, _get_max_length(model, tokenizer, options))
    if getattr(getattr(model, "generation_config", None), "is_multilingual", False):
        tokenizer = copy.deepcopy(tokenizer)
        with wrap_errors(f"--language cannot be {options.language!r}"):
            tokenizer.set_prefix_tokens(language=options.language, task="transcribe")
    return partial(_tokenize_transcript, tokenizer, model.config)


def _get_max_length(model: Any, tokenizer: Any, options: DataOptions) -> int:
    # Models with relative positions have no limit; XLNet reports -1.
    position_count = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    sentence_length = get_sentence_config(model, INPUT_CONFIG_FILE).get("max_seq_length")
    requested_length = options.max_length or _DEFAULT_MAX_LENGTH
    limits = (requested_length, position_count, sentence_length or tokenizer.model_max_length)
    return min(limit for limit in limits if limit > 0)


def _build_image_transform(model: Any, processor: Any) -> Callable[..., Any]:
    if processor is not None:
        return partial(_apply_image_processor, getattr(processor, "image_processor", processor))
    if weights := get_torchvision_weights(get_model_name(model)):
        return weights.transforms()
    timm_data = import_optional("timm.data", "vision")
    return timm_data.create_transform(**timm_data.resolve_model_data_config(model))


def _apply_image_processor(processor: Any, image: Any, **options: Any) -> dict[str, Any]:
    features = processor(image, return_tensors="pt", **options)
    return {name: tensor[0] for name, tensor in features.items()}


def _tokenize_target(tokenizer: Any, max_length: int, cell: Any) -> list[int]:
    text = text_encoders.require_text(cell, "target")
    return tokenizer(text_target=text, truncation=True, max_length=max_length)["input_ids"]


def _tokenize_transcript(tokenizer: Any, config: Any, cell: Any) -> list[int]:
    text = text_encoders.require_text(cell, "transcript")
    if config.is_encoder_decoder:
        ids = tokenizer(text)["input_ids"]
        return ids[1:] if ids[0] == config.decoder_start_token_id else ids
    # A CTC vocabulary has one letter case and little punctuation.
    candidates = [tokenizer(cased)["input_ids"] for cased in (text, text.upper(), text.lower())]
    ids = min(candidates, key=lambda candidate: candidate.count(tokenizer.unk_token_id))
    return [token for token in ids if token != tokenizer.unk_token_id]
