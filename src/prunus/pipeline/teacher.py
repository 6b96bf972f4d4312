"""The relation between an earlier result and the original that it was compressed from."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn

from prunus.data.batch import Batch, split_batches, take_samples
from prunus.data.outputs import collect_tensors, run_model_checked
from prunus.errors import PrunusError, wrap_errors
from prunus.recovery.features import capture_features, select_feature_modules
from prunus.structure.edits import Edits, create_edited_copy, get_edits
from prunus.structure.pruning import KeptIndices

_SAMPLE_COUNT, _BATCH_SIZE, _MAX_ROWS_PER_BATCH = 64, 8, 256


@torch.no_grad()
def check_teacher(teacher: nn.Module, model: nn.Module, example: Batch) -> None:
    """Raise a `PrunusError` unless `teacher` has the class and the output shapes of `model`."""
    names = [type(each).__name__ for each in (teacher, model)]
    if names[0] != names[1]:
        raise PrunusError(
            f"teacher must be the original of model; got a {names[0]} and a {names[1]}."
        )
    with wrap_errors("teacher does not accept the inputs of model"):
        teacher_output = run_model_checked(teacher, example)
    expected, actual = (
        [tuple(tensor.shape) for tensor in collect_tensors(output)[:1]]
        for output in (run_model_checked(model, example), teacher_output)
    )
    if actual != expected:
        raise PrunusError(f"teacher must have the output shape {expected} of model; got {actual}.")


@torch.no_grad()
def match_feature_channels(
    teacher: nn.Module, model: nn.Module, batches: Sequence[Batch]
) -> KeptIndices:
    """Return the channels of the teacher's block outputs that `model` kept, as distillation reads.

    A saved result does not record them, so channels are paired by their correlation on `batches`.
    """
    teacher = create_edited_copy(
        teacher, Edits(wrappers=get_edits(model).wrappers), share_weights=True
    )
    names = select_feature_modules(teacher)
    rows: dict[str, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    for batch in take_samples(split_batches(batches, _BATCH_SIZE), _SAMPLE_COUNT) if names else ():
        with (
            capture_features(teacher, names) as references,
            capture_features(model, names) as features,
        ):
            run_model_checked(teacher, batch)
            run_model_checked(model, batch)
        for name in (name for name in features if name in references):
            if pair := _sample_rows(features[name], references[name]):
                rows[name].append(pair)
    kept: KeptIndices = {}
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    for block, pairs in rows.items():
        feature, reference = (_standardize(torch.cat(part)) for part in zip(*pairs, strict=True))
        _, indices = linear_sum_assignment((feature.T @ reference).numpy(), maximize=True)
        # Distillation reads a block's channels from its last parameter with that size change.
        axes = [
            (name, dim)
            for name, parameter in teacher.get_submodule(block).named_parameters(block)
            for dim, sizes in reversed(list(enumerate(zip(parameter.shape, shapes.get(name, ())))))  # noqa: B905
            if sizes == (reference.shape[1], feature.shape[1])
        ]
        kept |= {name: {dim: indices.tolist()} for name, dim in axes[-1:]}
    return kept


def _sample_rows(feature: Tensor, reference: Tensor) -> tuple[Tensor, Tensor] | None:
    """Return both tensors as (positions, channels), if pruning changed exactly one axis."""
    if feature.ndim != reference.ndim:
        return None
    axes = [axis for axis, size in enumerate(feature.shape) if size != reference.shape[axis]]
    if len(axes) != 1:
        return None
    first, second = (t.movedim(axes[0], -1).flatten(0, -2) for t in (feature, reference))
    order = torch.randperm(len(first), generator=torch.Generator().manual_seed(0))
    indices = order[:_MAX_ROWS_PER_BATCH]
    return first[indices].float().cpu(), second[indices].float().cpu()


def _standardize(rows: Tensor) -> Tensor:
    return nn.functional.normalize((rows - rows.mean(0)).nan_to_num(0, 0, 0), dim=0)
