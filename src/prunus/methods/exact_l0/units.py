"""The units that the zero norm counts: single weights, or groups of coupled channels."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from prunus.allocation.budget import Budget, build_budgets, select_by_score
from prunus.context.context import Context
from prunus.recovery.updates import Updater
from prunus.search.channels import ChannelPruner, count_units
from prunus.search.file_size import find_size_budget, needs_size_correction
from prunus.search.speed import find_latency_budget
from prunus.structure.edits import copy_model
from prunus.structure.groups import Selection
from prunus.structure.model_structure import Structure
from prunus.structure.pruning import CompressedModel
from prunus.transforms.importance import sum_other_axes
from prunus.transforms.masks import (
    apply_masks,
    compute_nonzero_masks,
    count_allowed_weights,
    count_nonzero_weights,
    find_kth_smallest,
    flatten_tensors,
    interpolate_sparsity,
    mask_highest_scores,
    require_prunable_weights,
)
from prunus.transforms.pruner import Pruner

_MIN_MACS_FRACTION = 1 / 16  # level 1, when max_drop is the only goal
_RAMP_FRACTION = 0.8  # of the Lagrangian's training, after which the kept count is the goal's


class WeightUnits:
    """The weights of `compressed` outside `keep`, with `sparsity` interpolated to `level`.

    Without a `sparsity`, every nonzero weight is kept. A weight's magnitude is c |w|. The zero
    norm does not depend on the scale c > 0, which makes the layers of a network comparable.
    """

    name = "weights"
    mean_size = 1.0
    checkpoint_attributes = ("scales",)

    def __init__(
        self, keep: Sequence[str], sparsity: float | None, compressed: CompressedModel, level: float
    ) -> None:
        self._keep, self.compressed = keep, compressed
        self._weights = require_prunable_weights(compressed.model, keep)
        self.scales: dict[str, Tensor] = {}
        self.has_goal = sparsity is not None
        self._max_count = count_allowed_weights(
            compressed.model, keep, interpolate_sparsity(sparsity or 0.0, level)
        )

    def update_scales(self, updater: Updater) -> None:
        """Set c in proportion to the RMS gradient in `updater`, so that Σ c |w| = Σ |w|.

        The largest c |w| are then those whose removal adds the most loss. c stays 1 for a weight
        that has no such estimate, as under SGD.
        """
        scales = {
            name: scale.float()
            for name, weight in self._weights.items()
            if (scale := updater.get_gradient_scale(weight)) is not None
        }
        magnitudes = {name: self._weights[name].detach().float().abs() for name in scales}
        if scaled_total := sum((scales[name] * magnitudes[name]).sum() for name in scales):
            factor = sum(each.sum() for each in magnitudes.values()) / scaled_total
            self.scales = {name: scale.mul_(factor) for name, scale in scales.items()}

    def compute_magnitudes(self) -> Tensor:
        """Return c |w| for every weight, as one vector."""
        return flatten_tensors(self._compute_scores())

    def _compute_scores(self) -> dict[str, Tensor]:
        return {
            name: weight.detach().float().abs() * self.scales.get(name, 1.0)
            for name, weight in self._weights.items()
        }

    def find_threshold(self, magnitudes: Tensor, progress: float = 1.0) -> float:
        """Return the least of the `magnitudes` that are kept at `progress` (0 to 1).

        The kept count falls geometrically to the goal, so that the other weights can adapt.
        """
        count, level = len(magnitudes), min(1.0, progress / _RAMP_FRACTION)
        kept_count = round(count * (max(1, self._max_count) / count) ** level)
        return find_kth_smallest(magnitudes, count - kept_count + 1)

    def apply_soft_threshold(
        self, magnitudes: Tensor, gradient: Tensor, updater: Updater
    ) -> Tensor:
        """Set w = sign(w) max(|w| − step size * c * `gradient`, 0). Return the new `magnitudes`."""
        parts = gradient.split([weight.numel() for weight in self._weights.values()])
        for (name, weight), part in zip(self._weights.items(), parts, strict=True):
            step_size = updater.get_step_size(weight) * self.scales.get(name, 1.0)
            shrinkage = step_size * part.view(weight.shape)
            weight.copy_((weight.abs() - shrinkage).clamp_min_(0).copysign(weight))
        return self.compute_magnitudes()

    def update_selection(self) -> None:
        """Do nothing: the goal fixes the number of weights that are kept."""

    def meets_goal(self) -> bool:
        """Return whether there is a goal, and enough weights are exactly zero for it."""
        return self.has_goal and count_nonzero_weights(self._weights) <= self._max_count

    def project_model(self) -> CompressedModel:
        """Return a copy with only the weights of the largest magnitudes."""
        model = copy_model(self.compressed.model)
        masks = mask_highest_scores(self._weights, self._compute_scores(), self._max_count)
        apply_masks(require_prunable_weights(model, self._keep), masks)
        return CompressedModel(model, self.compressed.kept)

    def get_masks(self, projected: CompressedModel) -> dict[str, Tensor]:
        """Return the masks that keep `projected` sparse in training."""
        return compute_nonzero_masks(projected.model, self._keep)


class ChannelUnits:
    """The channels of `compressed`, with `budgets` interpolated to `level`.

    `structure` is that of any model with the same shapes. A unit's magnitude is the L2 norm of
    every parameter entry that is removed with it.
    """

    name = "channels"
    has_goal = True
    checkpoint_attributes = ("kept_counts",)

    def __init__(
        self,
        context: Context,
        floor: float,
        structure: Structure,
        budgets: Sequence[Budget],
        compressed: CompressedModel,
        level: float,
    ) -> None:
        self.compressed, self._device = compressed, next(context.model.parameters()).device
        self._structure = structure = replace(structure, model=compressed.model)
        self._pruner = ChannelPruner(context, floor)
        self._budgets = [budget.interpolate_to(level) for budget in budgets]
        self._group_sizes = [group.unit_count for group in structure.groups]
        parameters = dict(compressed.model.named_parameters(remove_duplicate=False))
        # For each parameter axis in a group: the indices along it, and the unit of each index.
        self._slices: list[tuple[Tensor, int, Tensor, Tensor]] = []
        for group, offset in zip(
            structure.groups, np.cumsum([0, *self._group_sizes]), strict=False
        ):
            for member in group.members:
                if (parameter := parameters.get(member.tensor)) is not None:
                    owners = (offset + np.arange(group.unit_count)).repeat(
                        member.positions.shape[1]
                    )
                    pair = torch.tensor(np.stack([member.positions.ravel(), owners]))
                    indices, units = pair.to(parameter.device)
                    self._slices.append((parameter, member.axis, indices, units))
        self._parameters = {parameter for parameter, *_ in self._slices}
        self._unit_sizes = self._sum_by_unit(
            {p: torch.ones_like(p, dtype=torch.float32) for p in self._parameters}
        )
        self.mean_size = float(self._unit_sizes.mean())
        self.update_selection()

    def update_scales(self, updater: Updater) -> None:
        """Do nothing: each group has its own threshold."""

    def compute_magnitudes(self) -> Tensor:
        """Return the L2 norm of every unit, as one vector."""
        return self._sum_by_unit({p: p.detach().float().square() for p in self._parameters}).sqrt()

    def find_threshold(self, magnitudes: Tensor, progress: float = 1.0) -> Tensor:
        """Return for each unit the least kept magnitude of its group, as groups differ in scale."""
        pairs = zip(magnitudes.split(self._group_sizes), self.kept_counts, strict=True)
        return torch.cat([part.topk(count).values[-1].expand(len(part)) for part, count in pairs])

    def apply_soft_threshold(
        self, magnitudes: Tensor, gradient: Tensor, updater: Updater
    ) -> Tensor:
        """Apply the block soft-threshold, and return the new `magnitudes`.

        A unit's step size is the harmonic mean of its entries'.
        """
        inverses = {
            p: updater.get_step_size(p).float().reciprocal().expand_as(p) for p in self._parameters
        }
        shrunk = (magnitudes - gradient * self._unit_sizes / self._sum_by_unit(inverses)).clamp_min(
            0
        )
        scales = shrunk / magnitudes.clamp_min(1e-30)
        for parameter, axis, indices, owners in self._slices:
            factors = scales.new_ones(parameter.shape[axis]).index_put_((indices,), scales[owners])
            parameter.mul_(factors.view([-1 if a == axis else 1 for a in range(parameter.ndim)]))
        return shrunk

    def update_selection(self) -> None:
        """Allocate the budgets to the groups, by each unit's norm relative to its group's."""
        self._norms = [p.cpu().numpy() for p in self.compute_magnitudes().split(self._group_sizes)]
        relative = [norm / max(np.sqrt(np.mean(norm**2)), 1e-30) for norm in self._norms]
        self._min_counts = self._pruner.compute_min_counts(self._structure)
        self.selection = select_by_score(
            self._structure, relative, self._budgets, min_counts=self._min_counts
        )
        self.kept_counts = [len(kept) for kept in self.selection.kept]

    def meets_goal(self) -> bool:
        """Return whether every unit outside the selection is exactly zero."""
        pairs = zip(self._norms, self.selection.kept, strict=True)
        return not any(np.delete(norm, kept).any() for norm, kept in pairs)

    def project_model(self) -> CompressedModel:
        """Return a copy without the units outside the selection and those that are exactly zero."""
        self.update_selection()
        kept = []
        for norm, selected, min_count in zip(
            self._norms, self.selection.kept, self._min_counts, strict=True
        ):
            count = max(min_count, int(np.count_nonzero(norm[selected])))
            kept.append(np.sort(selected[np.argsort(-norm[selected], kind="stable")[:count]]))
        selection, compressed = Selection(tuple(kept)), self.compressed
        pruned = self._pruner.prune_model(compressed, self._structure, selection, refit=False)
        return pruned or CompressedModel(copy_model(compressed.model), compressed.kept)

    def get_masks(self, projected: CompressedModel) -> dict[str, Tensor]:
        """Return no masks: removed channels cannot regrow."""
        return {}

    def _sum_by_unit(self, values: dict[Tensor, Tensor]) -> Tensor:
        """Return each unit's sum of `values`, which maps a parameter to a tensor of its shape."""
        totals = torch.zeros(count_units(self._structure), device=self._device)
        for parameter, axis, indices, owners in self._slices:
            totals.index_add_(0, owners, sum_other_axes(values[parameter], axis)[indices])
        return totals


def find_channel_budgets(context: Context, floor: float) -> tuple[Structure, list[Budget]]:
    """Return the original's structure, and the goals as budgets with each group above `floor`."""

    class NormPruner(Pruner):
        def select_units(self, budgets: Sequence[Budget]) -> Selection:
            dense = CompressedModel(self.structure.model)
            return ChannelUnits(context, floor, self.structure, budgets, dense, 1.0).selection

    pruner, goals = NormPruner(context), context.config.goals
    structure = pruner.structure
    if not goals.structural:
        return structure, [
            Budget(structure.macs, _MIN_MACS_FRACTION * structure.macs.amounts.sum())
        ]
    budgets = build_budgets(context.limits.values, structure)
    if goals.size and needs_size_correction(context):
        budgets[-1] = find_size_budget(pruner, budgets[:-1], budgets[-1], goals.size)
    if goals.speedup is not None:
        budgets.append(find_latency_budget(pruner, budgets, goals.speedup))
    return structure, budgets
