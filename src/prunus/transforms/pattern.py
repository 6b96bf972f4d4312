"""N:M sparsity: N of every M consecutive weights along the input channels are kept."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from prunus.measure.size import find_parametrized_weights, find_prunable_weights
from prunus.transforms.importance import get_module_name

Pattern = tuple[int, int]


def get_input_axis(model: nn.Module, weight: str) -> int:
    """Return the input-channel axis of the parameter of `model` named `weight`."""
    # Transposed convolutions and transformers' Conv1D have their inputs first.
    layer = model.get_submodule(get_module_name(weight))
    if getattr(layer, "is_transposed", None) is False:  # transformers' (experts, out, in) stack
        return 2
    return 0 if getattr(layer, "transposed", False) or hasattr(layer, "nf") else 1


def compute_pattern_mask(scores: Tensor, pattern: Pattern | None, axis: int = -1) -> Tensor:
    """Return a mask of the N highest of every M `scores` along `axis`.

    It is all True if `pattern` is None or M does not divide the size of `axis`.
    """
    if pattern is None or scores.shape[axis] % pattern[1]:
        return torch.ones_like(scores, dtype=torch.bool)
    groups = scores.movedim(axis, -1).unflatten(-1, (-1, pattern[1]))
    top_indices = groups.topk(pattern[0], sorted=False).indices
    mask = torch.zeros_like(groups, dtype=torch.bool).scatter_(-1, top_indices, True)
    return mask.flatten(-2).movedim(-1, axis)


def find_incompatible_weights(
    model: nn.Module, pattern: Pattern, keep: Sequence[str] = ()
) -> list[str]:
    """Return the names of the weights whose input channel count is not a multiple of M."""
    weights = find_prunable_weights(model, keep).items()
    return [name for name, w in weights if w.shape[get_input_axis(model, name)] % pattern[1]]


def satisfies_pattern(model: nn.Module, pattern: Pattern, keep: Sequence[str] = ()) -> bool:
    """Return whether `model` has weights compatible with `pattern`, and all of them satisfy it."""
    if find_parametrized_weights(model, keep):
        return False
    weights = find_prunable_weights(model, keep)
    return len(find_incompatible_weights(model, pattern, keep)) < len(weights) and not any(
        w[~compute_pattern_mask(w.detach().abs(), pattern, get_input_axis(model, name))].any()
        for name, w in weights.items()
    )
