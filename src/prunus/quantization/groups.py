"""Weight matrices as signed integers with one scale for each group of adjacent inputs."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# The PyTorch kernels read this type, and it has the range of float32.
SCALE_DTYPE = torch.bfloat16
GROUP_SIZES = (32, 64, 128)  # those that every runtime's kernels accept

# Where a group's peak may fall, as a fraction of the lowest level. Above 1 it is clipped.
_PEAK_POSITIONS = (1.0, 0.875, 0.92, 0.96, 1.04, 1.08, 1.13, 1.19, 1.26, -0.875, -0.94, -1.0)
_CHUNK_ELEMENTS = 2**17


@dataclass(frozen=True)
class WeightFormat:
    """Integers of `bits` bits, with a scale for each `group_size` inputs, or for each output."""

    bits: int
    group_size: int | None = None

    @property
    def level_range(self) -> tuple[int, int]:
        """The lowest and the highest integer."""
        return -(2 ** (self.bits - 1)), 2 ** (self.bits - 1) - 1

    def count_groups(self, input_count: int) -> int:
        """Return the number of scales in a row of `input_count` weights."""
        return math.ceil(input_count / self.group_size) if self.group_size else 1

    def count_words(self, input_count: int) -> int:
        """Return the number of int32 words that hold a row of `input_count` weights."""
        return math.ceil(input_count * self.bits / 32)

    def count_bytes(self, shape: tuple[int, ...]) -> int:
        """Return the size of the integers and the scales of a matrix of `shape`."""
        scale_bytes = SCALE_DTYPE.itemsize * self.count_groups(shape[1])
        return shape[0] * (4 * self.count_words(shape[1]) + scale_bytes)

    def split_groups(self, matrix: Tensor) -> Tensor:
        """Return `matrix` with its last axis as (groups, group size), padded with zeros."""
        size = self.group_size or matrix.shape[-1]
        return pad_columns(matrix, size).unflatten(-1, (-1, size))

    def expand_scales(self, scales: Tensor, input_count: int) -> Tensor:
        """Return `scales` repeated for each of `input_count` inputs."""
        return scales.repeat_interleave(self.group_size or input_count, -1)[..., :input_count]


INT8_FORMAT = WeightFormat(8)


class PackedMatrix(NamedTuple):
    """The int32 `words` that `pack_levels` returned for a matrix, and its `scales`."""

    words: Tensor
    scales: Tensor


def pad_columns(matrix: Tensor, multiple: int) -> Tensor:
    """Return `matrix` with zeros appended to its last axis, up to a multiple of `multiple`."""
    padding = -matrix.shape[-1] % multiple
    return F.pad(matrix, (0, padding)) if padding else matrix


def pack_levels(levels: Tensor, bits: int) -> Tensor:
    """Return the rows of `levels` plus 2^(`bits` − 1) in int32 words, lowest bits first."""
    unsigned = (pad_columns(levels, 32 // bits).short() + 2 ** (bits - 1)).byte()
    if bits == 4:
        unsigned = unsigned[..., ::2] | unsigned[..., 1::2] << 4
    return unsigned.flatten().view(torch.int32).view(*levels.shape[:-1], -1).clone()


def unpack_levels(words: Tensor, bits: int, input_count: int) -> Tensor:
    """Return the int8 levels that `pack_levels` stored in `words`."""
    unsigned = words.view(torch.uint8)
    if bits == 4:
        unsigned = torch.stack([unsigned & 15, unsigned >> 4], -1).flatten(-2)
    return (unsigned - 2 ** (bits - 1)).view(torch.int8)[..., :input_count]


def compute_scales(weight: Tensor, weight_format: WeightFormat) -> Tensor:
    """Return the scales of `weight` that clip nothing."""
    peaks = weight_format.split_groups(weight).abs().amax(-1).float()
    return (peaks / weight_format.level_range[1]).to(SCALE_DTYPE)


def search_scales(weight: Tensor, weight_format: WeightFormat, importance: Tensor) -> Tensor:
    """Return the scales of `weight` with the least squared error, weighted by input `importance`.

    The integers have one more negative level than positive ones. A scale may be negative, which
    gives that level to the side of the group's peak.
    """
    low, high = weight_format.level_range
    importance = weight_format.split_groups(importance)
    chunks = []
    for rows in _split_rows(weight):
        groups = weight_format.split_groups(rows).contiguous()
        peaks = groups.take_along_dim(groups.abs().argmax(-1, keepdim=True), -1)
        candidates = torch.stack([peaks / (low * position) for position in _PEAK_POSITIONS])
        candidates = candidates.to(SCALE_DTYPE).float()
        errors = [
            (groups * inverse).round_().clamp_(low, high).mul_(scales).sub_(groups).square_()
            .mul_(importance).sum(-1, keepdim=True)
            for scales, inverse in zip(candidates, invert_scales(candidates), strict=True)
        ]  # fmt: skip
        best = torch.stack(errors).min(0, keepdim=True).indices
        chunks.append(candidates.take_along_dim(best, 0)[0, :, :, 0])
    return torch.cat(chunks).to(SCALE_DTYPE)


def invert_scales(scales: Tensor) -> Tensor:
    """Return 1 / `scales` in float32, with 0 for the scale of a group of zeros."""
    return scales.float().reciprocal().nan_to_num_(0, 0, 0)


def round_to_nearest(weight: Tensor, weight_format: WeightFormat) -> PackedMatrix:
    """Return `weight`, of shape (outputs, inputs), rounded with no calibration."""
    words, scales = [], []
    for rows in _split_rows(weight):
        scales.append(compute_scales(rows, weight_format))
        levels = weight_format.split_groups(rows) * invert_scales(scales[-1])[..., None]
        levels = levels.round_().clamp_(*weight_format.level_range).flatten(1)[:, : rows.shape[1]]
        words.append(pack_levels(levels.to(torch.int8), weight_format.bits))
    return PackedMatrix(torch.cat(words), torch.cat(scales))


def _split_rows(weight: Tensor) -> tuple[Tensor, ...]:
    """Return chunks of `weight` that fit in a core's cache, or the whole of it on a GPU."""
    return weight.split(
        max(_CHUNK_ELEMENTS // weight.shape[1], 1) if weight.is_cpu else len(weight)
    )
