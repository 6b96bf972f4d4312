"""Statistics of all labels in the data, and the label encoding that they imply."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from prunus.data.batch import Batch
from prunus.data.decoding import IGNORE_INDEX
from prunus.data.outputs import find_padding_mask
from prunus.errors import PrunusError

VOID_PIXEL = 255
_MAX_DISTINCT_VALUES = 1024
_SUM_TOLERANCE = 0.02  # Allows for probabilities that were rounded in a data file.


def sums_to_one(values: Tensor, axis: int) -> bool:
    """Return whether `values` are probability distributions along `axis`. NaN is skipped."""
    is_normalized = (values.nansum(axis) - 1).abs() <= _SUM_TOLERANCE
    return bool((is_normalized | values.isnan().all(axis)).all() and not (values < 0).any())


@dataclass
class LabelSummary:
    """Order-independent statistics of labels, in bounded memory. NaN and -100 are excluded."""

    minimum: float = math.inf
    maximum: float = -math.inf
    # The distinct values, or None if there are too many to keep.
    values: set[float] | None = field(default_factory=set)
    is_integral: bool = True
    # The axes along which every label is a probability distribution.
    distribution_axes: set[int] = field(default_factory=lambda: {-1, 1})
    # The axes along which every label has exactly one value above 0.5.
    single_peak_axes: set[int] = field(default_factory=lambda: {-1, 1})
    has_negative_padding: bool = False
    # The batches that hold `minimum` and `maximum`.
    extreme_batches: dict[str, Batch] = field(default_factory=dict)

    def add_batch(self, batch: Batch) -> None:
        """Update the statistics with the tensor `batch.target`."""
        labels = batch.target.cpu().double()
        labels = labels.masked_fill(labels == IGNORE_INDEX, math.nan)
        self.distribution_axes = {
            axis for axis in self.distribution_axes if labels.ndim > 1 and sums_to_one(labels, axis)
        }
        self.single_peak_axes = {
            axis
            for axis in self.single_peak_axes
            if labels.ndim > 1 and ((labels > 0.5).sum(axis) == 1).all()
        }
        values = labels[~labels.isnan()]
        if not values.numel():
            return
        minimum, maximum = map(float, values.aminmax())
        if minimum < self.minimum:
            self.minimum, self.extreme_batches["minimum"] = minimum, batch
        if maximum > self.maximum:
            self.maximum, self.extreme_batches["maximum"] = maximum, batch
        self.is_integral = self.is_integral and bool((values == values.round()).all())
        if self.values is not None:
            self.values.update(values.unique()[: _MAX_DISTINCT_VALUES + 1].tolist())
            self.values = self.values if len(self.values) <= _MAX_DISTINCT_VALUES else None
        if minimum < 0 and labels.ndim == 2:
            mask = find_padding_mask(labels.shape, batch)
            self.has_negative_padding |= mask is not None and bool((labels[~mask.cpu()] < 0).any())


@dataclass(frozen=True)
class LabelEncoding:
    """How the labels in the data represent classes."""

    # Whether the labels are class probabilities: one-hot, smoothed or soft.
    is_soft: bool = False
    # The label value of each class, in ascending order, if it is not the class index.
    class_values: tuple[float, ...] = ()

    def convert_labels(self, labels: Tensor, class_count: int, axis: int | None) -> Tensor:
        """Return `labels` as indices below `class_count`, with -100 where there is no label.

        `axis` is the class axis of soft labels, or None for one probability per binary decision.
        """
        if self.is_soft:
            if axis is None:
                return (labels > 0.5).long().where(labels >= 0, IGNORE_INDEX)
            probabilities, indices = labels.float().max(axis)
            return indices.where(probabilities >= 0, IGNORE_INDEX)
        if self.class_values:
            matches = labels[..., None] == torch.tensor(self.class_values, device=labels.device)
            return matches.byte().argmax(-1).where(matches.any(-1), IGNORE_INDEX)
        indices = labels.long().where(labels >= 0, IGNORE_INDEX)
        if indices.ndim > 2 and class_count <= VOID_PIXEL:
            indices = indices.masked_fill(indices == VOID_PIXEL, IGNORE_INDEX)
        if indices.max() >= class_count:
            raise PrunusError(
                f"The data has the label {int(indices.max())}, but the model's classes "
                f"are 0 to {class_count - 1}."
            )
        return indices


def infer_index_encoding(
    summary: LabelSummary, class_count: int, is_per_sample: bool
) -> LabelEncoding:
    """Return the encoding of the integer labels in `summary` for `class_count` classes.

    Negative labels are classes if there are exactly as many distinct labels as classes. They mark
    ignored positions if they occur at padding or beside the last class index, or if the labels
    are per token or pixel (not `is_per_sample`). Anything else raises a PrunusError.
    """
    if summary.minimum >= 0 or summary.has_negative_padding or summary.values is None:
        return LabelEncoding()
    values = sorted(summary.values)
    if len(values) == class_count and (values == [-1, 1] or values[-1] < class_count - 1):
        return LabelEncoding(class_values=tuple(values))
    if summary.maximum >= class_count - 1 or not is_per_sample:
        return LabelEncoding()
    raise PrunusError(
        f"The negative label {summary.minimum:g} is ambiguous: the labels range up to "
        f"{summary.maximum:g}, and the model has {class_count} classes. Number the classes from 0, "
        f"and mark ignored samples with {IGNORE_INDEX}."
    )
