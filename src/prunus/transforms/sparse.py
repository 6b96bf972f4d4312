"""One-shot unstructured and N:M sparsity, by magnitude or by second-order selection."""

import math
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from prunus.calibration.autocast import AutocastConfig
from prunus.calibration.collection import collect_statistics
from prunus.calibration.layer_calls import gather_rows
from prunus.calibration.linear_algebra import compute_gram, solve_ridge
from prunus.calibration.sequential import ForwardPair, iterate_layers
from prunus.context.context import Context
from prunus.execution import ranks
from prunus.execution.journal import run_step
from prunus.execution.progress import create_progress_bar
from prunus.execution.seeding import use_seed
from prunus.recovery.state import run_model_update
from prunus.structure.edits import copy_model, get_named_tensors
from prunus.structure.layers import DenseLayer
from prunus.structure.model_structure import Structure
from prunus.structure.pruning import CompressedModel
from prunus.transforms.admm import select_top_weights, solve_sparse_least_squares
from prunus.transforms.importance import compute_magnitude_scores
from prunus.transforms.masks import (
    apply_masks,
    count_allowed_weights,
    mask_highest_scores,
    mask_lowest_values,
    require_prunable_weights,
)
from prunus.transforms.pattern import (
    Pattern,
    compute_pattern_mask,
    find_incompatible_weights,
    get_input_axis,
)
from prunus.transforms.structured import analyze_structure


@dataclass(frozen=True)
class _SparseConfig:
    fisher_sample_count: int = 256
    row_count: int = 8192  # of each layer's regression
    min_row_count: int = 4
    max_input_count: int = 8192
    min_relative_density: float = 0.1  # of a layer, against the mean


_CONFIG = _SparseConfig()


@dataclass(frozen=True)
class SparsityTarget:
    """The fraction of zeros, the N:M pattern, or both."""

    sparsity: float | None
    pattern: Pattern | None


def sparsify_magnitude(
    context: Context, compressed: CompressedModel, target: SparsityTarget
) -> CompressedModel:
    """Return a copy of `compressed` that meets `target` by zeroing the smallest weights."""
    model = copy_model(compressed.model)
    _note_unpatterned_weights(context, model, target)
    weights = require_prunable_weights(model, context.config.keep)
    apply_masks(
        weights, _build_masks(model, context.config.keep, compute_magnitude_scores(model), target)
    )
    return CompressedModel(model, compressed.kept)


def sparsify_second_order(
    context: Context, compressed: CompressedModel, target: SparsityTarget
) -> CompressedModel:
    """Return a copy of `compressed` that meets `target` and preserves each layer's outputs.

    The Fisher information allocates the zeros to the layers. Then each layer in turn is fitted
    from the sparse model's inputs to the dense model's outputs. Layers that are not matrix
    products, and those that the time budget does not reach, lose their smallest weights.
    """
    model, structure = copy_model(compressed.model), analyze_structure(context, compressed)
    _note_unpatterned_weights(context, model, target)
    run_model_update(
        "sparsify", model, partial(_sparsify_layers, context, structure, model, target)
    )
    return CompressedModel(model, compressed.kept)


def _sparsify_layers(
    context: Context, structure: Structure, model: nn.Module, target: SparsityTarget
) -> None:
    dense, autocast, train = structure.model, context.autocast, context.splits.train
    weights, seed = require_prunable_weights(model, context.config.keep), context.config.seed
    batches = train[: math.ceil(_CONFIG.fisher_sample_count / train[0].size)]
    statistics = collect_statistics(
        dense,
        structure,
        batches,
        context.task,
        autocast=autocast,
        saliency_names=weights,
        seed=seed,
    )
    scores = _protect_min_density(statistics.saliency, weights, target.sparsity or 0)
    counts = {
        n: int(mask.sum())
        for n, mask in _build_masks(model, context.config.keep, scores, target).items()
    }
    fishers = {structure.layers[index]: each.fisher for index, each in statistics.layers.items()}
    layers = [layer for layer in structure.layers if layer.weight in weights and layer in fishers]
    del statistics, scores
    row_counts = [_CONFIG.row_count] * len(layers)
    paused_layers = iterate_layers(dense, model, structure, layers, train, row_counts, autocast)
    for name in weights.keys() - {layer.weight for layer in layers}:
        _keep_largest_weights(model, name, counts[name], target.pattern)
    with closing(paused_layers), torch.no_grad():
        for index, pairs in create_progress_bar(paused_layers, "Sparsifying", len(layers)):
            if context.time_budget.sync_expires_within():
                break
            layer = layers[index]
            fit_layer = partial(
                _fit_layer,
                layer,
                layer.get_weight_view(get_named_tensors(model)),
                pairs,
                count=counts[layer.weight or ""],
                pattern=target.pattern,
                fisher=fishers[layer],
                autocast=autocast,
                seed=seed + index,
            )
            if solution := run_step("layer", fit_layer):
                _write_solution(model, layer, *solution)
    for name in weights:
        _keep_largest_weights(model, name, counts[name], target.pattern)


def _note_unpatterned_weights(context: Context, model: nn.Module, target: SparsityTarget) -> None:
    if target.pattern and (
        names := find_incompatible_weights(model, target.pattern, context.config.keep)
    ):
        context.record.add_note(
            f"No pattern was applied to {', '.join(names)}: the input count is not a multiple of "
            f"{target.pattern[1]}."
        )


def _build_masks(
    model: nn.Module,
    keep: Sequence[str],
    scores: Mapping[str, Tensor],
    target: SparsityTarget,
) -> dict[str, Tensor]:
    """Return masks that keep the highest `scores` within `target`, outside `keep`."""
    weights = require_prunable_weights(model, keep)
    masks = {
        n: compute_pattern_mask(scores[n], target.pattern, get_input_axis(model, n))
        for n in weights
    }
    if target.sparsity is None:
        return masks
    patterned = {name: weight.detach() * masks[name] for name, weight in weights.items()}
    return mask_highest_scores(
        patterned, scores, count_allowed_weights(model, keep, target.sparsity)
    )


def _protect_min_density(
    saliency: Mapping[str, Tensor], weights: Mapping[str, Tensor], sparsity: float
) -> dict[str, Tensor]:
    """Return scores that empty no layer. A layer with no gradient keeps the mean density."""
    scores = {}
    for name, weight in weights.items():
        density = (1 - sparsity) * (_CONFIG.min_relative_density if saliency[name].any() else 1)
        protected = mask_lowest_values(-weight.detach().abs(), int(density * weight.numel()))
        scores[name] = saliency[name].masked_fill(protected, math.inf)
    return scores


def _keep_largest_weights(model: nn.Module, name: str, count: int, pattern: Pattern | None) -> None:
    weight = model.get_parameter(name)
    mask = select_top_weights(weight.detach().abs(), count, pattern, get_input_axis(model, name))
    apply_masks({name: weight}, {name: mask})


def _fit_layer(
    layer: DenseLayer,
    weight: Tensor,
    pairs: dict[int, ForwardPair],
    *,
    count: int,
    pattern: Pattern | None,
    fisher: Tensor,
    autocast: AutocastConfig,
    seed: int,
) -> tuple[Tensor, Tensor] | None:
    """Return the sparse matrix and output offset of `layer`, at which `pairs` are paused."""
    matrix, batch_count = weight.flatten(1).float(), sum(ranks.gather_values(len(pairs)))
    if matrix.shape[1] > _CONFIG.max_input_count or not batch_count:
        return None
    max_rows = math.ceil(2 * _CONFIG.row_count / batch_count)
    rows = ranks.gather_by_index(
        {i: _sample_rows(layer, p, max_rows, seed, i) for i, p in pairs.items()}
    )
    x, y = (torch.cat(part).to(matrix) for part in zip(*rows, strict=True))
    if len(x) < _CONFIG.min_row_count or (y.shape[1], x.shape[1]) != matrix.shape:
        return None
    x_mean, offset = (part.mean(0) * bool(layer.bias or layer.norm_mean) for part in (x, y))
    x -= x_mean
    with autocast.autocast_matmuls():
        gram = compute_gram(x)
        dense = solve_ridge(x, y - offset, matrix, gram=gram)
    pattern = pattern if pattern and weight.shape[-1] % pattern[1] == 0 else None
    sparse = solve_sparse_least_squares(dense, gram, count, pattern, fisher)
    return (sparse, offset - sparse @ x_mean) if sparse.isfinite().all() else None


def _write_solution(model: nn.Module, layer: DenseLayer, matrix: Tensor, offset: Tensor) -> None:
    state = get_named_tensors(model)
    weight = layer.get_weight_view(state)
    weight.copy_(matrix.view(weight.shape))
    if name := layer.bias or layer.norm_mean:
        state[name] += (offset if layer.bias else -offset).view_as(state[name])


def _sample_rows(
    layer: DenseLayer, pair: ForwardPair, max_rows: int, *seed: int
) -> tuple[Tensor, Tensor]:
    """Return up to `max_rows` input rows of `layer`, and the dense model's outputs for them."""
    student, teacher, y = (
        pair.student.suspended_call,
        pair.teacher.suspended_call,
        pair.teacher.output,
    )
    assert student and teacher and y is not None
    call = student if layer.is_aligned and student.x.shape == teacher.x.shape else teacher
    with use_seed(*seed):
        index = torch.randperm(y.numel() // len(call.weight)).to(y.device)
    if (is_real := call.get_row_mask(pair.batch)) is not None:
        index = index[is_real[index] > 0]
    outputs = gather_rows(y, call.channel_dim, index[:max_rows]).float()
    bias = 0 if teacher.bias is None else teacher.bias
    return call.gather_input_rows(index[:max_rows]).cpu(), (outputs - bias).cpu()
