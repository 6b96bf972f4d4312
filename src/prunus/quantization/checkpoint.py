"""The entries of a transformers config that describe a model's quantized layers."""

import copy
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from prunus.quantization.int8 import find_quantized_layers
from prunus.quantization.packed import find_packed_layers
from prunus.quantization.weight_only import WeightOnlyQuantizer


def describe_quantization(model: nn.Module) -> dict[str, Any] | None:
    """Return the config entries with which `from_pretrained` reads the quantized layers of `model`.

    They are empty for a float model, and None if compressed-tensors cannot express the layers.
    """
    layers = find_packed_layers(model)
    if set(find_quantized_layers(model)) != layers.keys():
        return None
    targets = defaultdict(list)
    for name, layer in layers.items():
        has_partial_group = layer.matrix_shape[1] % (layer.weight_format.group_size or 1)
        if has_partial_group or not isinstance(layer, nn.Linear | nn.Embedding):
            return None
        storage = "naive-quantized" if layer.is_unpacked else "pack-quantized"
        targets[layer.weight_format, storage].append(name)
    packed_names = [name for name, layer in layers.items() if not layer.is_unpacked]
    if packed_names and not _can_initialize_without(model, packed_names):
        return None
    groups = {
        f"group_{index}": {
            "targets": names,
            "format": storage,
            "weights": {
                "num_bits": weight_format.bits,
                "type": "int",
                "symmetric": True,
                "strategy": "group" if weight_format.group_size else "channel",
                "group_size": weight_format.group_size,
            },
        }
        for index, ((weight_format, storage), names) in enumerate(targets.items())
    }
    storages = {storage for _, storage in targets}
    config = {
        "quant_method": "compressed-tensors",
        "format": storages.pop() if len(storages) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": [],
    }
    return {"quantization_config": config} if groups else {}


def supports_int4_checkpoint(model: nn.Module) -> bool:
    """Return whether `from_pretrained` could load the float `model` after int4 quantization."""
    layers = WeightOnlyQuantizer(model, is_uniform=True).options
    is_linear = all(isinstance(model.get_submodule(name), nn.Linear) for name in layers)
    return is_linear and _can_initialize_without(model, layers)


def _can_initialize_without(model: Any, layers: Iterable[str]) -> bool:
    """Return whether `from_pretrained` can initialize the class of `model` with `layers` packed.

    Some architectures, such as T5, read a layer's `weight` there, and a packed layer has none.
    """
    try:
        with torch.device("meta"):
            empty_model = type(model)(copy.deepcopy(model.config))
        for name in layers:
            del empty_model.get_submodule(name).weight
        empty_model.initialize_weights()
    except AttributeError:
        return False
    return True
