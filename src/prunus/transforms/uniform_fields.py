"""Find which fields of a transformers config set which pruning groups and stacks of layers.

Building the model with one field changed shows the axes that the field affects. A set of fields is
accepted if a trial pruning and the model rebuilt from the changed config give the same outputs.
That rejects a field that also changes the function, such as a head size or an embedding scale.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import chain, combinations

import numpy as np
import torch
from torch import nn

from prunus.serialization.config_depths import Depth, find_depth_fields
from prunus.serialization.config_fields import Changes, ConfigFields, FieldPath, TensorAxis
from prunus.structure.blocks import find_layer_blocks
from prunus.structure.edits import get_named_tensors
from prunus.structure.groups import Selection
from prunus.structure.model_structure import Structure
from prunus.structure.pruning import prune_model
from prunus.structure.validation import try_compute_outputs

_MAX_PARTNER_COUNT = 2  # a hidden size may need the numbers of heads and of key-value heads


@dataclass(frozen=True)
class Width:
    """Config `fields` that shrink by the same fraction as `axes`. Both have original sizes."""

    fields: Mapping[FieldPath, int]
    axes: Mapping[TensorAxis, int]

    def find_groups(self, structure: Structure) -> list[int]:
        """Return the groups of `structure` on `axes`, or none if some of `axes` are pinned."""
        groups = _find_covered_groups(structure, self.axes)
        covered = {(m.tensor, m.axis) for g in groups for m in structure.groups[g].members}
        return groups if covered >= {a for a in self.axes if a[0] in structure.state} else []

    def compute_changes(self, model: nn.Module, fraction: Fraction = Fraction(1)) -> Changes:
        """Return the values of `fields` for `fraction` of this width in the pruned `model`."""
        tensors = get_named_tensors(model)
        # An axis with pinned positions or another width shrinks by less.
        fraction *= min(
            Fraction(tensors[name].shape[axis], length)
            for (name, axis), length in self.axes.items()
            if name in tensors
        )
        return {path: int(value * fraction) for path, value in self.fields.items()}


def find_widths(config: ConfigFields, structure: Structure) -> list[Width]:
    """Return the widths of `structure.model` that `config` can express. They share no group."""
    values = config.list_integer_fields()
    axes = {path: set(config.find_changed_axes({path: 2 * n}) or ()) for path, n in values.items()}
    members = [{(m.tensor, m.axis) for m in group.members} for group in structure.groups]
    touched = {path: {g for g, each in enumerate(members) if each & axes[path]} for path in values}
    widths: list[Width] = []
    used: set[int | FieldPath] = set()
    for seed in sorted(values, key=lambda path: len(axes[path])):
        if not touched[seed] or not used.isdisjoint([seed, *touched[seed]]):
            continue
        # A field that changes no shape, such as BERT's head count, may still count units.
        unit_counts = {structure.units.sizes[group] for group in touched[seed]}
        partners = [
            path
            for path, value in values.items()
            if path != seed and path not in used
            if touched[path] & touched[seed] or (not axes[path] and value in unit_counts)
        ]
        subsets = (combinations(partners, n) for n in range(_MAX_PARTNER_COUNT + 1))
        for paths in ((seed, *subset) for subset in chain(*subsets)):
            groups = _find_covered_groups(structure, set().union(*map(axes.__getitem__, paths)))
            width = Width(
                {path: values[path] for path in paths},
                {(n, a): structure.state[n].shape[a] for g in groups for n, a in members[g]},
            )
            if groups and used.isdisjoint(groups) and _is_valid_width(config, structure, width):
                widths.append(width)
                used.update(paths, groups)
                break
    return widths


def find_depths(config: ConfigFields, structure: Structure, kept: set[str]) -> Iterator[Depth]:
    """Yield the depths of `structure.model` in `config`, with the droppable layers outside `kept`.

    Runtimes derive a layer's type from its index, and read the cache length from the first layer
    of each type. So whole periods of the per-layer lists are dropped, and never the first.
    """
    for depth in find_depth_fields(config, structure.model):
        count = config.list_integer_fields()[depth.field]
        lists = depth.layer_fields.values()
        period = next(p for p in range(1, count + 1) if all(x[p:] == x[:-p] for x in lists))
        names = [f"{depth.stack}.{index}" for index in range(count)]
        blocks = find_layer_blocks(structure.default_trace, structure.layers, names, kept)
        starts = range(period, count - period + 1, period)
        runs = (tuple(names[start : start + period]) for start in starts)
        droppable = tuple(run for run in runs if set(run) <= {block.module for block in blocks})
        trial = replace(structure.full_selection, dropped=frozenset(chain(*droppable[:1])))
        is_valid = droppable and _rebuilds_exactly(
            config, replace(structure, blocks=blocks), trial, depth
        )
        yield replace(depth, layer_runs=droppable if is_valid else ())


def _find_covered_groups(structure: Structure, axes: Collection[TensorAxis]) -> list[int]:
    """Return the groups whose parameters all have their axis in `axes`."""
    buffers = dict(structure.model.named_buffers(remove_duplicate=False))
    return [
        index
        for index, group in enumerate(structure.groups)
        if all((m.tensor, m.axis) in axes for m in group.members if m.tensor not in buffers)
    ]


def _is_valid_width(config: ConfigFields, structure: Structure, width: Width) -> bool:
    """Return whether the config expresses a trial pruning of `width`, by a third or more."""
    groups, sizes = width.find_groups(structure), structure.units.sizes
    step_count = math.gcd(*width.fields.values(), *(sizes[group] for group in groups))
    for steps in range(step_count * 2 // 3, 0, -1):
        if config.is_valid_config({p: n * steps // step_count for p, n in width.fields.items()}):
            counts = (n * steps // step_count if g in groups else n for g, n in enumerate(sizes))
            trial = Selection(tuple(map(np.arange, counts)))
            return _rebuilds_exactly(config, structure, trial, width)
    return False


def _rebuilds_exactly(
    config: ConfigFields, structure: Structure, trial: Selection, dimension: Width | Depth
) -> bool:
    """Return whether the config that `dimension` gives reproduces the model pruned to `trial`."""
    pruned = prune_model(structure.model, structure, trial, copy_weights=False).model
    with suppress(Exception):
        rebuilt = config.rebuild_model(pruned, dimension.compute_changes(pruned))
        batch = structure.default_trace.run.batch
        actual, expected = (try_compute_outputs(model, batch) for model in (rebuilt, pruned))
        # Both run the same kernels on the same weights.
        torch.testing.assert_close(actual, expected, rtol=1e-6, atol=0, equal_nan=True)
        return bool(expected)
    return False
