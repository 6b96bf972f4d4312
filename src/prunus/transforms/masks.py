"""Selection and masking of individual weights."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction

import numpy as np
import torch
from torch import Tensor, nn

from prunus.errors import PrunusError
from prunus.measure.size import find_parametrized_weights, find_prunable_weights


def require_prunable_weights(model: nn.Module, keep: Sequence[str]) -> dict[str, nn.Parameter]:
    """Return the prunable weights of `model` outside `keep`, or raise if there are none."""
    if weights := find_prunable_weights(model, keep):
        return weights
    raise PrunusError(
        "There are no weights to make sparse: the model has no linear, convolutional, attention "
        "or recurrent layer outside `keep` whose weight is not parametrized."
    )


def compute_nonzero_masks(model: nn.Module, keep: Sequence[str]) -> dict[str, Tensor]:
    """Return the mask of the nonzero entries of each prunable weight outside `keep`."""
    return {name: weight != 0 for name, weight in find_prunable_weights(model, keep).items()}


def count_nonzero_weights(weights: Mapping[str, Tensor]) -> int:
    """Return the number of nonzero entries in `weights`."""
    return sum(int(weight.count_nonzero()) for weight in weights.values())


def count_allowed_weights(model: nn.Module, keep: Sequence[str], sparsity: float) -> int:
    """Return the maximum number of nonzero prunable weights of `model` at `sparsity`.

    They make up for the parametrized weights outside `keep`, which stay dense, if they can.
    """
    count = sum(weight.numel() for weight in require_prunable_weights(model, keep).values())
    dense_count = sum(weight.numel() for weight in find_parametrized_weights(model, keep).values())
    fraction = Fraction(str(sparsity))  # as a float, 0.7 * 10 is a little over 7
    allowed_count = count - math.ceil(fraction * (count + dense_count))
    return allowed_count if allowed_count > 0 else count - math.ceil(fraction * count)


def interpolate_sparsity(sparsity: float, level: float) -> float:
    """Return the sparsity at `level`, geometric in the density from 0 (dense) to 1 (`sparsity`)."""
    return sparsity if level == 1 else 1 - (1 - sparsity) ** level


def flatten_tensors(tensors: Mapping[str, Tensor]) -> Tensor:
    """Return `tensors` concatenated into one detached vector."""
    return torch.cat([tensor.detach().flatten() for tensor in tensors.values()])


def find_kth_smallest(values: Tensor, k: int) -> float:
    """Return the `k`-th smallest of the vector `values`, counting from 1."""
    if values.is_cpu:
        # Over ten times faster than torch.kthvalue, and exact-l0 calls this at every step.
        return float(np.partition(values.numpy(), k - 1)[k - 1])
    return float(values.sort().values[k - 1])


def mask_lowest_values(values: Tensor, count: int) -> Tensor:
    """Return a mask of exactly the `count` smallest `values`. Ties go to the lower index."""
    flat = values.detach().flatten().float()
    if count <= 0:
        return torch.zeros_like(values, dtype=torch.bool)
    threshold = find_kth_smallest(flat, min(count, len(flat)))
    mask = flat < threshold
    mask[(flat == threshold).nonzero()[: count - int(mask.sum()), 0]] = True
    return mask.view(values.shape)


def mask_highest_scores(
    weights: Mapping[str, Tensor], scores: Mapping[str, Tensor], count: int
) -> dict[str, Tensor]:
    """Return masks of the `count` nonzero `weights` with the highest `scores` over all layers."""
    flat_scores = flatten_tensors(
        {n: scores[n].float().masked_fill(w == 0, -math.inf) for n, w in weights.items()}
    )
    keep_mask = ~mask_lowest_values(flat_scores, len(flat_scores) - count)
    parts = keep_mask.split([weight.numel() for weight in weights.values()])
    return {
        n: part.view(w.shape) & (w != 0)
        for (n, w), part in zip(weights.items(), parts, strict=True)
    }


@torch.no_grad()
def apply_masks(weights: Mapping[str, Tensor], masks: Mapping[str, Tensor]) -> None:
    """Zero `weights` in place where `masks` is False."""
    for name, mask in masks.items():
        weights[name].masked_fill_(~mask, 0)


def prune_by_magnitude(weights: Mapping[str, Tensor], count: int) -> dict[str, Tensor]:
    """Zero all but the `count` entries of `weights` of largest magnitude, and return the masks."""
    masks = mask_highest_scores(
        weights, {name: w.detach().abs() for name, w in weights.items()}, count
    )
    apply_masks(weights, masks)
    return masks
