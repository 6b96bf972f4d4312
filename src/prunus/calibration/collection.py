"""Collect layer statistics in one forward and backward pass over the calibration data."""

from collections.abc import Collection, Container, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from prunus.calibration.autocast import NO_AUTOCAST, AutocastConfig
from prunus.calibration.batches import split_calibration_batches
from prunus.calibration.gradients import GradientInterceptor, run_gradient_passes
from prunus.calibration.layer_calls import LayerCall, gather_rows
from prunus.calibration.linear_algebra import add_upper_gram
from prunus.calibration.rescaling import NormRescalingAccumulator
from prunus.calibration.sensitivity import FisherAccumulator
from prunus.calibration.statistics import CALIBRATION, LayerStatistics, Statistics
from prunus.data.batch import Batch
from prunus.errors import PrunusError
from prunus.execution import ranks
from prunus.execution.offload import MemoryQuota, OffloadedValue, OffloadFile
from prunus.structure.calls import CallSite
from prunus.structure.edits import get_named_tensors
from prunus.structure.model_structure import Structure
from prunus.tasks.task import Task

MAX_GRAM_BYTES = 2**30  # Gram matrices beyond this byte count are offloaded to disk.
_FISHER_MEMORY = 2**28  # Layers beyond this byte count get a diagonal Fisher matrix.


class _StatisticsAccumulator:
    """The running statistics of all layers. Those in `covariance_indices` get full matrices."""

    def __init__(
        self, structure: Structure, autocast: AutocastConfig, covariance_indices: Container[int]
    ) -> None:
        self.structure, self.autocast = structure, autocast
        self._covariance_indices = covariance_indices
        self.layers: dict[int, LayerStatistics] = {}
        self.rescaling = NormRescalingAccumulator(structure)
        # Every rank runs the first batch, so that all ranks compute the same shifts from it.
        self.is_first_batch = True
        self._device = device = next(structure.model.parameters()).device
        limit = torch.cuda.mem_get_info(device)[0] // 4 if device.type == "cuda" else MAX_GRAM_BYTES
        self._gram_budget, self._offload_file = MemoryQuota(limit), OffloadFile()
        self._fisher_budget = MemoryQuota(_FISHER_MEMORY)

    def initialize_layer(self, index: int, weight: Tensor, shift: Tensor) -> LayerStatistics:
        """Create, store and return empty statistics for the layer at `index`."""
        width = len(shift)
        sums, square_sums = shift.new_zeros(width), shift.new_zeros(width)
        fisher, position_sums = shift.new_zeros(len(weight)), shift.new_zeros(2, 2)
        stats = LayerStatistics(weight, shift, None, sums, square_sums, fisher, position_sums)
        if index in self._covariance_indices and width <= CALIBRATION.max_gram_width:
            gram = shift.new_zeros(width, width)
            fits = self._gram_budget.reserve_bytes(gram, gram.nbytes)
            stats.gram = gram if fits else OffloadedValue(gram, self._offload_file)
            if len(weight) <= CALIBRATION.max_fisher_width:
                accumulator = FisherAccumulator.create_like(fisher)
                if self._fisher_budget.reserve_bytes(accumulator.gram, accumulator.gram.nbytes):
                    stats.fisher_accumulator = accumulator
        self.layers[index] = stats
        return stats

    def reset_sums(self) -> None:
        """Zero all sums and keep each layer's shift."""
        for errors in self.rescaling.errors.values():
            errors.zero_()
        for index in list(self.layers):
            stats = self.layers.pop(index)
            stats.gram = stats.fisher_accumulator = None
            self.initialize_layer(index, stats.weight, stats.shift)

    def reduce_across_ranks(self) -> None:
        """Replace each sum by its total over all ranks."""
        ranks.reduce_sum(self.rescaling.errors.values())
        indices_by_rank = ranks.gather_values(set(self.layers))
        for index in sorted(set().union(*indices_by_rank)):
            # A layer in a conditional branch may have run on some ranks only.
            if not all(index in indices for indices in indices_by_rank):
                local = {0: self.layers[index].weight.cpu().clone()} if index in self.layers else {}
                weight = ranks.gather_by_index(local)[0].to(self._device)
                if not local:
                    shift = torch.zeros(weight.shape[-1], device=self._device)
                    self.initialize_layer(index, weight, shift)
            stats = self.layers[index]
            totals = torch.tensor([stats.weight_sum, stats.weight_square_sum], device=self._device)
            ranks.reduce_sum(
                [stats.input_sum, stats.input_square_sum, stats.fisher, stats.position_sums, totals]
            )
            stats.weight_sum, stats.weight_square_sum = totals.tolist()
            stats.update_gram(lambda gram: ranks.reduce_sum([gram]))
            if not all(ranks.gather_values(stats.fisher_accumulator is not None)):
                stats.fisher_accumulator = None
            if stats.fisher_accumulator:
                ranks.reduce_sum(
                    [stats.fisher_accumulator.gram, stats.fisher_accumulator.fourth_moment]
                )


class _StatisticsCollector(GradientInterceptor):
    """Adds one batch to `accumulator`, with `row_fraction` of each layer's target row count."""

    def __init__(
        self,
        model: nn.Module,
        batch: Batch,
        *,
        accumulator: _StatisticsAccumulator,
        row_fraction: float,
    ) -> None:
        super().__init__(model, accumulator.structure, batch)
        self._accumulator, self._row_fraction = accumulator, row_fraction
        self.pending_calls: dict[CallSite, tuple[Tensor, LayerCall, Tensor]] = {}

    def handle_call(self, site: CallSite, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        y = func(*args, **kwargs)
        rescaling = self._accumulator.rescaling
        if site in rescaling.positions and y.numel():
            return self.attach_gradient_hook(
                y, rescaling.create_gradient_hook(site, (args, kwargs), y)
            )
        if site not in self.layer_indices or not y.numel():
            return y
        call = LayerCall(self.structure.layers[self.layer_indices[site]], args, kwargs)
        x = call.x.detach()
        width = x.shape[call.channel_dim]
        target_rows = max(CALIBRATION.min_rows, CALIBRATION.rows_per_column * width)
        row_count = int(self._row_fraction * target_rows) + 1
        indices = torch.randperm(x.numel() // width)[:row_count].to(x.device)
        self.pending_calls[site] = (indices, call, gather_rows(x, call.channel_dim, indices))
        return self.attach_gradient_hook(y, partial(self.accumulate_call, site))

    @torch.no_grad()
    def accumulate_call(self, site: CallSite, gradient: Tensor | None) -> None:
        """Add the inputs of the call at `site`, weighted by the `gradient` of its output."""
        indices, call, rows = self.pending_calls.pop(site)
        rows, accumulator = rows.float(), self._accumulator
        if not rows.sum().isfinite():
            raise PrunusError(
                f"The input of {call.layer.module} has NaN or infinite values on this data."
            )
        stats = accumulator.layers.get(self.layer_indices[site]) or accumulator.initialize_layer(
            self.layer_indices[site], call.weight, rows.mean(0) * accumulator.is_first_batch
        )
        mask = call.get_row_mask(self.batch)
        weights = rows.new_ones(len(rows)) if mask is None else mask[indices]
        if gradient is not None:
            gradients = call.flatten_to_rows(gradient).float()
            squares = gradients.square().nan_to_num_(0, 0, 0)
            stats.fisher += squares.sum(0)
            energy = squares.sum(1)
            if stats.fisher_accumulator:
                row_count = self._row_fraction * CALIBRATION.min_rows
                stats.fisher_accumulator.add_gradients(gradients, energy, row_count)
            if call.x.ndim == 3 and call.layer.kind != "conv":
                counts = torch.ones_like(energy) if mask is None else mask
                table = torch.stack([energy * counts, counts]).view(2, *call.x.shape[:2]).sum(1)
                stats.position_sums += torch.stack([table[:, 0], table[:, 1:].sum(1)], 1)
                importance = energy[indices] / energy.mean().clamp_min(1e-30)
                weights = weights * (importance + 0.02) ** CALIBRATION.row_weight_exponent
        rows = (rows - stats.shift) * weights.sqrt()[:, None]
        stats.input_sum += weights.sqrt() @ rows
        stats.input_square_sum += rows.square().sum(0)
        stats.weight_sum += float(weights.sum())
        stats.weight_square_sum += float(weights.square().sum())
        with accumulator.autocast.autocast_matmuls():
            stats.update_gram(
                partial(add_upper_gram, rows=rows if mask is None else rows[weights > 0])
            )


def collect_statistics(
    model: nn.Module,
    structure: Structure,
    batches: Sequence[Batch],
    task: Task,
    *,
    autocast: AutocastConfig = NO_AUTOCAST,
    saliency_names: Collection[str] = (),
    covariance_indices: Container[int] = (),
    seed: int = 0,
) -> Statistics:
    """Return the statistics of `model` on `batches`, with gradients of `task`'s label-free loss.

    Only the tensors in `saliency_names` get a saliency. Only the layers at `covariance_indices`
    in `structure.layers` get covariance matrices, which are the expensive part.
    """
    state = get_named_tensors(model)
    saliency = {name: torch.zeros_like(state[name], dtype=torch.float32) for name in saliency_names}
    accumulator = _StatisticsAccumulator(structure, autocast, covariance_indices)
    split_batches = split_calibration_batches(structure, batches)
    create_collector = partial(
        _StatisticsCollector, accumulator=accumulator, row_fraction=1 / len(split_batches)
    )
    local_batches = [
        (0, split_batches[0]),
        *(pair for pair in ranks.select_local_shard(split_batches) if pair[0]),
    ]
    passes = run_gradient_passes(
        model, local_batches, task, autocast, create_collector, weight_names=saliency, seed=seed
    )
    for collector, products in passes:
        for site in list(collector.pending_calls):  # These layers received no gradient.
            collector.accumulate_call(site, None)
        if accumulator.is_first_batch and ranks.get_rank():
            accumulator.reset_sums()
        else:
            for name, product in products.items():
                saliency[name] += product.square().nan_to_num(0, 0, 0)
        accumulator.is_first_batch = False
    if ranks.get_world_size() > 1:
        accumulator.reduce_across_ranks()
        ranks.reduce_sum(saliency[name] for name in sorted(saliency))
    layers = {i: stats for i, stats in sorted(accumulator.layers.items()) if stats.weight_sum}
    for stats in layers.values():
        stats.normalize_gram()
    first_token_weights = {index: stats.first_token_weight for index, stats in layers.items()}
    sample_count = sum(batch.size for batch in batches)
    rescaling_errors = accumulator.rescaling.errors
    return Statistics(layers, saliency, sample_count, first_token_weights, rescaling_errors)
