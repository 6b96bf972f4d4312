"""A synthetic input for inspecting a model without data."""

import io
from typing import Any

import numpy as np
from torch import nn

from prunus.data.batch import Batch
from prunus.errors import PrunusError, import_optional
from prunus.sources.encoders import Cells
from prunus.sources.options import DataOptions
from prunus.sources.preprocessing import build_encoder, infer_modality, select_task

_SENTENCE = "The orchard was pruned in late winter, before the sap began to rise again. "
_SAMPLING_RATE, _AUDIO_SECONDS = 16_000, 5


def build_dummy_batches(model: nn.Module, options: DataOptions) -> list[Batch]:
    """Return one batch of a typical image, text or waveform, preprocessed for `model`."""
    modality, task = infer_modality(model), select_task(model, options)
    if modality == "numeric":
        raise PrunusError(
            f"{type(model).__name__} has no tokenizer or preprocessing, so its input shape is "
            "unknown. Pass --data or --example file.py:factory."
        )
    rng = np.random.default_rng(0)
    inputs: dict[str, Any] = {"text": _SENTENCE * 4}
    if modality == "image":
        file = io.BytesIO()
        pixels = rng.integers(256, size=(480, 640, 3), dtype=np.uint8)
        import_optional("PIL.Image", "vision").fromarray(pixels).save(file, "BMP")
        inputs = {"image": file.getvalue()}
    elif modality == "audio":
        noise = rng.normal(0, 0.1, _SAMPLING_RATE * _AUDIO_SECONDS)
        inputs = {"audio": {"array": noise, "sampling_rate": _SAMPLING_RATE}}
    elif task == "question-answering":
        inputs = {"question": "When?"} | inputs
    encoder = build_encoder(model, modality, task, options)
    return list(encoder.build_batches([encoder.encode_row(Cells(inputs))]))[:1]
