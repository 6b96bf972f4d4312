"""Selection of the tensors to save, and bitmask packing of sparse tensors."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from prunus.structure.edits import get_edits, get_named_tensors

MASK_SUFFIX, VALUES_SUFFIX = ":mask", ":values"

# The second safetensors header entry and the manifest entry of a packed tensor.
_PACKING_OVERHEAD_BYTES = 256
_MAX_PACKED_FRACTION = 0.9
_MAX_SAVED_TABLE_ELEMENTS = 2**16


def find_non_persistent_buffers(model: nn.Module) -> set[str]:
    """Return the names of the buffers of `model` that `state_dict` omits."""
    return {
        f"{path}.{name}".lstrip(".")
        for path, module in model.named_modules(remove_duplicate=False)
        for name in module._non_persistent_buffers_set
    }


def collect_stored_state(model: nn.Module) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the unique tensors of `model` to save, and a map from tied names to saved names.

    Non-persistent buffers are included, since they may have been pruned or cast. Large unpruned
    masks and index tables are omitted, because the model's constructor recreates them.
    """
    recreated_names = find_non_persistent_buffers(model) - get_edits(model).shapes.keys()
    tensors: dict[str, Tensor] = {}
    ties: dict[str, str] = {}
    saved_name_by_id: dict[int, str] = {}
    for name, tensor in get_named_tensors(model).items():
        if (
            name in recreated_names
            and not tensor.is_floating_point()
            and tensor.numel() > _MAX_SAVED_TABLE_ELEMENTS
        ):
            continue
        saved_name = saved_name_by_id.setdefault(id(tensor), name)
        if saved_name == name:
            tensors[name] = tensor.detach()
        else:
            ties[name] = saved_name
    return tensors, ties


def count_packed_values(tensor: Tensor) -> int | None:
    """Return the nonzero count of `tensor`, or None if packing would save under 10% of it."""
    if tensor.ndim < 2 or tensor.is_meta:
        return None
    value_count = int(torch.count_nonzero(tensor))
    packed_bytes = (
        value_count * tensor.element_size()
        + count_mask_bytes(tensor.numel())
        + _PACKING_OVERHEAD_BYTES
    )
    return value_count if packed_bytes <= _MAX_PACKED_FRACTION * tensor.nbytes else None


def count_mask_bytes(element_count: int) -> int:
    """Return the size of a bitmask over `element_count` entries."""
    return (element_count + 7) // 8


def pack_tensor(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Return the bitmask of the nonzero entries of `tensor`, and their values in order."""
    flat = tensor.cpu().flatten()
    is_nonzero = flat != 0
    return torch.from_numpy(np.packbits(is_nonzero.numpy())), flat[is_nonzero]


def unpack_tensor(mask: Tensor, values: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return the dense tensor of `shape` for `mask` and `values`; raise ValueError on mismatch."""
    element_count = math.prod(shape)
    if mask.dtype != torch.uint8 or mask.shape != (count_mask_bytes(element_count),):
        raise ValueError(f"its mask does not match the shape {shape}")
    is_nonzero = torch.from_numpy(np.unpackbits(mask.numpy(), count=element_count)).bool()
    if values.shape != (int(is_nonzero.count_nonzero()),):
        raise ValueError("its value count differs from the number of set bits in its mask")
    return values.new_zeros(element_count).masked_scatter_(is_nonzero, values).reshape(shape)
