"""Offloading of tensors to temporary files when they exceed a memory quota."""

import tempfile
import weakref
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from prunus.errors import PrunusError, summarize_error

T = TypeVar("T")


class MemoryQuota:
    """A quota of `byte_count` bytes of memory that several objects share."""

    def __init__(self, byte_count: float) -> None:
        self._free_bytes = byte_count

    def reserve_bytes(self, owner: object, byte_count: int) -> bool:
        """Reserve `byte_count` bytes until `owner` is freed. Return False if they do not fit."""
        if byte_count > self._free_bytes:
            return False
        self._free_bytes -= byte_count
        weakref.finalize(owner, self._release_bytes, byte_count)
        return True

    def _release_bytes(self, byte_count: int) -> None:
        self._free_bytes += byte_count


class OffloadedValue(Generic[T]):
    """A nested `value` whose dense tensors are stored in `offload_file`."""

    def __init__(self, value: T, offload_file: "OffloadFile") -> None:
        leaves, self._tree_spec = tree_flatten(value)
        self._file = offload_file
        self._leaves = [offload_file.store_tensor(x) if _is_offloadable(x) else x for x in leaves]

    def read_value(self) -> T:
        """Return a copy of the value, with each tensor on its original device."""
        leaves = (
            self._file.load_tensor(x) if isinstance(x, _TensorSlot) else x for x in self._leaves
        )
        return tree_unflatten(leaves, self._tree_spec)

    def overwrite_value(self, value: T) -> None:
        """Replace the stored tensors by those of `value`, which have the same shapes and dtypes."""
        for slot, leaf in zip(self._leaves, tree_flatten(value)[0], strict=True):
            self._file.write_tensor(slot.offset, leaf)


def _is_offloadable(leaf: Any) -> bool:
    return type(leaf) is Tensor and leaf.layout == torch.strided and leaf.numel() > 0


class _TensorSlot:
    def __init__(self, offset: int, tensor: Tensor) -> None:
        self.offset, self.shape, self.dtype = offset, tensor.shape, tensor.dtype
        self.device = tensor.device


class OffloadFile:
    """An anonymous temporary file of tensors, which the system deletes even after SIGKILL."""

    def __init__(self) -> None:
        self._file: Any = None
        self._end_offset = 0
        self._free_offsets: dict[int, list[int]] = {}

    def store_tensor(self, tensor: Tensor) -> _TensorSlot:
        """Write `tensor` and return its slot. The bytes are reused once the slot is freed."""
        free_offsets = self._free_offsets.setdefault(tensor.nbytes, [])
        slot = _TensorSlot(free_offsets.pop() if free_offsets else self._end_offset, tensor)
        self._end_offset = max(self._end_offset, slot.offset + tensor.nbytes)
        self.write_tensor(slot.offset, tensor)
        weakref.finalize(slot, free_offsets.append, slot.offset)
        return slot

    def write_tensor(self, offset: int, tensor: Tensor) -> None:
        """Write the bytes of `tensor` at `offset`."""
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115 (closed by the finalizer)
                weakref.finalize(self, self._file.close)
            self._file.seek(offset)
            self._file.write(get_raw_bytes(tensor))
            self._file.flush()
        except OSError as error:
            raise PrunusError(
                f"Cannot offload tensors to {tempfile.gettempdir()} ({summarize_error(error)}). "
                "Set TMPDIR to a directory on a larger disk."
            ) from error

    def load_tensor(self, slot: _TensorSlot) -> Tensor:
        """Return the tensor stored in `slot`."""
        tensor = torch.empty(slot.shape, dtype=slot.dtype)
        self._file.seek(slot.offset)
        self._file.readinto(get_raw_bytes(tensor))
        return tensor.to(slot.device)


def get_raw_bytes(tensor: Tensor) -> memoryview:
    """Return the memory of `tensor`, or of a copy unless it is contiguous and on the CPU."""
    flat = tensor.detach().cpu().contiguous().view(-1)
    # A single element is contiguous at any stride, but a dtype `view` requires stride 1.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data
