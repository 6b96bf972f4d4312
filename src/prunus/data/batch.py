"""The arguments and target of one model call."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_map_only

from prunus.data.layout import (
    KWARGS_PATH,
    SampleLayout,
    collect_parts,
    concatenate_parts,
    map_parts,
    slice_part,
)


@dataclass(frozen=True)
class Batch:
    """The `args` and `kwargs` of one model call on `size` samples, and an optional `target`."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    target: Any = None
    size: int = 1
    layout: SampleLayout = field(default_factory=SampleLayout)

    def call_model(self, model: Callable[..., Any]) -> Any:
        """Call `model` with this batch's arguments and return its output."""
        return model(*self.args, **self.kwargs)

    def to(self, device: torch.device | str) -> "Batch":
        """Return this batch on `device`."""
        # PackedSequence.to leaves batch_sizes on the CPU, as its constructor requires.
        tree = tree_map_only(
            (Tensor, PackedSequence),
            lambda part: part.to(device),
            self.tree,
            is_leaf=lambda node: isinstance(node, PackedSequence),
        )
        return self.replace_tree(tree, self.size)

    def map_tensors(self, transform: Callable[[Tensor], Tensor]) -> "Batch":
        """Return this batch with `transform` applied to each input and target tensor."""
        return self.replace_tree(tree_map_only(Tensor, transform, self.tree), self.size)

    def slice_samples(self, start: int, stop: int) -> "Batch":
        """Return samples `start` to `stop`, or the whole batch if it is not sliceable."""
        stop = min(stop, self.size)
        if not self.layout.is_sliceable:
            return self.replace_tree(self.tree, self.size)

        def slice_samples(path: str, part: Any) -> Any:
            axis = self.get_sample_axis(path, part)
            return part if axis is None else slice_part(part, axis, start, stop)

        return self.replace_tree(map_parts(slice_samples, self.tree, self.is_part), stop - start)

    @property
    def tree(self) -> tuple[tuple[Any, ...], dict[str, Any], Any]:
        """The pytree (args, kwargs, target), to which the paths in `layout` refer."""
        return self.args, self.kwargs, self.target

    def replace_tree(self, tree: Any, size: int) -> "Batch":
        """Return a batch of `size` samples with this layout and the contents of `tree`."""
        args, kwargs, target = tree
        return Batch(args, kwargs, target, size, self.layout)

    def get_sample_axis(self, path: str, part: Any) -> int | None:
        """Return the sample axis of the `part` at `path`, or None if all samples share it."""
        return self.layout.get_axis(path, part, self.size)

    def is_part(self, path: str, node: Any) -> bool:
        """Return whether the container `node` at `path` holds one item per sample."""
        return self.get_sample_axis(path, node) is not None

    def get_parts(self) -> list[tuple[Any, int | None]]:
        """Return each input and target part with its sample axis, which is None if shared."""
        parts = collect_parts(self.tree, self.is_part)
        return [(part, self.get_sample_axis(path, part)) for path, part in parts.items()]

    @property
    def padding_masks(self) -> list[Tensor]:
        """The (samples, tokens) attention masks, which are 0 at padding positions."""
        return [
            value
            for name, value in self.kwargs.items()
            if name.endswith("attention_mask")
            and isinstance(value, Tensor)
            and value.ndim == 2
            and self.layout.axes.get(f"{KWARGS_PATH}[{name!r}]", 0) == 0
        ]

    @property
    def mean_token_count(self) -> float:
        """The mean number of non-padding tokens per sample, or 1 without a padding mask."""
        return max(sum(int(mask.count_nonzero()) for mask in self.padding_masks) / self.size, 1)


def concatenate_batches(batches: Sequence[Batch]) -> Batch:
    """Join `batches` of equal structure along their sample axes. Shared parts are the first's."""
    first = batches[0]
    parts = [collect_parts(batch.tree, first.is_part) for batch in batches]

    def concatenate(path: str, part: Any) -> Any:
        axis = first.get_sample_axis(path, part)
        return part if axis is None else concatenate_parts([each[path] for each in parts], axis)

    tree = map_parts(concatenate, first.tree, first.is_part)
    return first.replace_tree(tree, sum(batch.size for batch in batches))


def force_sliceable(batch: Batch) -> Batch:
    """Return `batch` with slicing enabled, for uses that do not depend on the output's values."""
    return Batch(*batch.tree, batch.size, replace(batch.layout, is_sliceable=True))


def compute_mean_token_count(batches: Sequence[Batch]) -> float:
    """Return the mean number of non-padding tokens per sample in `batches`."""
    token_count = sum(batch.size * batch.mean_token_count for batch in batches)
    return token_count / sum(batch.size for batch in batches)


def take_samples(batches: Iterable[Batch], sample_count: float) -> list[Batch]:
    """Return the shortest non-empty prefix of `batches` with at least `sample_count` samples."""
    prefix = []
    for batch in batches:
        prefix.append(batch)
        sample_count -= batch.size
        if sample_count <= 0:
            break
    return prefix


def split_batches(batches: Iterable[Batch], max_size: int) -> Iterator[Batch]:
    """Yield each sample of `batches` once, with sliceable batches limited to `max_size`."""
    for batch in batches:
        step = max_size if batch.layout.is_sliceable else batch.size
        for start in range(0, batch.size, step):
            yield batch.slice_samples(start, start + step)
