"""Analyze a model's structure, and validate each pruning group and block by trial pruning."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
from torch import nn

from prunus.data.batch import Batch
from prunus.errors import PrunusError
from prunus.execution.progress import track_stage
from prunus.structure.blocks import find_blocks
from prunus.structure.coupling import compute_coupling, match_kept_modules
from prunus.structure.edits import copy_model, get_named_tensors
from prunus.structure.groups import Selection
from prunus.structure.layers import find_layers
from prunus.structure.model_structure import Structure
from prunus.structure.pruning import CompressedModel, prune_model
from prunus.structure.trace import PinCause, TracedTensor, get_default_trace
from prunus.structure.tracing import record_traces
from prunus.structure.validation import find_validation_error

Part = TypeVar("Part")


@track_stage("Analyzing")
def analyze_model(
    model: nn.Module, batches: Sequence[Batch], example: Batch, keep: Sequence[str] = ()
) -> Structure:
    """Return the structure of `model` traced on `batches`, with MACs counted on `example`.

    The outputs of modules that match a pattern in `keep` are pinned.
    """
    kept = match_kept_modules(model, keep)
    state: dict[str, TracedTensor] = {}
    traces = record_traces(model, batches, example, state)
    coupling = compute_coupling(model, traces, state, kept)
    layers = find_layers(traces, coupling)
    tensors = get_named_tensors(model)
    names = Counter(map(id, tensors.values()))
    tied = {name for name, tensor in tensors.items() if names[id(tensor)] > 1}
    blocks = find_blocks(get_default_trace(traces), layers, kept | tied)
    return _remove_invalid_parts(model, Structure(model, traces, state, coupling, layers, blocks))


def find_failing_parts(
    parts: list[Part], validate: Callable[[list[Part]], str | None]
) -> dict[Part, str]:
    """Bisect `parts`, and return the error of each that fails `validate` with the passing ones."""
    passing: list[Part] = []
    failing: dict[Part, str] = {}
    pending = [parts] if parts else []
    while pending:
        trial = pending.pop()
        if (error := validate(passing + trial)) is None:
            passing += trial
        elif trial is parts and (unpruned_error := validate([])):
            raise PrunusError(
                f"The model is not deterministic for a fixed input and seed: {unpruned_error}."
            )
        elif len(trial) == 1:
            failing[trial[0]] = error
        else:
            pending += [trial[len(trial) // 2 :], trial[: len(trial) // 2]]
    return failing


def _restrict_selection(
    structure: Structure, selection: Selection, parts: Sequence[int | str]
) -> Selection:
    """Return `selection` restricted to `parts`, which are group indices and block names."""
    included = set(parts)
    pairs = enumerate(zip(selection.kept, structure.full_selection.kept, strict=True))
    kept = tuple(
        selected if group in included else all_units for group, (selected, all_units) in pairs
    )
    return replace(selection, kept=kept, dropped=frozenset(p for p in parts if isinstance(p, str)))


def _find_validation_errors(
    model: nn.Module, structure: Structure, selection: Selection, parts: list[int | str]
) -> dict[int | str, str]:
    """Return the validation error of each of `parts` that fails when pruned as in `selection`."""
    model_copy = copy_model(model, share_weights=True)

    def validate(trial: list[int | str]) -> str | None:
        restricted = _restrict_selection(structure, selection, trial)
        pruned_model = prune_model(model_copy, structure, restricted, copy_weights=False).model
        return find_validation_error(model_copy, pruned_model, structure, restricted)

    return find_failing_parts(parts, validate)


def _remove_invalid_parts(model: nn.Module, structure: Structure) -> Structure:
    """Return `structure` without the groups and blocks that fail trial pruning of `model`.

    This detects dependencies that tracing misses, such as compiled code or a size computed in
    NumPy.
    """
    rng = np.random.default_rng(0)
    fractions = rng.uniform(0.5, 0.8, len(structure.units.sizes))
    pairs = zip(structure.units.sizes, fractions, strict=True)
    trial = Selection(
        tuple(np.sort(rng.permutation(n)[: round(n * fraction - 0.4)]) for n, fraction in pairs)
    )
    errors = _find_validation_errors(model, structure, trial, list(range(len(trial.kept))))
    for replacement in ("zeros", "input"):
        names: list[int | str] = [b.module for b in structure.blocks if b.drop.gives == replacement]
        errors |= _find_validation_errors(model, structure, trial, names)
    group_errors = {part: error for part, error in errors.items() if isinstance(part, int)}
    failed = [
        (
            np.flatnonzero(structure.units.group_index == group),
            PinCause(f"trial pruning failed: {error}"),
        )
        for group, error in group_errors.items()
    ]
    structure.units.remove_groups(set(group_errors))
    blocks = tuple(block for block in structure.blocks if block.module not in errors)
    return replace(structure, blocks=blocks, failed_checks=failed)


def prune_and_validate(
    model: nn.Module, structure: Structure, selection: Selection
) -> tuple[CompressedModel, Selection, dict[int | str, str]]:
    """Prune `model` to `selection`, skipping any group or block that fails validation.

    Returns the compressed model, the applied selection, and the errors by group index or block
    name.
    """
    pruned = prune_model(model, structure, selection)
    if not find_validation_error(
        copy_model(model, share_weights=True), pruned.model, structure, selection
    ):
        return pruned, selection, {}
    sizes = structure.units.sizes
    pruned_groups = [group for group, kept in enumerate(selection.kept) if len(kept) < sizes[group]]
    parts: list[int | str] = [*pruned_groups, *sorted(selection.dropped)]
    errors = _find_validation_errors(model, structure, selection, parts)
    selection = _restrict_selection(
        structure, selection, [part for part in parts if part not in errors]
    )
    return prune_model(model, structure, selection), selection, errors
