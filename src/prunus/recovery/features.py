"""Compare a pruned model's intermediate features with the same channels of the original's."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from prunus.data.batch import Batch
from prunus.data.outputs import mask_padding
from prunus.structure.edits import Dropped, qualify_name
from prunus.structure.pruning import KeptIndices
from prunus.structure.wrappers import MergeTokens, get_wrappers
from prunus.tasks.losses import compute_relative_square_error

_CONTAINERS = (nn.Sequential, nn.ModuleList)
_MAX_FEATURES = 32


def select_feature_modules(model: nn.Module) -> list[str]:
    """Return the names of up to 32 evenly spaced blocks of `model`, including the last.

    A model that merges tokens has none, because the order of its tokens depends on its weights.
    """
    if any(isinstance(w, MergeTokens) for module in model.modules() for w in get_wrappers(module)):
        return []
    names = list(_find_blocks(model, ""))
    indices = {-(-len(names) * (i + 1) // _MAX_FEATURES) - 1 for i in range(_MAX_FEATURES)}
    return [name for index, name in enumerate(names) if index in indices]


def _find_blocks(module: nn.Module, prefix: str) -> Iterator[str]:
    """Yield the outermost children of containers in `module` that have several weight matrices."""
    for name, child in module.named_children():
        is_element = isinstance(module, _CONTAINERS) and not isinstance(child, _CONTAINERS)
        if is_element and sum(p.ndim > 1 for p in child.parameters()) > 1:
            yield qualify_name(prefix, name)
        else:
            yield from _find_blocks(child, qualify_name(prefix, name))


@contextlib.contextmanager
def capture_features(model: nn.Module, names: Sequence[str]) -> Iterator[dict[str, Tensor]]:
    """Yield a dict that receives the first output of each module of `model` in `names`."""
    features: dict[str, Tensor] = {}

    def store_output(name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
        first = output[0] if isinstance(output, tuple | list) and output else output
        if isinstance(first, Tensor) and first.is_floating_point() and not first.is_nested:
            features[name] = first

    modules = dict(model.named_modules())
    with contextlib.ExitStack() as hooks:
        for name in names:
            if name in modules and not isinstance(modules[name], Dropped):
                hook = partial(store_output, name)
                hooks.enter_context(modules[name].register_forward_hook(hook))
        yield features


def compute_feature_error(
    features: Mapping[str, Tensor],
    references: Mapping[str, Tensor],
    original: nn.Module,
    kept: KeptIndices,
    batch: Batch,
) -> Tensor | None:
    """Return the mean of ‖feature − reference‖² / ‖reference‖², or None if no pair matches.

    `references` are the features of `original`, and are reduced to the channels in `kept`. The
    padding in `batch` is excluded.
    """
    errors = []
    for name, feature in features.items():
        if name not in references:
            continue
        reference = _select_kept_channels(references[name], feature.shape, original, name, kept)
        if reference is not None:
            pair = mask_padding(feature, batch), mask_padding(reference, batch)
            if feature.ndim == 3:
                pair = _normalize_channels(*pair)
            errors.append(compute_relative_square_error(*pair))
    return torch.stack(errors).mean() if errors else None


def _normalize_channels(feature: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
    """Scale both tensors by the channel RMS of `reference`, so that outliers do not dominate."""
    energy = reference.float().flatten(0, -2).square().mean(0).nan_to_num(0, 0)
    scale = (energy + energy.median()).clamp_min(1e-20).rsqrt()
    return feature * scale, reference * scale


def _select_kept_channels(
    reference: Tensor, shape: torch.Size, original: nn.Module, block: str, kept: KeptIndices
) -> Tensor | None:
    """Return `reference`, the output of `block`, pruned to `shape`, or None if that is unknown."""
    if reference.shape == shape:
        return reference
    if reference.ndim != len(shape):
        return None
    axis, *other_axes = (dim for dim, size in enumerate(shape) if size != reference.shape[dim])
    if other_axes:
        return None
    # The block's last parameter with the same size change identifies its output channels.
    for name, parameter in reversed(list(original.get_submodule(block).named_parameters(block))):
        for dim, indices in sorted(kept.get(name, {}).items()):
            if (parameter.shape[dim], len(indices)) == (reference.shape[axis], shape[axis]):
                return _select_channels(
                    reference, axis, torch.tensor(indices, device=reference.device)
                )
    return None


def _select_channels(tensor: Tensor, axis: int, indices: Tensor) -> Tensor:
    """Return `tensor.index_select(axis, indices)`, preserving the channels_last format."""
    if tensor.stride(axis) != 1:
        return tensor.index_select(axis, indices)
    rows = tensor.movedim(axis, -1)
    return rows.gather(-1, indices.expand(*rows.shape[:-1], -1)).movedim(-1, axis)
