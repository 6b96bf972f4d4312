"""Reuse of one calibration for a model with the same weights, and fewer pixels or tokens."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import TypeVar

from prunus.allocation.solver import ErrorCurves
from prunus.calibration.statistics import Statistics
from prunus.structure.groups import PruningGroup
from prunus.structure.model_structure import Structure

T = TypeVar("T")


def transfer_calibration(
    source: Structure, target: Structure, errors: ErrorCurves, statistics: Statistics
) -> tuple[ErrorCurves, Statistics] | None:
    """Return `errors` and `statistics` of `source`, indexed by the groups and layers of `target`.

    Return None if `target` has a pruning group that `source` lacks.
    """
    curves = dict(zip(map(_get_group_key, source.groups), errors.curves, strict=True))
    keys = list(map(_get_group_key, target.groups))
    if not curves.keys() >= set(keys):
        return None
    target_indices = {(each.module, each.weight): i for i, each in enumerate(target.layers)}

    def reindex_layers(values: Mapping[int, T]) -> dict[int, T]:
        layers = ((source.layers[index], value) for index, value in values.items())
        return {
            target_indices[layer.module, layer.weight]: value
            for layer, value in layers
            if (layer.module, layer.weight) in target_indices
        }

    blocks = {block.module for block in target.blocks}
    drops = {name: error for name, error in errors.drops.items() if name in blocks}
    return (
        ErrorCurves([curves[key] for key in keys], drops, reindex_layers(errors.factors)),
        replace(
            statistics,
            layers=reindex_layers(statistics.layers),
            first_token_weights=reindex_layers(statistics.first_token_weights),
            fishers=reindex_layers(statistics.fishers),
        ),
    )


def _get_group_key(group: PruningGroup) -> Hashable:
    """Return a value that is equal for groups whose units are the same tensor slices."""
    return frozenset((m.tensor, m.axis, m.positions.tobytes()) for m in group.members)
