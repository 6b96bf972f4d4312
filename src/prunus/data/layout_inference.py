"""Inferring the sample count and the sample axes of a batch from the model's behaviour."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, combinations, islice, product
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from prunus.data.batch import Batch, concatenate_batches
from prunus.data.commutation import (
    ROUNDING_TOLERANCE,
    measure_commutation_error,
    probe_model,
    slice_ends,
)
from prunus.data.layout import SampleLayout, collect_parts, get_shape
from prunus.data.outputs import Model, collect_tensors
from prunus.execution.seeding import use_seed

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _LayoutSearchConfig:
    max_candidates: int = 32  # per sample count
    axis_count: int = 3  # only this many leading axes can be the sample axis
    exact_error: float = 1e-4  # a candidate within this error ends the search


_SEARCH = _LayoutSearchConfig()


class LayoutInference:
    """Sets the `size` and `layout` of batches for `model`, probing once per batch structure."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._verified: list[SampleLayout] = []
        self._unverified: dict[Any, SampleLayout] = {}

    def annotate_batch(self, batch: Batch) -> Batch:
        """Return `batch` with its sample count and layout."""
        for layout in self._verified:
            if (size := _count_samples(batch, layout)) is not None:
                return replace(batch, size=size, layout=layout)
        sizes = _list_sample_counts(batch, axis_count=1)
        if sizes in ([], [0], [1]):
            return replace(batch, size=0 if sizes == [0] else 1)
        # An axis of size 1 is ambiguous, so such a batch does not decide for the others.
        shapes = [get_shape(part) for part in _collect_inputs(batch).values()]
        structure = tuple(tuple(size == 1 for size in shape) for shape in shapes)
        with use_seed(0):
            if structure not in self._unverified:
                if verified := self._search_layout(batch):
                    logger.debug("Sample axes: %s", verified.layout)
                    self._verified.append(verified.layout)
                    return verified
                logger.info("Slicing a batch changes the model's output, so batches stay whole.")
                self._unverified[structure] = self._find_counting_layout(batch)
            layout = self._unverified[structure]
            size = _count_samples(batch, layout, is_complete=False)
            if size is None:
                output = probe_model(self._model, batch)
                is_unbatched = isinstance(batch.target, Tensor) and batch.target.ndim == 0
                size = 1 if is_unbatched else sizes[0] if output is None else len(output)
        return replace(batch, size=size, layout=layout)

    def _search_layout(self, batch: Batch) -> Batch | None:
        """Return `batch` with the layout whose slices best commute with the model, if any do."""
        best, best_error, output_axis = None, ROUNDING_TOLERANCE, 0
        for candidate in self._generate_candidates(batch):
            error, axis = measure_commutation_error(self._model, candidate)
            if error < best_error or (best is None and error == best_error):
                best, best_error, output_axis = candidate, error, axis
            if error <= _SEARCH.exact_error:
                break
        if best is None:
            return None
        # A model may require an order, such as descending length, that sampling would not keep.
        reordered = concatenate_batches(slice_ends(best)[::-1])
        accepts_any_order = probe_model(self._model, reordered) is not None
        target_axes = _find_target_axes(batch.target, best.size, output_axis)
        is_sliceable = accepts_any_order and None not in target_axes.values()
        layout = SampleLayout({**best.layout.axes, **target_axes}, is_sliceable)
        return replace(batch, size=best.size, layout=layout)

    def _generate_candidates(self, batch: Batch) -> Iterator[Batch]:
        """Yield the inputs of `batch` under each plausible layout, the most common first."""
        sizes = _list_sample_counts(batch, _SEARCH.axis_count)
        yield from islice(_generate_layouts(batch, sizes[0]), 1)
        output = probe_model(self._model, batch)
        if output is None:
            return
        for size in sizes:
            is_flattened = output.ndim > 1 and size > 0 and len(output) % size == 0
            if size and (size in output.shape[: _SEARCH.axis_count] or is_flattened):
                start = int(size == sizes[0])
                yield from islice(_generate_layouts(batch, size), start, _SEARCH.max_candidates)

    def _find_counting_layout(self, batch: Batch) -> SampleLayout:
        """Return a non-sliceable layout that lists the parts with one entry per prediction."""
        output = probe_model(self._model, batch)
        inputs = _collect_inputs(batch)
        paths = [path for path, part in inputs.items() if isinstance(part, PackedSequence)]
        lengths = {get_shape(part)[0] for part in inputs.values()}
        if not paths and len(lengths) == 1 and (output is None or lengths == {len(output)}):
            paths = list(inputs)
        axes: dict[str, int | None] = dict.fromkeys(paths, 0)
        if not axes and output is not None:
            target_axes = _find_target_axes(batch.target, len(output), 0)
            axes = {path: 0 for path, axis in target_axes.items() if axis == 0}
        return SampleLayout(axes, is_sliceable=False)


def _count_samples(batch: Batch, layout: SampleLayout, is_complete: bool = True) -> int | None:
    """Return the common size of the sample axes in `layout`, or None if `batch` does not fit it.

    With `is_complete`, `layout` must list every non-scalar tensor of `batch`.
    """
    parts = collect_parts(batch.tree, lambda path, _: path in layout.axes)
    if is_complete and any(get_shape(parts[path]) for path in parts.keys() - layout.axes.keys()):
        return None
    sizes = {
        get_shape(parts.get(path))[axis : axis + 1]
        for path, axis in layout.axes.items()
        if axis is not None
    }
    return sizes.pop()[0] if len(sizes) == 1 and () not in sizes else None


def _is_list(path: str, node: Any) -> bool:
    # The tuple at "[0]" holds the positional arguments.
    is_constant_tuple = (
        type(node) is tuple and path not in ("", "[0]") and not collect_tensors(node)
    )
    return isinstance(node, list) or is_constant_tuple


def _is_batched(node: Any, size: int) -> bool:
    """Return whether each item of the list `node` could itself be a batch of `size` samples."""
    tensors = collect_tensors(node)
    return bool(tensors) and all(size in tensor.shape[:2] for tensor in tensors)


def _collect_inputs(batch: Batch, is_part: Any = lambda path, node: False) -> dict[str, Any]:
    """Return the non-scalar parts of the inputs of `batch`, by path."""
    parts = collect_parts((batch.args, batch.kwargs), is_part)
    return {path: part for path, part in parts.items() if get_shape(part)}


def _list_sample_counts(batch: Batch, axis_count: int) -> list[int]:
    """Return the input list lengths and the sizes of `axis_count` leading axes, likeliest first."""
    shapes = [get_shape(part) for part in _collect_inputs(batch).values()]
    lengths = [get_shape(part)[0] for part in _collect_inputs(batch, _is_list).values()]
    sizes = [shape[axis] for axis in range(axis_count) for shape in shapes if len(shape) > axis]
    target = collect_parts(batch.target, _is_list).values()
    votes = [shape[0] for shape in chain(shapes, map(get_shape, target)) if shape]
    # A size of 1 comes last, since it usually marks broadcasting.
    return sorted(dict.fromkeys(sizes + lengths), key=lambda size: (size < 2, -votes.count(size)))


def _generate_layouts(batch: Batch, size: int) -> Iterator[Batch]:
    """Yield the inputs of `batch` with each assignment of axes that gives `size` samples."""

    def has_size(path: str, node: Any) -> bool:
        return _is_list(path, node) and len(node) == size

    # A list of `size` items holds either samples or batched tensors.
    alternatives = (
        _collect_inputs(batch, lambda p, node: has_size(p, node) and not _is_batched(node, size)),
        _collect_inputs(batch, has_size),
        _collect_inputs(batch),
    )
    inputs_by_paths = {tuple(parts): parts for parts in alternatives}
    for change_count in range(max(map(len, inputs_by_paths)) + 1):
        for parts in inputs_by_paths.values():
            options = {path: _list_axes(part, size) for path, part in parts.items()}
            default = {path: axes[0] for path, axes in options.items()}
            ambiguous = [path for path, axes in options.items() if len(axes) > 1]
            for paths in combinations(ambiguous, change_count):
                for choice in product(*(options[path][1:] for path in paths)):
                    axes = default | dict(zip(paths, choice, strict=True))
                    shared = [parts[path] for path, axis in axes.items() if axis is None]
                    if len(shared) < len(axes) and not any(_may_abort(p, size) for p in shared):
                        yield Batch(batch.args, batch.kwargs, None, size, SampleLayout(axes))


def _list_axes(part: Any, size: int) -> list[int | None]:
    if isinstance(part, Tensor) and part.layout != torch.strided:
        return [None]
    shape = get_shape(part)[: _SEARCH.axis_count]
    return [*(axis for axis, length in enumerate(shape) if length == size), None]


def _may_abort(part: Any, size: int) -> bool:
    """Return whether `part` may index a sliced axis on a GPU, where an index error is fatal."""
    if not isinstance(part, Tensor) or part.is_cpu or part.is_floating_point():
        return False
    return len(part) > 1 and part.numel() > 0 and 1 < int(part.max()) < size


def _find_target_axes(target: Any, size: int, output_axis: int) -> dict[str, int | None]:
    """Return the sample axis of each part of `target`, preferring `output_axis`, or None."""

    def is_sample_list(path: str, node: Any) -> bool:
        if not _is_list(path, node):
            return False
        is_tensor_list = all(isinstance(item, Tensor) for item in node)
        return len(node) == size and not (is_tensor_list and _is_batched(node, size))

    axes = {}
    for path, part in collect_parts((None, None, target), is_sample_list).items():
        if shape := get_shape(part):
            matches = [axis for axis in (output_axis, 0) if shape[axis : axis + 1] == (size,)]
            axes[path] = matches[0] if matches else None
    return axes
