"""Input augmentation for training: shifts, horizontal flips and text splicing."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from prunus.data.batch import Batch, take_samples
from prunus.execution.seeding import use_seed
from prunus.tasks.task import Task

logger = logging.getLogger(__name__)

_TEXT_INPUT_NAMES = {"input_ids", "attention_mask", "token_type_ids", "position_ids"}


@dataclass(frozen=True)
class _AugmentationConfig:
    min_image_size: int = 16
    min_waveform_length: int = 2000
    probe_samples: int = 64
    # The allowed output change, as a fraction of the distance between different samples.
    tolerance: float = 0.05


_AUGMENTATION = _AugmentationConfig()


@dataclass(frozen=True)
class Augmentation:
    """The enabled transforms."""

    shift: bool = False
    mirror: bool = False
    splice: bool = False
    fixed_tokens: tuple[int, ...] = ()  # Splicing keeps these, because a model may count them.

    def __call__(self, batch: Batch) -> tuple[Batch, bool]:
        """Return a random augmentation of `batch`, and whether its labels are still valid."""
        if self.splice and batch.size > 1 and _is_text(batch) and torch.rand(()) < 0.5:
            return _splice_texts(batch, self.fixed_tokens), False
        should_flip = self.mirror and bool(torch.rand(()) < 0.5)
        if self.shift:
            batch = _transform_inputs(batch, _shift_samples)
        return (_transform_inputs(batch, _flip_images), False) if should_flip else (batch, True)

    def perturb_batch(self, batch: Batch) -> Batch:
        """Return `batch` shifted and flipped, if enabled, so that a model has not memorized it."""
        for enabled, transform in ((self.shift, _shift_samples), (self.mirror, _flip_images)):
            batch = _transform_inputs(batch, transform) if enabled else batch
        return batch


@torch.no_grad()
def select_augmentation(
    task: Task, original: nn.Module, batches: Sequence[Batch], seed: int
) -> Augmentation:
    """Return the augmentation for `task` and `batches`, testing random shifts with `seed`.

    Texts are spliced. Images and waveforms get the transforms to which `original` is invariant,
    so photos are flipped and digits are not. Boxes, masks and tables are not augmented.
    """
    batch = batches[0].slice_samples(0, _AUGMENTATION.probe_samples)
    # Every token is a label for a language model, and splicing would invalidate those labels.
    if _is_text(batch) and not task.predicts_text:
        return Augmentation(splice=True, fixed_tokens=_find_common_tokens(batches))
    inputs = [x for x in tree_leaves((batch.args, batch.kwargs)) if isinstance(x, Tensor)]
    target = batch.target
    has_classes = isinstance(target, Tensor) and target.ndim == 1 and not target.is_floating_point()
    if len(inputs) != 1 or not _get_shiftable_axes(inputs[0]) or len(inputs[0]) != batch.size:
        return Augmentation()
    if task.labelled and not has_classes:
        return Augmentation()
    reference = batch.call_model(original)
    base_loss = float(task.compute_distillation_loss(reference, reference, batch))

    def measure_distance(transform: Callable[[Tensor], Tensor]) -> float:
        output = _transform_inputs(batch, transform).call_model(original)
        return float(task.compute_distillation_loss(output, reference, batch)) - base_loss

    with use_seed(seed):
        max_distance = _AUGMENTATION.tolerance * measure_distance(lambda x: x.roll(1, 0))
        augmentation = Augmentation(
            shift=measure_distance(_shift_samples) < max_distance,
            mirror=inputs[0].ndim == 4 and measure_distance(_flip_images) < max_distance,
        )
    logger.debug("Selected %s", augmentation)
    return augmentation


def _is_text(batch: Batch) -> bool:
    names = {name for name, value in batch.kwargs.items() if isinstance(value, Tensor)}
    has_only_text = not batch.args and {"input_ids"} <= names <= _TEXT_INPUT_NAMES
    return has_only_text and batch.kwargs["input_ids"].shape[:-1] == (batch.size,)


def _find_common_tokens(batches: Sequence[Batch]) -> tuple[int, ...]:
    """Return the token ids in every probed text of `batches`: special and shared prompt tokens."""
    probes = filter(_is_text, take_samples(batches, _AUGMENTATION.probe_samples))
    token_sets = (set(ids) for batch in probes for ids in batch.kwargs["input_ids"].tolist())
    return tuple(sorted(set.intersection(*token_sets)))


def _splice_texts(batch: Batch, fixed_tokens: Sequence[int]) -> Batch:
    """Return `batch` with about the second half of each text taken from another text."""
    ids = batch.kwargs["input_ids"]
    movable = ~torch.isin(ids, ids.new_tensor(fixed_tokens))
    for mask in batch.padding_masks:
        movable &= mask.bool()
    offset = int(torch.randint(1, batch.size, ()))
    movable &= movable.roll(offset, 0)
    start = movable.sum(1, keepdim=True) * (0.25 + 0.5 * torch.rand(batch.size, 1)).to(ids.device)
    spliced = ids.roll(offset, 0).where(movable & (movable.cumsum(1) > start + 0.5), ids)
    return Batch((), batch.kwargs | {"input_ids": spliced}, batch.target, batch.size)


def _get_shiftable_axes(x: Tensor) -> tuple[int, ...]:
    """Return the spatial axes if `x` holds images, the time axis for waveforms, and else ()."""
    if not x.is_floating_point():
        return ()
    if x.ndim == 4 and x.shape[1] <= 4 and min(x.shape[2:]) >= _AUGMENTATION.min_image_size:
        return (2, 3)
    is_waveform = x.ndim in (2, 3) and x.shape[-1] >= _AUGMENTATION.min_waveform_length
    return (x.ndim - 1,) if is_waveform else ()


def _transform_inputs(batch: Batch, transform: Callable[[Tensor], Tensor]) -> Batch:
    args, kwargs = tree_map_only(Tensor, transform, (batch.args, batch.kwargs))
    return Batch(args, kwargs, batch.target, batch.size)


def _shift_samples(x: Tensor) -> Tensor:
    """Return `x` with each sample shifted by up to 10% of its size, with replicate padding."""
    for axis in _get_shiftable_axes(x):
        size = x.shape[axis]
        offsets = torch.randint(-(size // 10), size // 10 + 1, (len(x), 1))
        indices = (torch.arange(size) + offsets).clamp(0, size - 1).to(x.device)
        shape = [n if dim in (0, axis) else 1 for dim, n in enumerate(x.shape)]
        x = x.gather(axis, indices.view(shape).expand_as(x))
    return x


def _flip_images(x: Tensor) -> Tensor:
    return x.flip(-1)
