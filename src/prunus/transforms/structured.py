"""The steps of structured pruning that every method shares: analyze, prune and refit."""

from collections.abc import Sequence
from functools import partial

from prunus.calibration.statistics import Statistics
from prunus.context.context import Context
from prunus.data.batch import Batch
from prunus.execution import ranks
from prunus.recovery.refit import refit_model
from prunus.recovery.state import run_model_update
from prunus.structure.analysis import analyze_model, prune_and_validate
from prunus.structure.edits import copy_model
from prunus.structure.groups import Selection
from prunus.structure.model_structure import Structure
from prunus.structure.pruning import CompressedModel

# Why the pruning of a group (by index) or a block (by name) failed validation.
ValidationErrors = dict[int | str, str]


def copy_original(context: Context) -> CompressedModel:
    """Return a copy of the original that the caller may modify."""
    return CompressedModel(copy_model(context.model))


def analyze_structure(context: Context, compressed: CompressedModel) -> Structure:
    """Return the structure of `compressed`. The pins of the first call go into the report."""
    splits = context.splits
    structure = analyze_model(compressed.model, splits.train, splits.example, context.config.keep)
    if context.record.pins is None:
        context.record.pins = structure.pins
    return structure


def apply_selection(
    context: Context, structure: Structure, selection: Selection
) -> tuple[CompressedModel, Selection, ValidationErrors]:
    """Return a pruned and validated copy of the model, what it keeps, and what failed validation.

    The `selection` of rank 0 is used, because other processors may round differently.
    """
    pruned, selection, errors = prune_and_validate(
        structure.model, structure, ranks.run_on_rank_zero(lambda: selection)
    )
    for part, error in errors.items():
        name = part if isinstance(part, str) else structure.groups[part].name
        context.record.add_note(f"{name} was not pruned, because validation failed: {error}.")
    return pruned, selection, errors


def refit_pruned(
    context: Context,
    pruned: CompressedModel,
    structure: Structure,
    selection: Selection,
    statistics: Statistics,
    batches: Sequence[Batch],
    sample_multiplier: float = 1.0,
) -> None:
    """Refit `pruned`, which is `structure.model` after `selection`, in place on `batches`."""
    run_refit = partial(
        refit_model,
        structure.model,
        pruned.model,
        structure,
        selection,
        statistics,
        batches,
        row_multiplier=sample_multiplier,
        autocast=context.autocast,
        seed=context.config.seed,
    )
    run_model_update("refit", pruned.model, run_refit)
