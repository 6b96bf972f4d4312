"""Importance scores of weights, and their sums by filter."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from prunus.data.batch import Batch
from prunus.errors import PrunusError
from prunus.structure.groups import GroupMember, PruningGroup
from prunus.structure.model_structure import Structure

# (model, training batches) -> scores by weight name, in its shape. The lowest are pruned first.
Importance = Callable[[nn.Module, Sequence[Batch]], Mapping[str, Tensor]]


def compute_magnitude_scores(model: nn.Module, batches: Sequence[Batch] = ()) -> dict[str, Tensor]:
    """Return |w| for each parameter of `model`, by name."""
    return {name: p.detach().abs() for name, p in model.named_parameters(remove_duplicate=False)}


def compute_validated_scores(
    importance: Importance, model: nn.Module, batches: Sequence[Batch], names: Iterable[str]
) -> dict[str, Tensor]:
    """Return the scores of `importance` for `names`, validated for shape and finiteness."""
    all_scores, scores = importance(model, batches), {}
    for name in names:
        weight = model.get_parameter(name)
        score = all_scores.get(name) if isinstance(all_scores, Mapping) else None
        if not isinstance(score, Tensor) or score.shape != weight.shape:
            raise PrunusError(
                f"importance must return a dict with a tensor of shape {tuple(weight.shape)} "
                f"for {name!r}."
            )
        if not score.isfinite().all():
            raise PrunusError(f"The importance of {name!r} is not finite.")
        scores[name] = score.detach().to(weight.device, torch.float32)
    return scores


def get_producers(group: PruningGroup) -> list[GroupMember]:
    """Return the members of `group` that produce its channels."""
    return [member for member in group.members if member.is_producer]


def get_producer_names(structure: Structure) -> list[str]:
    """Return the distinct tensor names of the producers in `structure`."""
    return list(dict.fromkeys(m.tensor for group in structure.groups for m in get_producers(group)))


def get_module_name(tensor: str) -> str:
    """Return the name of the module that owns the tensor named `tensor`."""
    return tensor.rpartition(".")[0]


def sum_other_axes(values: Tensor, axis: int) -> Tensor:
    """Return the sum of `values` over every axis except `axis`."""
    others = [other for other in range(values.ndim) if other != axis]
    return values.sum(others) if others else values


def sum_filter_scores(scores: Mapping[str, Tensor], member: GroupMember) -> np.ndarray:
    """Return the sum of `scores` for each filter of `member`, as (units, filters per unit)."""
    return (
        sum_other_axes(scores[member.tensor].float(), member.axis).cpu().numpy()[member.positions]
    )


def sum_unit_scores(scores: Mapping[str, Tensor], group: PruningGroup) -> np.ndarray:
    """Return the sum of `scores` over all filters of each unit of `group`."""
    return sum(
        (sum_filter_scores(scores, m).sum(1) for m in get_producers(group)),
        np.zeros(group.unit_count),
    )
