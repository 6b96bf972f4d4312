"""Physically remove the units and blocks that a selection omits."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from prunus.structure.edits import (
    Edits,
    SizeValue,
    apply_edits,
    copy_model,
    get_named_tensors,
    is_inside_modules,
)
from prunus.structure.groups import Indices, Selection
from prunus.structure.model_structure import Structure
from prunus.structure.parametrizations import restore_normalized_weights
from prunus.structure.trace import Axes

KeptIndices = dict[str, dict[int, list[int]]]


@dataclass
class CompressedModel:
    """A compressed model, and the original indices kept along each pruned axis, by tensor name.

    The tensors of a dropped module keep no indices. `quantized_modules` names the modules chosen
    for quantization, or is None if none have been chosen yet.
    """

    model: nn.Module
    kept: KeptIndices = field(default_factory=dict)
    quantized_modules: list[str] | None = None

    def compose_with(self, later: "CompressedModel") -> "CompressedModel":
        """Return `later`, which was pruned from this model, with indices into the original."""
        kept = {name: dict(axes) for name, axes in self.kept.items()}
        for name, axes in later.kept.items():
            for dim, indices in axes.items():
                earlier = kept.setdefault(name, {}).get(dim)
                kept[name][dim] = indices if earlier is None else [earlier[i] for i in indices]
        return CompressedModel(later.model, kept)


def get_kept_indices(axes: Axes, keep_mask: NDArray[np.bool_]) -> dict[int, Indices]:
    """Return the indices that `keep_mask` keeps along each of `axes` that is pruned."""
    masks = ((dim, keep_mask[axis]) for dim, axis in enumerate(axes) if axis is not None)
    return {dim: np.flatnonzero(mask) for dim, mask in masks if not mask.all()}


def select_indices(tensor: Tensor, indices: Iterable[tuple[int, Any]]) -> Tensor:
    """Return `tensor` indexed by each (dimension, kept indices) pair in `indices`."""
    for dim, kept in indices:
        tensor = tensor.index_select(dim, torch.as_tensor(kept, device=tensor.device))
    return tensor


@torch.no_grad()
def prune_model(
    model: nn.Module, structure: Structure, selection: Selection, *, copy_weights: bool = True
) -> CompressedModel:
    """Return a copy of `model`, analyzed as `structure`, pruned to `selection`.

    Unless `copy_weights` is set, unpruned parameters share storage with `model`.
    """
    keep_mask = structure.units.compute_keep_mask(selection)
    pruned_model = copy_model(model, share_weights=True)
    tensors = get_named_tensors(pruned_model)
    kept_by_id = {
        id(tensors[name]): get_kept_indices(v.axes, keep_mask)
        for name, v in structure.state.items()
    }
    kept: KeptIndices = {}
    values: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        if is_inside_modules(name, selection.dropped):
            kept[name] = {dim: [] for dim in range(tensor.ndim)}
        elif indices := kept_by_id.get(id(tensor)):
            kept[name] = {dim: index.tolist() for dim, index in indices.items()}
            values[name] = select_indices(tensor, indices.items())
        elif copy_weights:
            tensor.data = tensor.data.clone()
    edits = Edits(
        shapes={name: (tuple(tensors[name].shape), tuple(v.shape)) for name, v in values.items()},
        attributes=_compute_attribute_edits(pruned_model, structure, keep_mask),
        drops={b.module: b.drop for b in structure.blocks if b.module in selection.dropped},
    )
    apply_edits(pruned_model, edits, values)
    restore_normalized_weights(model, pruned_model, structure.traces, kept)
    return CompressedModel(pruned_model, {name: axes for name, axes in kept.items() if axes})


def _compute_attribute_edits(
    model: nn.Module, structure: Structure, keep_mask: NDArray[np.bool_]
) -> dict[str, tuple[SizeValue, SizeValue]]:
    """Return the (original, pruned) values of the attributes that `keep_mask` changes."""
    definitions = structure.coupling.definitions
    changes: dict[str, tuple[Any, Any]] = {}
    for attribute in definitions.terms:
        value = definitions.evaluate(attribute, lambda labels: int(keep_mask[labels].sum()))
        if value == attribute.value:
            continue
        if attribute.index is None:
            changes[attribute.path] = (attribute.value, value)
        else:
            module, _, name = attribute.path.rpartition(".")
            original = tuple(getattr(model.get_submodule(module), name))
            updated = list(changes.get(attribute.path, (original, original))[1])
            updated[attribute.index] = value
            changes[attribute.path] = (original, tuple(updated))
    return changes
