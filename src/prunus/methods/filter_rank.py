"""Global filter importance (CN111598233A)."""

import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field
from torch import Tensor

from prunus.config.types import Fraction, PositiveFraction
from prunus.config.validation import validate_fields, validate_value
from prunus.context.context import Context
from prunus.data.batch import Batch
from prunus.data.reading import read_batches
from prunus.errors import PrunusError
from prunus.methods.interface import CHANNEL_GOALS
from prunus.search.channels import ChannelPruner
from prunus.search.iterative import prune_in_rounds
from prunus.search.training_schedule import LossKind, TrainingSchedule
from prunus.structure.groups import PruningGroup
from prunus.structure.pruning import CompressedModel
from prunus.transforms.importance import (
    Importance,
    compute_magnitude_scores,
    compute_validated_scores,
    get_module_name,
    get_producer_names,
    get_producers,
    sum_other_axes,
)
from prunus.transforms.structured import copy_original

_DENSE_TRAINING_FRACTION = 0.3

DataUpdate = Literal["reshuffle", "resample"] | Callable[[Sequence[Batch]], Iterable[Any]]


@dataclass(frozen=True)
class FilterRank:
    """Remove the filters of least `normalized L1 norm * the layer's MACs`, over all layers.

    ratio         fraction of the remaining filters that the first round removes
    exponent      power of the MACs: 1 as published, 0 ignores them, -1 favors speed
    floor         fraction of each group that is always kept
    on_miss       what changes after a round that misses the size: the "data", "ratio" or "both"
    update_data   "reshuffle", "resample" (with replacement), or `batches -> new training data`
    adjust_ratio  `ratio -> next ratio`; by default times 1.25, up to 0.5
    importance    a custom score for each weight, in place of `|w|`
    untrained     the given model is untrained, and the method first trains it on the labels
    """

    is_one_shot: ClassVar[bool] = False

    ratio: PositiveFraction = 0.1
    exponent: Annotated[float, Field(ge=-4, le=4)] = 1.0
    floor: Fraction = 0.25
    on_miss: Literal["data", "ratio", "both"] = "both"
    update_data: DataUpdate = "reshuffle"
    adjust_ratio: Callable[[float], float] | None = None
    importance: Importance | None = None
    untrained: bool = False

    def __post_init__(self) -> None:
        validate_fields(self)

    def get_supported_goals(self) -> frozenset[str]:
        return CHANNEL_GOALS

    def compress_model(self, context: Context) -> CompressedModel:
        if not context.config.goals.to_dict() and not self.untrained:
            return CompressedModel(context.model)  # the job only quantizes
        # An untrained original is no teacher, so every round then trains on the labels.
        loss_kind: LossKind | None = "finetune" if self.untrained else None
        if self.untrained and not context.task.supports_finetuning:
            raise PrunusError("FilterRank(untrained=True) needs labels to train on.")
        schedule = TrainingSchedule(context, loss_kind, supports_refit=True)
        dense, pruner = copy_original(context), ChannelPruner(context, self.floor)
        if self.untrained:
            schedule.run_round(dense, _DENSE_TRAINING_FRACTION, from_scratch=True)
            context.record.add_note(
                "The original is untrained. The first round is the trained dense model."
            )
        if not context.config.goals.to_dict():
            return dense
        ratio, importance = self.ratio, self.importance or compute_magnitude_scores
        macs: dict[str, int] = {}

        def prune_once(compressed: CompressedModel, to_goal: bool) -> CompressedModel | None:
            structure = pruner.get_structure(compressed)
            # With current MACs, each removal would lower the rank of the layer's other filters.
            if not macs:
                macs.update(structure.compute_module_macs())
            scores = compute_validated_scores(
                importance, compressed.model, schedule.batches, get_producer_names(structure)
            )
            unit_scores = [
                compute_filter_importance(scores, macs, group, self.exponent)
                for group in structure.groups
            ]
            return pruner.remove_lowest(
                compressed, structure, unit_scores, 1.0 if to_goal else ratio
            )

        def handle_miss() -> None:
            nonlocal ratio
            if self.on_miss != "ratio":
                schedule.batches = pruner.batches = self._update_batches(context, schedule.batches)
            if self.on_miss != "data":
                ratio = (self.adjust_ratio or increase_ratio)(ratio)
                ratio = validate_value("adjust_ratio(ratio)", ratio, PositiveFraction)

        return prune_in_rounds(
            schedule, dense, prune_once, pruner.compute_excess, on_miss=handle_miss
        )

    def _update_batches(self, context: Context, batches: Sequence[Batch]) -> list[Batch]:
        generator = random.Random(context.config.seed + len(context.record.history))
        if self.update_data == "reshuffle":
            return generator.sample(batches, len(batches))
        if self.update_data == "resample":
            return generator.choices(context.splits.train, k=len(context.splits.train))
        data = self.update_data(batches)
        if data is None:
            raise PrunusError("update_data must return the next training data; got None.")
        if isinstance(data, Sequence) and data and isinstance(data[0], Batch):
            return list(data)
        return list(read_batches(data, context.model))


def increase_ratio(ratio: float) -> float:
    """Return `ratio` times 1.25, but do not raise it above 0.5."""
    return max(ratio, min(1.25 * ratio, 0.5))


def compute_filter_importance(
    scores: Mapping[str, Tensor], macs: Mapping[str, int], group: PruningGroup, exponent: float
) -> np.ndarray:
    """Return I = (‖W_f‖₁ / the layer's mean ‖W_f‖₁) * MACs^`exponent` for each unit of `group`.

    I is summed over a unit's filters. `scores` holds |W| by tensor, and `macs` is by module.
    """
    filters = []
    for member in get_producers(group):
        norms = sum_other_axes(scores[member.tensor], member.axis).cpu().numpy().astype(float)
        layer_macs = float(max(1, macs.get(get_module_name(member.tensor), 0)))
        normalized = norms[member.positions] / max(np.abs(norms).mean(), 1e-30)
        filters.append(normalized * layer_macs**exponent)
    return np.hstack(filters).sum(1) if filters else np.full(group.unit_count, np.inf)
