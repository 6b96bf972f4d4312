"""The shapes of a job with `uniform=True`: those that the model's config can express."""

import logging
import math
from collections.abc import Container, Sequence
from dataclasses import replace
from fractions import Fraction

from torch import nn

from prunus.allocation.budget import Budget
from prunus.allocation.uniform import Fractions, UniformOptions
from prunus.context.context import Context
from prunus.errors import PrunusError, wrap_errors
from prunus.serialization.config_depths import is_cache_sufficient
from prunus.serialization.config_fields import Changes, ConfigFields
from prunus.structure.blocks import find_layer_blocks
from prunus.structure.coupling import match_kept_modules
from prunus.structure.edits import copy_model
from prunus.structure.model_structure import Structure
from prunus.structure.pruning import CompressedModel
from prunus.structure.validation import are_outputs_close, try_compute_outputs
from prunus.transforms.structured import analyze_structure
from prunus.transforms.uniform_fields import Width, find_depths, find_widths

logger = logging.getLogger(__name__)

# GGUF's blocks and int4's groups have 32 weights. A narrower width would have too few options.
_ALIGNMENT, _MIN_ALIGNED_SIZE = 32, 64
_MAX_OPTION_COUNT = 64


class UniformShapes:
    """The `widths` and `depths` of the job's original, and its `structure`."""

    def __init__(self, context: Context) -> None:
        self._example = context.splits.example
        model = copy_model(context.model, share_weights=True)
        self.structure = analyze_structure(context, CompressedModel(model))
        self._config = ConfigFields(model)
        self._config.resolve_default_sizes()
        self.widths = find_widths(self._config, self.structure)
        kept = match_kept_modules(model, context.config.keep)
        self.depths = list(find_depths(self._config, self.structure, kept))
        self._layer_runs = [run for depth in self.depths for run in depth.layer_runs]
        if not self.widths and not self._layer_runs:
            raise PrunusError(
                f"uniform=True cannot prune this {type(model).__name__}: no field of its config "
                "sets a width or a depth that can be pruned. Omit uniform, and load the result "
                "with prunus.load."
            )

    def restrict_blocks(self, structure: Structure) -> Structure:
        """Return `structure` with the layers that the config can omit as its only blocks."""
        names = [name for run in self._layer_runs for name in run]
        blocks = find_layer_blocks(structure.default_trace, structure.layers, names, set())
        return replace(structure, blocks=blocks)

    def list_options(
        self, structure: Structure, budgets: Sequence[Budget], excluded: Container[int | str] = ()
    ) -> UniformOptions:
        """Return the options for `structure` that prune no group or layer in `excluded`."""
        sizes = structure.units.sizes
        multiples = next((b.multiples for b in budgets if b.multiples), [1] * len(sizes))
        groups = [width.find_groups(structure) for width in self.widths]
        fractions = [
            [Fraction(1)]
            if not indices or any(index in excluded for index in indices)
            else _list_fractions(
                width, structure.model, [(sizes[i], multiples[i]) for i in indices]
            )
            for width, indices in zip(self.widths, groups, strict=True)
        ]

        def is_valid(trial: Fractions) -> bool:
            return self._config.is_valid_config(self._compute_width_changes(structure.model, trial))

        runs = [run for run in self._layer_runs if not any(name in excluded for name in run)]
        return UniformOptions(groups, fractions, runs, is_valid, self._can_drop_layers)

    def rebuild_model(self, compressed: CompressedModel) -> CompressedModel:
        """Return `compressed` as a model without edits, whose config has the pruned sizes."""
        model = compressed.model
        changes = self._compute_width_changes(model, (Fraction(1),) * len(self.widths))
        for depth in self.depths:
            changes |= depth.compute_changes(model)
        logger.debug("Uniform sizes: %s", changes)
        with wrap_errors("uniform=True cannot rebuild the pruned model"):
            rebuilt = self._config.rebuild_model(model, changes)
            outputs = (try_compute_outputs(each, self._example) for each in (rebuilt, model))
            if not are_outputs_close(*outputs):
                raise PrunusError(f"the config with {changes} gives other outputs")
        return replace(compressed, model=rebuilt)

    def _can_drop_layers(self, names: Sequence[str]) -> bool:
        changes: Changes = {}
        for depth in self.depths:
            layers = self.structure.model.get_submodule(depth.stack).named_children()
            changes |= depth.truncate_fields(
                sum(f"{depth.stack}.{key}" not in names for key, _ in layers)
            )
        return is_cache_sufficient(self._config, self.depths, changes)

    def _compute_width_changes(self, model: nn.Module, fractions: Fractions) -> Changes:
        changes: Changes = {}
        for width, fraction in zip(self.widths, fractions, strict=True):
            changes |= width.compute_changes(model, fraction)
        return changes


def _list_fractions(
    width: Width, model: nn.Module, groups: Sequence[tuple[int, int]]
) -> list[Fraction]:
    """Return the descending fractions of `width` in `model` that keep its sizes aligned.

    `groups` has the unit count of each group, and the multiple that is fastest in the runtime.
    """
    sizes = width.compute_changes(model)
    fields = [
        (size, _ALIGNMENT if width.fields[path] >= _MIN_ALIGNED_SIZE else 1)
        for path, size in sizes.items()
    ]
    step_count = math.gcd(*(n // math.gcd(n, multiple) for n, multiple in (*fields, *groups)))
    stride = math.ceil(step_count / _MAX_OPTION_COUNT)
    return [Fraction(steps, step_count) for steps in range(step_count, 0, -stride)]
