"""Reading the user's data as batches, sampling splits from it, and selecting an example input."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from prunus.data.batch import Batch, force_sliceable
from prunus.data.batch_store import BatchStore
from prunus.data.graphs import extract_median_graph
from prunus.data.layout import TARGET_PATH
from prunus.data.loaders import DataLoaderSource, IndexedSource
from prunus.data.outputs import collect_tensors, run_model_checked
from prunus.data.streams import is_batch_first, rebatch_samples, sample_reservoir
from prunus.data.unpacking import Unpack, Unpacker
from prunus.errors import PrunusError, summarize_error
from prunus.execution.progress import create_progress_bar
from prunus.execution.seeding import use_seed

MAX_HOLDOUT_SAMPLES = 512
_DEFAULT_BATCH_SIZE = 32
_HOLDOUT_DIVISOR = 10
_EMPTY_DATA_MESSAGE = "The data is empty: it yielded no samples."


@dataclass(frozen=True)
class BatchReader:
    """A lazy, re-iterable view of `source` as batches for the model of `unpacker`."""

    source: Iterable[Any]
    unpacker: Unpacker

    def __iter__(self) -> Iterator[Batch]:
        return self.unpack_batches(self.source)

    def unpack_batches(self, raw_batches: Iterable[Any]) -> Iterator[Batch]:
        """Yield each non-empty item of `raw_batches` as a `Batch`. Raise if there is none."""
        is_empty = True
        try:
            for batch in map(self.unpacker, raw_batches):
                if batch.size:
                    is_empty = False
                    yield batch
        except PrunusError:
            raise
        except Exception as error:
            raise PrunusError(f"Reading the data failed: {summarize_error(error)}") from error
        if is_empty:
            raise PrunusError(_EMPTY_DATA_MESSAGE)


def read_batches(
    data: Any,
    model: nn.Module,
    *,
    unpack: Unpack | None = None,
    device: torch.device | str | None = None,
) -> BatchReader:
    """Return `data` as batches for `model`, on `device` or else the model's device.

    `data` is a `DataLoader`, a `Dataset`, a tensor of samples or a re-iterable of batches.
    `unpack` maps a raw batch to (args, kwargs, target).
    """
    if isinstance(data, Dataset | Tensor | np.ndarray):
        data = DataLoader(data, batch_size=_DEFAULT_BATCH_SIZE)  # type: ignore[arg-type]
    if isinstance(data, Iterator):
        raise PrunusError(
            f"data must be re-iterable, such as a list or DataLoader; got {type(data).__name__}, "
            "which can be read only once."
        )
    if isinstance(data, str | bytes | dict) or not isinstance(data, Iterable):
        raise PrunusError(
            f"data must be a DataLoader, Dataset or list of batches; got {type(data).__name__}."
        )
    if DataLoaderSource.supports_data(data):
        data = DataLoaderSource(data)  # type: ignore[arg-type]
    return BatchReader(data, Unpacker(model, unpack, device))


def sample_splits(
    batches: Iterable[Batch],
    *,
    sample_count: int,
    seed: int,
    holdout_count: int,
    max_holdout_size: int = MAX_HOLDOUT_SAMPLES,
) -> tuple[list[Batch], list[list[Batch]]]:
    """Return a training split and `holdout_count` holdout splits, drawn from `batches` by `seed`.

    The training split has up to `sample_count` samples. Each holdout has a tenth as many, at most
    `max_holdout_size`. Splits are disjoint unless there are too few samples or unsliceable batches.
    """
    rng = np.random.default_rng(seed)
    holdout_size = int(np.clip(sample_count // _HOLDOUT_DIVISOR, 1, max_holdout_size))
    total_count = sample_count + holdout_count * holdout_size
    store = BatchStore()
    source = batches.source if isinstance(batches, BatchReader) else batches
    # The seed also fixes the data's own shuffling and augmentation.
    with use_seed(seed):
        if isinstance(batches, BatchReader) and isinstance(source, IndexedSource):
            selected = rng.choice(
                source.sample_count, min(total_count, source.sample_count), replace=False
            )
            splits = [
                list(
                    map(
                        store,
                        create_progress_bar(
                            batches.unpack_batches(source.load_batches(split)), "Reading"
                        ),
                    )
                )
                for split in _split_items(selected.tolist(), holdout_count, holdout_size)
            ]
        else:
            stream = iter(batches)
            first = next(stream, None)
            if first is None:
                raise PrunusError(_EMPTY_DATA_MESSAGE)
            model = batches.unpacker.model if isinstance(batches, BatchReader) else None
            # A layout that lists axes was already checked against the model.
            by_sample = bool(first.layout.axes) or is_batch_first(first, model)
            items = sample_reservoir(
                chain([first], stream),
                total_count,
                rng,
                store,
                by_sample=by_sample,
                limit_scan=not isinstance(source, list | tuple),
            )
            splits = _split_items(items, holdout_count, holdout_size)
            if by_sample:
                splits = [list(map(store, rebatch_samples(split, first.size))) for split in splits]
    for split in splits:  # under a short time budget, only a prefix of each split is used
        rng.shuffle(split)
    train, *holdouts = splits
    return train, holdouts + [splits[-1]] * (holdout_count - len(holdouts))


def has_overlapping_splits(train: Sequence[Batch], holdouts: Sequence[Sequence[Batch]]) -> bool:
    """Return whether a batch occurs more than once among `train` and `holdouts`."""
    batches = list(chain(train, *holdouts))
    return len({id(batch) for batch in batches}) < len(batches)


def _split_items(items: list[Any], holdout_count: int, max_holdout_size: int) -> list[list[Any]]:
    """Return the training items, then up to `holdout_count` holdouts that leave some to train."""
    if not items:
        raise PrunusError(_EMPTY_DATA_MESSAGE)
    size = int(np.clip(len(items) // _HOLDOUT_DIVISOR, 1, max_holdout_size))
    offsets = [index * size for index in range(min(holdout_count, len(items) - 1) + 1)]
    return [items[offsets[-1] :], *(items[start:stop] for start, stop in pairwise(offsets))]


def select_median_example(batches: Iterable[Batch], model: nn.Module) -> Batch:
    """Return the unpadded median-size sample of `batches`, or its batch if `model` needs that."""
    samples = [
        (size, batch, index)
        for batch in batches
        for index, size in enumerate(_compute_sample_sizes(batch))
    ]
    _, batch, index = sorted(samples, key=lambda sample: sample[0])[len(samples) // 2]
    has_input_axes = any(not path.startswith(TARGET_PATH) for path in batch.layout.axes)
    if batch.layout.is_sliceable or has_input_axes:
        sample = force_sliceable(batch).slice_samples(index, index + 1)
        for candidate in (_strip_padding(sample), sample):
            with suppress(PrunusError):
                run_model_checked(model, candidate)
                return candidate
    elif graph := extract_median_graph(batch, model):
        return graph
    run_model_checked(model, batch)
    return batch


def _compute_sample_sizes(batch: Batch) -> list[int]:
    """Return each sample's token count, or the mean element count without a padding mask."""
    masks = [mask for mask in batch.padding_masks if len(mask) == batch.size]
    if masks:
        return torch.stack([mask.sum(1) for mask in masks]).sum(0).tolist()
    element_count = sum(tensor.numel() for tensor in collect_tensors((batch.args, batch.kwargs)))
    return [element_count // batch.size] * batch.size


def _strip_padding(sample: Batch) -> Batch:
    """Return the one-sample batch `sample` without its padding positions."""

    def strip_value(value: Any, is_decoder_input: bool) -> Any:
        mask = sample.kwargs.get("decoder_attention_mask" if is_decoder_input else "attention_mask")
        if isinstance(value, Tensor) and isinstance(mask, Tensor) and mask.shape[:-1] == (1,):
            return value[:, mask[0].bool()] if value.shape[:2] == mask.shape else value
        return value

    return replace(
        sample,
        args=tuple(strip_value(value, False) for value in sample.args),
        kwargs={
            name: strip_value(value, name.startswith("decoder_"))
            for name, value in sample.kwargs.items()
        },
        target=strip_value(sample.target, "decoder_input_ids" in sample.kwargs),
    )
