"""Decoder inputs and greedy decoding for transformers encoder-decoder models."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from prunus.data.batch import Batch
from prunus.data.outputs import use_evaluation_mode
from prunus.errors import PrunusError

IGNORE_INDEX = -100
_UNLABELLED_TOKEN_COUNT = 32
_DEFAULT_MAX_LENGTH = 512


def is_text_generator(model: Any) -> bool:
    """Return whether `model` is an encoder-decoder with a language modeling head."""
    is_encoder_decoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    # A PEFT wrapper always has `generate`, but forwards `can_generate` to its base model.
    return is_encoder_decoder and hasattr(model, "can_generate") and model.can_generate()


def get_end_token_ids(model: Any, tokenizer: Any) -> list[int]:
    """Return the ids that end a generated sequence, according to `tokenizer` and `model`."""
    token_ids = [getattr(tokenizer, "eos_token_id", None), *_get_token_ids(model, "eos_token_id")]
    return [token_id for token_id in token_ids if token_id is not None]


def get_max_decoder_length(model: Any) -> int:
    """Return the max number of tokens to decode with `model`."""
    if max_length := getattr(model.config, "max_target_positions", None):
        return max_length
    decoder_config = getattr(model.config, "decoder", model.config)
    position_count = getattr(decoder_config, "max_position_embeddings", None)
    return min(position_count or _DEFAULT_MAX_LENGTH, _DEFAULT_MAX_LENGTH)


def add_decoder_inputs(batch: Batch, model: Any) -> Batch:
    """Return `batch` with decoder inputs: its shifted labels, or text that `model` generates."""
    if not is_text_generator(model) or "decoder_input_ids" in batch.kwargs:
        return batch
    # Like `generate`, pad with the end token if there is no padding token.
    pad_id = [*_get_token_ids(model, "pad_token_id", "eos_token_id"), 0][0]
    if isinstance(batch.target, Tensor):
        token_ids, mask = _shift_labels(batch.target, model, pad_id), batch.target != IGNORE_INDEX
    else:
        with use_evaluation_mode(model):
            token_ids = model.generate(
                *batch.args,
                **batch.kwargs,
                max_new_tokens=_UNLABELLED_TOKEN_COUNT,
                num_beams=1,
                do_sample=False,
                return_dict_in_generate=True,
            )["sequences"]
        mask = token_ids != pad_id
        mask[:, 0] = True
    decoder_inputs = {"decoder_input_ids": token_ids, "decoder_attention_mask": mask.long()}
    return replace(batch, kwargs=decoder_inputs | batch.kwargs)


def _get_token_ids(model: Any, *names: str) -> list[int]:
    """Return the special token ids `names` from every config of `model`, in order of priority."""
    configs = model.config, model.generation_config, getattr(model.config, "decoder", None)
    values = [getattr(config, name, None) for name in names for config in configs]
    return [int(i) for value in values if value is not None for i in torch.tensor(value).view(-1)]


def _shift_labels(labels: Tensor, model: Any, pad_id: int) -> Tensor:
    """Return the decoder inputs from which `model` predicts `labels`."""
    # mBART starts with the last label, its language id. Some models lack this method, and it
    # raises if the special token ids are not in the top-level config.
    with suppress(AttributeError, ValueError):
        return model.prepare_decoder_input_ids_from_labels(labels=labels)
    start_ids = _get_token_ids(model, "decoder_start_token_id", "bos_token_id")
    if not start_ids:
        raise PrunusError("The decoder has no start token. Set config.decoder_start_token_id.")
    token_ids = labels.roll(1, dims=1)
    token_ids[:, 0] = start_ids[0]
    return token_ids.masked_fill(token_ids == IGNORE_INDEX, pad_id)


def get_decoding_options(model: Any) -> dict[str, Any]:
    """Return the arguments for which `generate` of `model` decodes once, from a given prefix."""
    options = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "use_cache": True}
    if not hasattr(model, "detect_language"):
        return options
    # Whisper restarts after a timestamp token. Without a language it also runs its encoder twice
    # to detect one, although the prefix then replaces it.
    language = next(iter(getattr(model.generation_config, "lang_to_id", ())), None)
    return options | {"force_unique_generate_call": True, "language": language}


def generate_sequences(
    model: Any, batch: Batch, prompt_length: int, max_length: int, options: dict[str, Any]
) -> Tensor:
    """Return the first `prompt_length` decoder tokens of `batch`, extended by `model.generate`."""
    inputs = {name: v for name, v in batch.kwargs.items() if name != "decoder_attention_mask"}
    inputs["decoder_input_ids"] = inputs["decoder_input_ids"][:, :prompt_length]
    limits = {"max_length": max_length, "max_new_tokens": None, "return_dict_in_generate": False}
    return model.generate(*batch.args, **(inputs | options | limits))
