"""Data sources with random access, from which sampling reads only the samples that it selects."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    WeightedRandomSampler,
)

from prunus.execution.seeding import use_seed


class IndexedSource(ABC):
    """A source that can batch any selection of its samples. Iteration yields all, in order."""

    @property
    @abstractmethod
    def sample_count(self) -> int:
        """The number of samples."""

    @abstractmethod
    def load_batches(self, indices: Sequence[int]) -> Iterator[Any]:
        """Yield raw batches that contain the samples at `indices`."""

    def __iter__(self) -> Iterator[Any]:
        return self.load_batches(range(self.sample_count))


class DataLoaderSource(IndexedSource):
    """The samples that `loader` can yield, each once, with its batch size and collation."""

    def __init__(self, loader: DataLoader) -> None:
        self.loader = loader
        assert isinstance(loader.batch_sampler, BatchSampler)
        self.batch_size = loader.batch_sampler.batch_size
        sampler = loader.batch_sampler.sampler
        self.dataset_indices: Sequence[int]
        if isinstance(sampler, SequentialSampler | RandomSampler):
            self.dataset_indices = range(len(sampler.data_source))
        elif type(sampler) is WeightedRandomSampler:
            # One pass with replacement would omit about a third of the samples.
            self.dataset_indices = sampler.weights.nonzero().flatten().tolist()
        else:
            # Other samplers may select a subset, for example to exclude a validation split.
            with use_seed(0):
                self.dataset_indices = sorted({int(index) for index in sampler})

    @staticmethod
    def supports_data(data: Any) -> bool:
        """Return whether `data` is a `DataLoader` whose samples can be read by index."""
        # A subclass may override iteration, so it is read as a stream.
        return (
            type(data) is DataLoader
            and not isinstance(data.dataset, IterableDataset)
            and type(data.batch_sampler) is BatchSampler
            and hasattr(data.batch_sampler.sampler, "__len__")
        )

    @property
    def sample_count(self) -> int:
        return len(self.dataset_indices)

    def load_batches(self, indices: Sequence[int]) -> Iterator[Any]:
        loader = DataLoader(
            self.loader.dataset,
            batch_size=self.batch_size,
            sampler=[self.dataset_indices[index] for index in indices],
            collate_fn=self.loader.collate_fn,
            num_workers=self.loader.num_workers,
            worker_init_fn=self.loader.worker_init_fn,
            multiprocessing_context=self.loader.multiprocessing_context,
            generator=torch.Generator().manual_seed(0),
        )
        return iter(loader)
