"""Uniform sampling from batches that can only be read sequentially."""

import heapq
import warnings
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from prunus.data.batch import Batch, concatenate_batches
from prunus.data.batch_store import BatchStore
from prunus.data.commutation import ROUNDING_TOLERANCE, measure_commutation_error
from prunus.data.outputs import Model, collect_tensors
from prunus.execution.journal import sync_clock
from prunus.execution.offload import get_raw_bytes
from prunus.execution.progress import create_progress_bar


@dataclass(frozen=True)
class _ReservoirConfig:
    max_scanned_samples: int = 500_000
    timeout_seconds: float = 15
    # Each retained sample holds a copy of the tensors that its batch shares.
    max_shared_bytes: int = 2**16


_RESERVOIR = _ReservoirConfig()


def is_batch_first(batch: Batch, model: Model | None) -> bool:
    """Return whether axis 0 of each tensor in `batch` indexes samples independent under `model`."""
    if not batch.layout.is_sliceable or any(isinstance(x, str) for x in tree_leaves(batch.tree)):
        return False
    for part, axis in batch.get_parts():
        if collect_tensors(part) and not (isinstance(part, Tensor) and axis == 0):
            return False
    if model is None or batch.size == 1:
        return True
    error, output_axis = measure_commutation_error(model, batch)
    return error <= ROUNDING_TOLERANCE and output_axis == 0


def sample_reservoir(
    batches: Iterable[Batch],
    sample_count: int,
    rng: np.random.Generator,
    store: BatchStore,
    *,
    by_sample: bool,
    limit_scan: bool,
) -> list[Batch]:
    """Return about `sample_count` samples of `batches`, drawn uniformly and in random order.

    Each item gets a key from `rng`, and `store` keeps those with the largest keys. An item is one
    sample if `by_sample` is set and its batch can be rebuilt, and otherwise a whole batch. With
    `limit_scan`, a long stream is truncated with a warning.
    """
    heap: list[tuple[float, int, Batch]] = []
    retained_count = scanned_count = 0
    start_time, next_timeout_check = sync_clock(), sample_count
    for batch in create_progress_bar(batches, "Sampling"):
        is_split = by_sample and _can_rebatch(batch)
        for index, key in enumerate(rng.random(batch.size if is_split else 1).tolist()):
            if retained_count >= sample_count and key < heap[0][0]:
                continue
            item: Batch = batch.slice_samples(index, index + 1) if is_split else batch
            # Copied because a slice keeps its batch alive, and loaders may reuse buffers.
            item = store(item.map_tensors(torch.clone))
            heapq.heappush(heap, (key, scanned_count + index, item))
            retained_count += item.size
            while retained_count - heap[0][2].size >= sample_count:
                retained_count -= heapq.heappop(heap)[2].size
        scanned_count += batch.size
        if not limit_scan:
            continue
        timed_out = False
        # Checked only when the count doubles, so that repeated runs rarely stop differently.
        if scanned_count >= next_timeout_check:
            next_timeout_check *= 2
            timed_out = sync_clock() - start_time > _RESERVOIR.timeout_seconds
        if timed_out or scanned_count > max(sample_count, _RESERVOIR.max_scanned_samples):
            warnings.warn(
                f"Sampling read only the first {scanned_count:,} samples of a long stream. "
                "If the stream is sorted, shuffle it or pass a Dataset.",
                stacklevel=2,
            )
            break
    return [item for _, _, item in sorted(heap, reverse=True)]


def rebatch_samples(items: Sequence[Batch], batch_size: int) -> Iterator[Batch]:
    """Join the single-sample `items` with equal shapes and shared parts, up to `batch_size`."""
    groups: dict[str, list[Batch]] = defaultdict(list)
    for item in items:
        if item.size == 1 and _can_rebatch(item):
            keys = [_compute_part_key(part, axis) for part, axis in item.get_parts()]
            groups[repr((list(item.kwargs), item.layout.axes, keys))].append(item)
        else:
            yield item
    for group in groups.values():
        for start in range(0, len(group), batch_size):
            yield concatenate_batches(group[start : start + batch_size])


def _can_rebatch(batch: Batch) -> bool:
    if not batch.layout.is_sliceable:
        return False
    shared = collect_tensors([part for part, axis in batch.get_parts() if axis is None])
    if any(tensor.layout != torch.strided for tensor in shared):
        return False
    return sum(tensor.nbytes for tensor in shared) <= _RESERVOIR.max_shared_bytes


def _compute_part_key(part: Any, axis: int | None) -> Any:
    """Return a key that is equal for two samples if their `part` can be in one batch."""
    if not isinstance(part, Tensor):
        return part if axis is None else type(part)
    return part.shape, zlib.crc32(get_raw_bytes(part)) if axis is None and part.numel() else None


def concatenate_leaves(*leaves: Any) -> Any:
    """Return tensor `leaves` concatenated along axis 0, or the first leaf of any other type."""
    return torch.cat(leaves) if isinstance(leaves[0], Tensor) else leaves[0]
