"""Search for the `Origin` that rebuilds a model, by comparison with each candidate."""

import math
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from typing import Any

from torch import Tensor, nn

from prunus.quantization.int8 import dequantize_model
from prunus.serialization.construction import limit_construction
from prunus.serialization.layers import build_layer, describe_layer
from prunus.serialization.libraries import build_model, infer_candidate_origins, is_numeric_setting
from prunus.serialization.manifest import LayerDefinition, Origin
from prunus.structure.edits import (
    Dropped,
    Edits,
    apply_edits,
    copy_model,
    get_edits,
    get_named_tensors,
    qualify_name,
)
from prunus.structure.wrappers import set_wrappers

# These attributes are saved separately or do not affect the outputs.
_IGNORED_ATTRIBUTES = {
    *vars(nn.Module()),
    *("config", "generation_config", "pretrained_cfg", "default_cfg"),
    *("feature_info", "name_or_path", "warnings_issued", "all_tied_weights_keys"),
    *("_model_args", "pretrained_model_args", "save_pretrained"),
}
_MAX_DEPTH = 4


@dataclass
class _OriginChanges:
    layers: dict[str, LayerDefinition] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.layers) + len(self.settings)


def find_origin(model: nn.Module) -> Origin | None:
    """Return the origin that matches the unpruned `model` with the fewest changes, or None.

    A match has the same classes, tensor shapes, attributes and hooks in every module.
    """
    best: tuple[Origin, _OriginChanges] | None = None
    # A model that its library cannot rebuild is still saved, and requires `model=` to load.
    with suppress(Exception):
        unpruned = _undo_edits(model)
        for candidate in infer_candidate_origins(unpruned):
            changes = _find_changes(unpruned, build_model(candidate), "")
            if changes is not None and (best is None or len(changes) < len(best[1])):
                best = candidate, changes
                if not changes:
                    break
    if best is None:
        return None
    return best[0].model_copy(update=vars(best[1]))


def _undo_edits(model: nn.Module) -> nn.Module:
    """Return a copy of `model` with its unpruned shapes and sizes, and placeholder weights."""
    edits = get_edits(model)
    copy = copy_model(dequantize_model(model, keeps_values=False), share_weights=True)
    state = get_named_tensors(copy)
    inverse_edits = Edits(
        {name: (current, fresh) for name, (fresh, current) in edits.shapes.items()},
        {name: (current, fresh) for name, (fresh, current) in edits.attributes.items()},
    )
    placeholders = {
        name: state[name].new_zeros(()).expand(pair[0]) for name, pair in edits.shapes.items()
    }
    apply_edits(copy, inverse_edits, placeholders)
    for wrapper in edits.wrappers:
        set_wrappers(copy.get_submodule(wrapper.module), ())
    for owner in edits.biases:
        copy.get_submodule(owner).register_parameter("bias", None)
    for name, factor in edits.factors.items():
        outputs, inputs = factor.fresh
        copy.set_submodule(name, nn.Linear(inputs, outputs, factor.bias, device="meta"))
    return copy


def _find_changes(expected: nn.Module, actual: nn.Module, path: str) -> _OriginChanges | None:
    if isinstance(expected, Dropped):
        return _OriginChanges()
    if (changes := _find_inner_changes(expected, actual, path)) is not None:
        return changes
    if not path or (layer := describe_layer(expected)) is None:
        return None
    with limit_construction(math.inf):
        replacement = build_layer(layer)
    if (
        changes := _find_inner_changes(expected, replacement, path, allow_replacement=False)
    ) is None:
        return None
    return _OriginChanges({path: layer}, changes.settings)


def _find_inner_changes(
    expected: nn.Module, actual: nn.Module, path: str, allow_replacement: bool = True
) -> _OriginChanges | None:
    """Return the changes within `actual` that make it match `expected`, or None."""
    if _compute_signature(expected) != _compute_signature(actual):
        return None
    changes = _OriginChanges()
    for name, value in vars(expected).items():
        if name in _IGNORED_ATTRIBUTES:
            continue
        if name not in vars(actual):
            if callable(value) and hasattr(actual, name):  # a patched method
                return None
        elif _normalize_value(value) != _normalize_value(vars(actual)[name]):
            if name.startswith("_") or not (
                is_numeric_setting(value) and is_numeric_setting(vars(actual)[name])
            ):
                return None
            changes.settings[qualify_name(path, name)] = _normalize_value(value)
    for name, child in expected._modules.items():
        if child is None or isinstance(child, Dropped):
            continue
        compare = (
            _find_changes
            if allow_replacement
            else partial(_find_inner_changes, allow_replacement=False)
        )
        child_changes = compare(child, actual.get_submodule(name), qualify_name(path, name))
        if child_changes is None:
            return None
        changes.layers |= child_changes.layers
        changes.settings |= child_changes.settings
    return changes


def _compute_signature(module: nn.Module) -> tuple[Any, ...]:
    tensors = module._parameters | module._buffers
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    return (
        # By name, because a parametrized module has a class of its own.
        (type(module).__module__, type(module).__qualname__),
        {name: tensor.shape for name, tensor in tensors.items() if tensor is not None},
        [name for name, child in module._modules.items() if child is not None],
        # transformers registers its own hooks on the first request for hidden states.
        [
            _normalize_value(h)
            for h in hooks
            if not getattr(h, "__module__", "").startswith("transformers.")
        ],
    )


def _normalize_value(value: Any, depth: int = 0) -> Any:
    """Return a representation of `value` that compares equal for equivalent attributes."""
    normalize_child = partial(_normalize_value, depth=depth + 1)
    if value is None or isinstance(value, bool | int | float | str | Enum):
        return value
    if isinstance(value, Tensor):
        return "tensor", tuple(value.shape)
    if isinstance(value, nn.Module) or depth > _MAX_DEPTH or hasattr(value, "_attn_implementation"):
        return type(value).__qualname__
    if isinstance(value, tuple | list):
        return tuple(map(normalize_child, value))
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    if isinstance(value, dict):
        return {key: normalize_child(item) for key, item in value.items()}
    if isinstance(value, partial):
        return normalize_child((value.func, value.args, value.keywords))
    if hasattr(value, "__qualname__"):
        return getattr(value, "__module__", None), value.__qualname__
    state = normalize_child(vars(value)) if hasattr(value, "__dict__") else str(value)
    return type(value).__qualname__, state
