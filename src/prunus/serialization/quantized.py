"""The manifest entries of quantized layers."""

from typing import Any

import torch
from torch import nn

from prunus.errors import PrunusError
from prunus.quantization.groups import WeightFormat
from prunus.quantization.int8 import find_quantizable_layers, find_quantized_layers, quantize_layer
from prunus.quantization.packed import find_packed_layers, is_packable, pack_layer
from prunus.serialization.manifest import Manifest, StoreInt8, StorePacked


def list_quantization_edits(model: nn.Module) -> list[StoreInt8 | StorePacked]:
    """Return an edit for each quantized layer of `model`."""
    packed = find_packed_layers(model)
    return [
        *(StoreInt8(module=name) for name in find_quantized_layers(model) if name not in packed),
        *(
            StorePacked.model_validate(
                vars(layer.weight_format)
                | {"module": name, "unpacked": layer.is_unpacked}
                | {"dtype": str(layer.weight_dtype).removeprefix("torch.")}
            )
            for name, layer in packed.items()
        ),
    ]


def apply_quantization_edits(model: nn.Module, manifest: Manifest) -> None:
    """Give the layers of `model` the quantized tensors of `manifest`, for the caller to fill."""
    layers: dict[str, Any] = {n: model.get_submodule(n) for n in find_quantizable_layers(model)}
    for edit in manifest.select_edits(StoreInt8):
        if edit.module not in layers:
            raise PrunusError(f"{edit.module!r} is not a layer that supports int8")
        quantize_layer(layers[edit.module])
    for packed in manifest.select_edits(StorePacked):
        if (layer := layers.get(packed.module)) is None or not is_packable(layer):
            raise PrunusError(f"{packed.module!r} is not a layer that supports packed weights")
        pack_layer(
            layer, WeightFormat(packed.bits, packed.group_size), None, is_unpacked=packed.unpacked
        )
        layer.weight_dtype = getattr(torch, packed.dtype)
