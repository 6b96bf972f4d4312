"""Weight times gradient (CN111598238A)."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from typing import Annotated, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from prunus.calibration.autocast import AutocastConfig
from prunus.config.types import Fraction, NonNegativeInt, PositiveFraction, PositiveInt
from prunus.config.validation import check_patterns, validate_fields
from prunus.context.context import Context
from prunus.data.batch import Batch
from prunus.errors import PrunusError
from prunus.execution import ranks
from prunus.execution.journal import run_step, sync_clock
from prunus.execution.seeding import use_seed
from prunus.methods.interface import ALL_GOALS
from prunus.recovery.training import enable_gradients
from prunus.search.channels import ChannelPruner, compute_unit_costs
from prunus.search.iterative import prune_in_rounds
from prunus.search.training_schedule import TrainingSchedule
from prunus.structure.edits import copy_model
from prunus.structure.groups import GroupMember, Selection
from prunus.structure.model_structure import Structure
from prunus.structure.pruning import CompressedModel
from prunus.tasks.task import Task
from prunus.transforms.importance import (
    Importance,
    compute_validated_scores,
    get_module_name,
    get_producer_names,
    get_producers,
    sum_filter_scores,
    sum_unit_scores,
)
from prunus.transforms.masks import (
    apply_masks,
    count_allowed_weights,
    count_nonzero_weights,
    mask_highest_scores,
    require_prunable_weights,
)
from prunus.transforms.structured import copy_original

_GRADIENT_TIME_FRACTION = 0.04

LayerPolicy = NonNegativeInt | Annotated[float, Field(ge=0, lt=1)]


@dataclass(frozen=True)
class Saliency:
    """Remove the weights or channels of least `w² * mean over batches of g²`, in rounds.

    For channels, a weight's score is also divided by the cost that its channel's removal saves.

    ratio       fraction of the remaining weights or channels that a round removes
    cap         largest fraction of one group's channels that `ratio` removes in a round
    per_layer   in place of `ratio`, what a round removes from each layer that a pattern matches:
                a count (int) or a ratio (float). Other layers are not pruned
    rounds      stop after this many rounds, even before the goal is met. It needs no goal
    floor       fraction of each group that is always kept
    batches     number of batches that the gradient is averaged over
    importance  a custom score in place of the formula
    """

    is_one_shot: ClassVar[bool] = False

    ratio: PositiveFraction = 0.2
    per_layer: Mapping[str, LayerPolicy] | None = None
    rounds: PositiveInt | None = None
    floor: Fraction = 0.1
    batches: PositiveInt = 16
    importance: Importance | None = None
    cap: PositiveFraction = 0.3

    def __post_init__(self) -> None:
        validate_fields(self)

    def get_supported_goals(self) -> frozenset[str]:
        return ALL_GOALS - {"pattern"}

    def requires_goal(self) -> bool:
        return self.rounds is None

    def compress_model(self, context: Context) -> CompressedModel:
        if not context.config.goals.to_dict() and self.requires_goal():
            return CompressedModel(context.model)  # the job only quantizes
        compressed, goals, keep = copy_original(context), context.config.goals, context.config.keep
        schedule = TrainingSchedule(context, supports_refit=goals.sparsity is None)
        layers = [
            get_module_name(name) for name, p in compressed.model.named_parameters() if p.ndim > 1
        ]
        check_patterns("per_layer", self.per_layer or (), layers)
        if goals.structural or goals.sparsity is None:
            pruner = ChannelPruner(context, self.floor)
            compressed = prune_in_rounds(
                schedule,
                compressed,
                partial(self._prune_channels, pruner),
                pruner.compute_excess,
                max_rounds=self.rounds,
                fraction=1.0 if goals.sparsity is None else 0.5,
            )
        if goals.sparsity is not None:
            max_count = count_allowed_weights(compressed.model, keep, goals.sparsity)
            compressed = prune_in_rounds(
                schedule,
                compressed,
                partial(self._prune_weights, context, max_count),
                lambda each: (
                    (1 + count_nonzero_weights(require_prunable_weights(each.model, keep)))
                    / (1 + max_count)
                ),
                max_rounds=self.rounds,
            )
        return compressed

    def _prune_weights(
        self, context: Context, max_count: int, compressed: CompressedModel, to_goal: bool
    ) -> CompressedModel | None:
        model = copy_model(compressed.model)
        weights = require_prunable_weights(model, context.config.keep)
        scores, count = (
            self._compute_scores(context, model, list(weights)),
            count_nonzero_weights(weights),
        )
        if self.per_layer is None:
            removed = count if to_goal else max(1, round(self.ratio * count))
            apply_masks(
                weights, mask_highest_scores(weights, scores, max(max_count, count - removed))
            )
        else:
            for name, weight in weights.items():
                layer, layer_count = {name: weight}, int(weight.count_nonzero())
                kept_count = max(1, layer_count - self._count_policy_removals([name], layer_count))
                apply_masks(layer, mask_highest_scores(layer, scores, kept_count))
        return (
            CompressedModel(model, compressed.kept)
            if count_nonzero_weights(weights) < count
            else None
        )

    def _prune_channels(
        self, pruner: ChannelPruner, compressed: CompressedModel, to_goal: bool
    ) -> CompressedModel | None:
        structure = pruner.get_structure(compressed)
        if not structure.groups:
            return None
        sums = self._compute_unit_scores(pruner.context, structure)
        if self.per_layer is None:
            ratio, cap = (1.0, 1.0) if to_goal else (self.ratio, max(self.cap, self.ratio))
            return pruner.remove_lowest(compressed, structure, sums, ratio, cap)
        kept, min_counts = [], pruner.compute_min_counts(structure)
        for group, totals, min_count in zip(structure.groups, sums, min_counts, strict=True):
            removed = self._count_policy_removals(
                [m.tensor for m in get_producers(group)], group.unit_count
            )
            order = np.argsort(totals, kind="stable")
            kept.append(np.sort(order[min(removed, group.unit_count - min_count) :]))
        return pruner.prune_model(compressed, structure, Selection(tuple(kept)))

    def _compute_unit_scores(self, context: Context, structure: Structure) -> list[np.ndarray]:
        """Return for each unit the sum of its weights' importance."""
        model, groups = structure.model, structure.groups
        if self.importance:
            scores = self._compute_scores(context, model, get_producer_names(structure))
            return [sum_unit_scores(scores, group) for group in groups]
        parameters = dict(model.named_parameters(remove_duplicate=False))

        def is_weight(member: GroupMember) -> bool:
            return member.is_producer or (member.is_consumer and member.tensor in parameters)

        members = [list(filter(is_weight, group.members)) for group in groups]
        names = list(dict.fromkeys(member.tensor for part in members for member in part))
        scores, costs = (
            self._compute_scores(context, model, names),
            compute_unit_costs(context, structure),
        )
        return [
            sum((sum_filter_scores(scores, m).sum(1) for m in part), np.zeros(group.unit_count))
            / cost
            for group, part, cost in zip(groups, members, costs, strict=True)
        ]

    def _count_policy_removals(self, tensor_names: Sequence[str], count: int) -> int:
        """Return how many of `count` units the first policy that matches `tensor_names` removes."""
        for pattern, amount in (self.per_layer or {}).items():
            if any(fnmatchcase(get_module_name(name), pattern) for name in tensor_names):
                return amount if isinstance(amount, int) else round(amount * count)
        return 0

    def _compute_scores(
        self, context: Context, model: nn.Module, names: list[str]
    ) -> dict[str, Tensor]:
        train, seed, budget = context.splits.train, context.config.seed, context.time_budget
        if self.importance:
            return compute_validated_scores(self.importance, model, train, names)
        generator = random.Random(seed + len(context.record.history))
        batches = generator.sample(train, min(self.batches, len(train)))

        def compute_scores() -> dict[str, Tensor]:
            deadline = sync_clock() + _GRADIENT_TIME_FRACTION * budget.sync_remaining_seconds()
            return compute_saliency(
                model,
                batches,
                names,
                context.task,
                context.autocast,
                seed=seed,
                should_stop=lambda: budget.binding and sync_clock() > deadline,
            )

        with enable_gradients([model.get_parameter(name) for name in names]):
            return run_step("saliency", compute_scores)


@torch.enable_grad()
def compute_saliency(
    model: nn.Module,
    batches: Sequence[Batch],
    names: Sequence[str],
    task: Task,
    autocast: AutocastConfig,
    *,
    seed: int = 0,
    should_stop: Callable[[], bool] = lambda: False,
) -> dict[str, Tensor]:
    """Return I = w² * mean over `batches` of (∂loss/∂w)² for the weights `names` of `model`.

    I is proportional to the loss that removing w adds, with the Fisher diagonal as the Hessian,
    so its sums compare across layers. Without labels, the loss is taken against predictions
    sampled from the model with `seed`. `should_stop` ends the mean early.
    """
    weights = [model.get_parameter(name) for name in names]
    totals = [torch.zeros_like(weight, dtype=torch.float32) for weight in weights]
    batch_count = 0

    def accumulate_gradient(index: int) -> bool:
        batch = batches[index]
        with use_seed(seed, index):
            if task.supports_finetuning:
                loss = task.compute_training_loss(model.eval(), batch, autocast.run_model)
            else:
                output = autocast.run_model(model.eval(), batch)
                loss = task.compute_fisher_loss(output, batch, torch.default_generator) / batch.size
        if not (loss.requires_grad and loss.isfinite()):
            return False
        gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
        for total, weight, gradient in zip(totals, weights, gradients, strict=True):
            total += (gradient.float() * weight.detach()).square_().nan_to_num_(0, 0)
        return True

    for index, is_finite in ranks.map_across_ranks(range(len(batches)), accumulate_gradient):
        batch_count += is_finite
        if batch_count and (index + 1) % ranks.get_world_size() == 0 and should_stop():
            break
    ranks.reduce_sum(totals)
    if not batch_count:
        raise PrunusError('The loss gave no finite gradient to rank by. Try method="magnitude".')
    return {name: total / batch_count for name, total in zip(names, totals, strict=True)}
