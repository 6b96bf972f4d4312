"""A dense layer's call in matrix form: `output rows = input rows @ weight.T + bias`."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from prunus.data.batch import Batch
from prunus.structure.calls import flatten_tree
from prunus.structure.layers import DenseLayer
from prunus.structure.windows import Window, compute_windows

_TRANSPOSED_ARGUMENTS = (
    "input",
    "weight",
    "bias",
    "stride",
    "padding",
    "output_padding",
    "groups",
    "dilation",
)


@dataclass(frozen=True)
class LayerCall:
    """The arguments of one call of `layer`. A row is a token or a convolution's input patch."""

    layer: DenseLayer
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def _operands(self) -> list[Tensor]:
        tensors = flatten_tree((self.args, self.kwargs))
        return tensors[-2:] if self.layer.kind == "matmul" else tensors[:2]

    @property
    def x(self) -> Tensor:
        """The input tensor."""
        return self._operands[0]

    @property
    def weight(self) -> Tensor:
        """A view of the weight with shape (outputs, *kernel, input channels)."""
        weight = self._operands[1].detach()
        if self.layer.is_transposed:
            return weight.movedim(0, -1)
        return weight.T if self.layer.kind == "matmul" else weight.movedim(1, -1)

    @property
    def bias(self) -> Tensor | None:
        """The bias, or None if the call has none."""
        tensors = flatten_tree((self.args, self.kwargs))
        return tensors[0 if self.layer.kind == "matmul" else 2] if len(tensors) > 2 else None

    @property
    def column_count(self) -> int:
        """The length of an input row."""
        return self.weight.shape[1:-1].numel() * self.x.shape[self.channel_dim]

    @property
    def channel_dim(self) -> int:
        """The channel dimension of the input and the output."""
        return 1 if self.layer.kind == "conv" else -1

    def flatten_to_rows(self, tensor: Tensor) -> Tensor:
        """Return `tensor`, the input or the output, with shape (positions, channels)."""
        return tensor.movedim(self.channel_dim, -1).reshape(-1, tensor.shape[self.channel_dim])

    def gather_input_rows(self, indices: Tensor) -> Tensor:
        """Return the input rows at `indices`, with the column order of `weight.flatten(1)`."""
        if self.layer.kind != "conv":
            return gather_rows(self.x, -1, indices)
        x = self.x.movedim(1, -1)
        if self.layer.is_transposed:
            x, windows = self._dilate_input(x)
        else:
            windows = compute_windows(self.args, self.kwargs, self.weight.shape[1:-1])
        if any(padding := [n for window in reversed(windows) for n in window.padding]):
            x = F.pad(x, [0, 0, *padding])
        # Unfolding the positions lets each kernel tap copy its channels as one contiguous vector.
        positions = torch.arange(x.shape[:-1].numel(), device=x.device).view(x.shape[:-1])
        for axis, window in enumerate(windows, 1):
            positions = positions.unfold(axis, window.span, window.stride)[..., :: window.dilation]
        taps = positions.flatten(0, len(windows)).flatten(1).index_select(0, indices)
        taps = taps.flip(1) if self.layer.is_transposed else taps
        return gather_rows(x, -1, taps.flatten()).reshape(len(indices), self.column_count)

    def _dilate_input(self, x: Tensor) -> tuple[Tensor, list[Window]]:
        """Return the input and windows of the plain convolution that equals this transposed one."""
        options = dict(zip(_TRANSPOSED_ARGUMENTS, self.args, strict=False)) | self.kwargs
        kernel = self.weight.shape[1:-1]
        windows = compute_windows((), options, kernel)
        extras = compute_windows((), {"padding": options.get("output_padding", 0)}, kernel)
        sizes = [(n - 1) * w.stride + 1 for n, w in zip(x.shape[1:-1], windows, strict=True)]
        dilated = x.new_zeros(len(x), *sizes, x.shape[-1])
        dilated[:, *(slice(None, None, window.stride) for window in windows)] = x
        margins = [window.span - 1 - window.padding[0] for window in windows]
        return dilated, [
            window._replace(stride=1, padding=(margin, margin + extra.padding[0]))
            for window, margin, extra in zip(windows, margins, extras, strict=True)
        ]

    def get_row_mask(self, batch: Batch) -> Tensor | None:
        """Return 0 for padding rows and 1 for others, or None if no mask of `batch` matches."""
        row_count = math.prod(self.x.shape[:-1])
        for mask in batch.padding_masks if self.layer.kind != "conv" else ():
            if mask.shape == self.x.shape[:-1] or (self.x.ndim == 2 and mask.numel() == row_count):
                return mask.flatten().float()
        return None


def gather_rows(tensor: Tensor, channel_dim: int, indices: Tensor) -> Tensor:
    """Return the vectors along `channel_dim` of `tensor` at the flattened position `indices`."""
    tensor = tensor.movedim(channel_dim, -1)
    if tensor.is_contiguous():
        return tensor.view(-1, tensor.shape[-1]).index_select(0, indices)
    return tensor[torch.unravel_index(indices, tensor.shape[:-1])]
