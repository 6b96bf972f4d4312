"""Choose the padding under which a batched text model computes its unbatched outputs."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from prunus.data.batch import Batch
from prunus.data.decoding import is_text_generator
from prunus.data.outputs import get_main_output, run_model_checked
from prunus.errors import PrunusError

logger = logging.getLogger(__name__)

_PROBE_TEXTS = ("a good film", "the plot of the film is long, and the cast is good")
# Rounding errors vary by less than this factor, so only a larger gain overrides the tokenizer.
_MIN_ERROR_RATIO = 8


@dataclass(frozen=True)
class Padding:
    """How token sequences are batched. If `side` is None, only equal lengths share a batch."""

    side: str | None = "right"
    values: dict[str, int] = field(default_factory=dict)  # Keyed by model input; the default is 0.
    max_batch_size: int = 32

    def stack_inputs(self, inputs: Sequence[dict[str, list[int]]]) -> dict[str, Tensor]:
        """Return the tokenizer outputs `inputs` as padded (batch, tokens) tensors."""
        return {
            key: pad_sequence(
                [torch.tensor(row[key], dtype=torch.long) for row in inputs],
                batch_first=True,
                padding_value=self.values.get(key, 0),
                padding_side=self.side or "right",
            )
            for key in inputs[0]
        }


def get_padding_values(model: Any, tokenizer: Any) -> dict[str, int]:
    """Return the pad value of each input. Pooling and position ids use the config's pad id."""
    pad_id = getattr(model.config.get_text_config(), "pad_token_id", None)
    if pad_id is None or pad_id < 0:
        pad_id = tokenizer.pad_token_id or 0
    return {"input_ids": pad_id, "token_type_ids": tokenizer.pad_token_type_id}


def select_padding(model: Any, tokenizer: Any, max_length: int) -> Padding:
    """Return the padding that leaves the output of `model` on a probe text unchanged.

    The tokenizer's side is preferred. It is not always correct: left padding shifts absolute
    position embeddings, and some models (FNet) cannot mask padding on either side.
    """
    module = model.get_encoder() if is_text_generator(model) else model
    short, long = (
        dict(tokenizer(text, truncation=True, max_length=max_length)) for text in _PROBE_TEXTS
    )
    unpadded = Padding(None, get_padding_values(model, tokenizer))

    def compute_output(padding: Padding, *inputs: dict[str, list[int]]) -> Tensor:
        batch = Batch((), padding.stack_inputs(inputs), size=len(inputs)).to(model.device)
        return torch.atleast_1d(get_main_output(run_model_checked(module, batch))[0])

    expected = compute_output(unpadded, short)
    errors, epsilon = {}, torch.finfo(model.dtype).eps
    for side in ("right", "left"):
        try:
            output = compute_output(replace(unpadded, side=side), short, long)
        except PrunusError as error:
            logger.debug("Padding on the %s fails: %s", side, error)
            continue
        output = output[: len(expected)] if side == "right" else output[-len(expected) :]
        relative_error = (output - expected).norm() / expected.norm().clamp_min(1e-12)
        errors[side] = max(relative_error.item(), epsilon)
    if not errors:
        logger.info("The model rejects padded batches, so the batch size is 1")
        return replace(unpadded, max_batch_size=1)
    penalties = {s: 1 if s == tokenizer.padding_side else _MIN_ERROR_RATIO for s in errors}
    accurate_sides = [s for s in errors if errors[s] <= epsilon**0.5]
    if not accurate_sides:
        logger.info("Padding changes the model's output, so each batch has texts of one length")
        return unpadded
    side = min(accurate_sides, key=lambda s: errors[s] * penalties[s])
    logger.debug("Padding on the %s with %s", side, unpadded.values)
    return replace(unpadded, side=side)
