"""Validation and application of a manifest and its tensors to an unpruned model."""

from typing import Any

import torch
from torch import Tensor, nn

from prunus.errors import PrunusError
from prunus.measure.storage import find_non_persistent_buffers
from prunus.serialization.manifest import (
    AddBias,
    DropBlock,
    FactorLayer,
    Manifest,
    Resize,
    SetSize,
    WrapModule,
)
from prunus.serialization.quantized import apply_quantization_edits
from prunus.structure.edits import DropSpec, Edits, FactorSpec, apply_edits, get_named_tensors
from prunus.structure.wrappers import WRAPPER_TYPES, ResizeInput, Wrapper, can_wrap


def restore_model(model: nn.Module, manifest: Manifest, tensors: dict[str, Tensor]) -> None:
    """Apply `manifest` and `tensors` to `model` in place. An error leaves it partially modified."""
    factors = {
        e.module: FactorSpec(e.fresh, e.inputs, e.rank, e.outputs, e.bias)
        for e in manifest.select_edits(FactorLayer)
    }
    _check_factors(model, factors)
    apply_edits(model, Edits(factors=factors))
    edits = Edits(
        {e.tensor: (e.fresh, e.shape) for e in manifest.select_edits(Resize)},
        {e.attribute: (e.fresh, e.value) for e in manifest.select_edits(SetSize)},
        {e.module: e.length for e in manifest.select_edits(AddBias)},
        {e.module: DropSpec(e.gives, e.outputs) for e in manifest.select_edits(DropBlock)},
    )
    _check_edits(model, edits)
    apply_edits(model, edits)
    wrappers = tuple(
        WRAPPER_TYPES[e.edit](**e.model_dump(exclude={"edit"}))
        for e in manifest.select_edits(WrapModule)
    )
    _check_wrappers(model, wrappers)
    apply_edits(model, Edits(wrappers=wrappers))
    apply_quantization_edits(model, manifest)
    _check_tensors(model, tensors, manifest.ties)
    _assign_tensors(model, tensors, manifest)
    model.eval()


def _check_factors(model: nn.Module, factors: dict[str, FactorSpec]) -> None:
    state = get_named_tensors(model)
    for name, factor in factors.items():
        weight = state.get(f"{name}.weight")
        if weight is None or weight.ndim != 2:
            raise PrunusError(f"the model has no linear layer {name!r} to factor")
        if weight.shape != factor.fresh:
            shapes = f"{tuple(weight.shape)}, but the original had {factor.fresh}"
            raise PrunusError(f"{name}.weight has the shape {shapes}")
        min_size, max_size = sorted((factor.inputs, factor.outputs))
        if not 0 < factor.rank <= min_size <= min(weight.shape) or max_size > max(weight.shape):
            raise PrunusError(
                f"{name} must have nonempty factors that are no larger than its weight"
            )


def _check_edits(model: nn.Module, edits: Edits) -> None:
    state = get_named_tensors(model)
    modules = dict(model.named_modules(remove_duplicate=False))
    for name, (fresh, shape) in edits.shapes.items():
        if name not in state:
            raise PrunusError(f"the model has no tensor {name!r}")
        if state[name].shape != fresh:
            actual = tuple(state[name].shape)
            raise PrunusError(f"{name} has the shape {actual}, but the original had {fresh}")
        if len(shape) != len(fresh) or any(a > b for a, b in zip(shape, fresh, strict=True)):
            raise PrunusError(f"{name} cannot be pruned from {fresh} to {shape}")
    max_axis_size = max((size for tensor in state.values() for size in tensor.shape), default=0)
    for path, (original, value) in edits.attributes.items():
        owner, _, name = path.rpartition(".")
        current = _as_size_tuple(vars(modules[owner]).get(name)) if owner in modules else None
        if current is None or current != _as_size_tuple(original):
            raise PrunusError(f"the model has no size attribute {path!r} that equals {original}")
        if any(
            abs(size) > max(max_axis_size, *map(abs, current), 0)
            for size in _as_size_tuple(value) or ()
        ):
            raise PrunusError(f"{path} cannot grow from {original} to {value}")
    for name, length in edits.biases.items():
        weight = state.get(f"{name}.weight".lstrip("."))
        if weight is None or getattr(modules[name], "bias", True) is not None:
            raise PrunusError(f"{name!r} is not a layer without a bias")
        if length > weight.numel():
            raise PrunusError(f"{name} cannot have a bias of length {length:,}")
    for name in edits.drops:
        if not name or name not in modules:
            raise PrunusError(f"the model has no block {name!r} to drop")


def _check_wrappers(model: nn.Module, wrappers: tuple[Wrapper, ...]) -> None:
    modules = dict(model.named_modules())
    for wrapper in wrappers:
        name, kind = wrapper.module, nn.Conv2d if isinstance(wrapper, ResizeInput) else nn.Module
        if not isinstance(modules.get(name), kind) or not can_wrap(model, name):
            raise PrunusError(f"the model has no {kind.__name__} {name!r} for {wrapper.edit}")


def _as_size_tuple(value: Any) -> tuple[int, ...] | None:
    items = tuple(value) if isinstance(value, tuple | list) else (value,)
    return items if all(type(item) is int for item in items) else None


def _check_tensors(model: nn.Module, tensors: dict[str, Tensor], ties: dict[str, str]) -> None:
    state, transient = get_named_tensors(model), find_non_persistent_buffers(model)
    if missing := state.keys() - tensors.keys() - ties.keys() - transient:
        raise PrunusError(f"the saved weights lack {min(missing)!r}")
    for name, source in ({name: name for name in tensors} | ties).items():
        if name not in state and name not in _list_unset_buffers(model):
            raise PrunusError(f"the model has no tensor {name!r}")
        if source not in tensors or (name in ties and name in tensors):
            raise PrunusError(f"{name} cannot be tied to {source!r}")
        saved, existing = tensors[source], state.get(name)
        # A cache may have been filled, or resized, after construction.
        if existing is None or name in transient:
            continue
        if saved.shape != existing.shape:
            shapes = f"{tuple(saved.shape)}, but the model requires {tuple(existing.shape)}"
            raise PrunusError(f"the saved {name} has the shape {shapes}")
        if saved.dtype != existing.dtype and not (
            saved.is_floating_point() and existing.is_floating_point()
        ):
            raise PrunusError(
                f"the saved {name} is {saved.dtype}, but the model requires {existing.dtype}"
            )


def _list_unset_buffers(model: nn.Module) -> set[str]:
    return {
        f"{path}.{name}".lstrip(".")
        for path, module in model.named_modules(remove_duplicate=False)
        for name, buffer in module._buffers.items()
        if buffer is None
    }


def _assign_tensors(model: nn.Module, tensors: dict[str, Tensor], manifest: Manifest) -> None:
    state = get_named_tensors(model)
    device = next((t.device for t in state.values() if not t.is_meta), torch.device("cpu"))
    assigned: dict[str, Tensor] = {}
    reused_ids: set[int] = set()
    for name, value in tensors.items():
        existing = state.get(name)
        value = value.to(device if existing is None or existing.is_meta else existing.device)
        if name in manifest.channels_last and value.ndim == 4:
            value = value.to(memory_format=torch.channels_last)
        if existing is not None and not existing.is_meta and id(existing) not in reused_ids:
            # The model may hold other references to this object.
            existing.data, value = value, existing
            reused_ids.add(id(existing))
        elif isinstance(existing, nn.Parameter):
            value = nn.Parameter(value, existing.requires_grad)
        assigned[name] = value
    for name, source in ({name: name for name in tensors} | manifest.ties).items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, assigned[source])
