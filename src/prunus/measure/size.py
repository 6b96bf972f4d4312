"""Parameter count, serialized size and sparsity of a model."""

import json
import math
from collections.abc import Sequence
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from prunus.measure.storage import (
    MASK_SUFFIX,
    VALUES_SUFFIX,
    collect_stored_state,
    count_mask_bytes,
    count_packed_values,
    find_non_persistent_buffers,
)
from prunus.structure.edits import is_uniform, qualify_name

# In safetensors' serialization order, which determines the offsets and so the header length.
_DTYPE_CODES = {
    torch.uint64: "U64",
    torch.int64: "I64",
    torch.float64: "F64",
    torch.complex64: "C64",
    torch.float32: "F32",
    torch.uint32: "U32",
    torch.int32: "I32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.uint16: "U16",
    torch.int16: "I16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_LAYER_TYPES = (
    nn.Linear,
    nn.modules.conv._ConvNd,
    nn.MultiheadAttention,
    nn.RNNBase,
    nn.RNNCellBase,
)


def count_parameters(model: nn.Module) -> int:
    """Return the number of parameters of `model`, counting tied parameters once."""
    return sum(parameter.numel() for parameter in model.parameters())


def compute_weight_bytes(model: nn.Module) -> int:
    """Return the size of `model`'s model.safetensors, including the header and packed tensors."""
    entries: list[tuple[torch.dtype, str, tuple[int, ...]]] = []
    tensors, is_checkpoint = collect_stored_state(model)[0], is_uniform(model)
    for name in tensors.keys() - (find_non_persistent_buffers(model) if is_checkpoint else ()):
        tensor = tensors[name]
        value_count = None if is_checkpoint else count_packed_values(tensor)
        if value_count is None:
            entries.append((tensor.dtype, name, tuple(tensor.shape)))
        else:
            entries.append((torch.uint8, name + MASK_SUFFIX, (count_mask_bytes(tensor.numel()),)))
            entries.append((tensor.dtype, name + VALUES_SUFFIX, (value_count,)))
    dtype_order = list(_DTYPE_CODES)
    header, end = {}, 0
    for dtype, name, shape in sorted(
        entries, key=lambda entry: (dtype_order.index(entry[0]), entry[1])
    ):
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": _DTYPE_CODES[dtype], "shape": shape, "data_offsets": [start, end]}
    header_bytes = len(json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode())
    return 8 + 8 * math.ceil(header_bytes / 8) + end


def is_layer(module: nn.Module) -> bool:
    """Return whether `module` is a linear, convolutional, attention or recurrent layer."""
    # transformers' Conv1D is a linear layer with a transposed weight.
    return isinstance(module, _LAYER_TYPES) or any(
        base.__name__ == "Conv1D" for base in type(module).__mro__
    )


def is_expert_stack(module: nn.Module, parameter: torch.Tensor) -> bool:
    """Return whether `parameter` stacks one weight matrix for each expert of `module`."""
    return parameter.ndim == 3 and len(parameter) == getattr(module, "num_experts", None)


def find_prunable_weights(model: nn.Module, keep: Sequence[str] = ()) -> dict[str, nn.Parameter]:
    """Return the weights of `model`'s layers by name, with tied weights listed once.

    Excludes weights in or under a module that matches a pattern in `keep`, and weights tied to
    such a module or to an embedding.
    """
    weights: dict[int, tuple[str, nn.Parameter]] = {}
    excluded_ids: set[int] = set()
    for path, module in model.named_modules(remove_duplicate=False):
        is_kept = _matches_keep(path, keep)
        for name, parameter in module.named_parameters(recurse=False):
            is_weight = is_layer(module) or is_expert_stack(module, parameter)
            if is_weight and not is_kept and parameter.ndim >= 2 and "bias" not in name:
                weights.setdefault(id(parameter), (qualify_name(path, name), parameter))
            else:
                excluded_ids.add(id(parameter))
    return dict(item for weight_id, item in weights.items() if weight_id not in excluded_ids)


def find_parametrized_weights(model: nn.Module, keep: Sequence[str] = ()) -> dict[str, Tensor]:
    """Return the layers' weights outside `keep` that a parametrization computes, by name.

    They count towards sparsity, but are not parameters, so no method can set them to zero.
    """
    with torch.no_grad():
        weights = {
            qualify_name(path, name): getattr(module, name)
            for path, module in model.named_modules()
            if is_layer(module) and not _matches_keep(path, keep)
            for name in getattr(module, "parametrizations", ())
        }
    return {name: weight for name, weight in weights.items() if weight.ndim >= 2}


def _matches_keep(path: str, keep: Sequence[str]) -> bool:
    return any(fnmatchcase(path, pattern) or fnmatchcase(path, f"{pattern}.*") for pattern in keep)


def compute_sparsity(model: nn.Module, keep: Sequence[str] = ()) -> float:
    """Return the fraction of `model`'s layers' weights, outside `keep`, that is exactly zero."""
    weights = (find_parametrized_weights(model, keep) | find_prunable_weights(model, keep)).values()
    element_count = sum(weight.numel() for weight in weights)
    zero_count = element_count - sum(int(torch.count_nonzero(weight)) for weight in weights)
    return zero_count / element_count if element_count else 0.0
