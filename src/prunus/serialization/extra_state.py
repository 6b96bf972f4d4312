"""`state_dict` entries that are neither parameters nor buffers, saved without pickle.

They come from `get_extra_state` or from a `state_dict` hook. The manifest holds their structure,
and extra_state.safetensors holds their tensors.
"""

import base64
import warnings
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from prunus.errors import PrunusError, PrunusWarning, wrap_errors
from prunus.execution.digest import compute_digest
from prunus.serialization.manifest import StateValue
from prunus.structure.edits import get_named_tensors

_SEQUENCE_TYPES: dict[str, Any] = {
    cls.__name__: cls for cls in (list, tuple, set, frozenset, torch.Size)
}
_MAPPING_TYPES: dict[str, Any] = {cls.__name__: cls for cls in (dict, OrderedDict)}
_TENSOR_DECODERS: dict[str, Callable[[Tensor], Any]] = {
    "Tensor": lambda tensor: tensor,
    "ndarray": lambda tensor: tensor.cpu().numpy(),
    "generic": lambda tensor: tensor.cpu().numpy()[()],
}


def encode_extra_state(model: nn.Module) -> tuple[dict[str, StateValue], dict[str, Tensor]]:
    """Return the extra state of `model` by `state_dict` key, and the tensors that it references.

    Raises a PrunusError that names the key if a value has a type that requires pickle.
    """
    state = get_named_tensors(model)
    tensor_ids = {id(tensor) for tensor in state.values()}
    addresses = {(t.data_ptr(), t.shape) for t in state.values() if t.layout == torch.strided}
    entries, tensors = {}, dict[str, Tensor]()
    for key, value in model.state_dict(keep_vars=True).items():
        # A hook may list a parameter under another key.
        is_alias = isinstance(value, Tensor) and (
            id(value) in tensor_ids or (value.data_ptr(), value.shape) in addresses
        )
        if key.endswith("_extra_state") or not (key in state or is_alias):
            with wrap_errors(f"Cannot save the extra state {key!r}"):
                entries[key] = _encode_value(value, tensors)
    return entries, tensors


def restore_extra_state(
    model: nn.Module, entries: Mapping[str, StateValue], tensors: Mapping[str, Tensor]
) -> None:
    """Decode `entries`, which reference `tensors`, and load them into `model`."""
    if not entries:
        if any(type(m).get_extra_state is not nn.Module.get_extra_state for m in model.modules()):
            message = "The directory has no extra state, so `model` keeps its own."
            warnings.warn(message, PrunusWarning, stacklevel=4)
        return
    device = next(iter(get_named_tensors(model).values())).device
    tensors = {name: tensor.to(device) for name, tensor in tensors.items()}
    with wrap_errors("the extra state cannot be restored"):
        state: Any = OrderedDict((k, _decode_value(v, tensors)) for k, v in entries.items())
        # Without versions, modules would apply their migrations for old checkpoints.
        state._metadata = {
            name: {"version": module._version}
            for name, module in model.named_modules(remove_duplicate=False)
        }
        for key in model.load_state_dict(state, strict=False).unexpected_keys:
            if compute_digest(model.state_dict().get(key)) != compute_digest(state[key]):
                raise PrunusError(f"{key!r} differs, and the model has no set_extra_state for it")


def _encode_value(value: Any, tensors: dict[str, Tensor]) -> StateValue:
    """Return the manifest entry for `value`, and add its tensors to `tensors`."""
    cls = type(value)
    if value is None or cls in (bool, int, float, str):
        return StateValue(kind="scalar", value=value)
    if cls is bytes:
        return StateValue(kind="bytes", value=base64.b64encode(value).decode())
    if cls is torch.dtype:
        return StateValue(kind="dtype", value=str(value).removeprefix("torch."))
    if cls in _SEQUENCE_TYPES.values() or cls in _MAPPING_TYPES.values():
        items = value.items() if isinstance(value, dict) else value
        return StateValue(kind=cls.__name__, items=tuple(_encode_value(x, tensors) for x in items))
    for base in (Tensor, np.ndarray, np.generic):
        if isinstance(value, base):
            tensor = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
            name = str(len(tensors))
            tensors[name] = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
            return StateValue(kind=base.__name__, value=name)
    raise PrunusError(
        f"it contains a {cls.__qualname__}, which requires pickle. get_extra_state must return "
        "numbers, strings, bytes, tensors or arrays, in lists, tuples, sets or dicts"
    )


def _decode_value(entry: StateValue, tensors: Mapping[str, Tensor]) -> Any:
    if container := (_SEQUENCE_TYPES | _MAPPING_TYPES).get(entry.kind):
        return container([_decode_value(item, tensors) for item in entry.items])
    if entry.kind in _TENSOR_DECODERS:
        return _TENSOR_DECODERS[entry.kind](tensors[str(entry.value)])
    if entry.kind == "scalar":
        return entry.value
    if entry.kind == "bytes":
        return base64.b64decode(str(entry.value))
    if entry.kind == "dtype" and isinstance(dtype := vars(torch)[str(entry.value)], torch.dtype):
        return dtype
    raise PrunusError(f"its kind {entry.kind!r} is not supported")
