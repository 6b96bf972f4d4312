"""Bounded-memory storage of batches: those beyond a memory limit are offloaded to disk."""

from typing import Any

from prunus.data.batch import Batch
from prunus.data.outputs import collect_tensors
from prunus.execution.offload import MemoryQuota, OffloadedValue, OffloadFile

MAX_RESIDENT_BYTES = 2**27


class _OffloadedBatch(Batch):
    """A batch whose `args` and `kwargs` are read from disk on each access."""

    _inputs: dict[str, OffloadedValue[Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # dataclasses.replace calls this class with the fields, and gets an in-memory batch.
        return Batch(*args, **kwargs) if args or kwargs else super().__new__(cls)

    @classmethod
    def offload_batch(cls, batch: Batch, file: OffloadFile) -> Batch:
        """Write the inputs of `batch` to `file` and return a batch that reads them back."""
        offloaded = cls.__new__(cls)
        inputs = {name: OffloadedValue(getattr(batch, name), file) for name in ("args", "kwargs")}
        vars(offloaded).update(
            _inputs=inputs, target=batch.target, size=batch.size, layout=batch.layout
        )
        return offloaded

    @property
    def args(self) -> tuple[Any, ...]:
        return self._inputs["args"].read_value()

    @property
    def kwargs(self) -> dict[str, Any]:
        return self._inputs["kwargs"].read_value()


class BatchStore:
    """Keeps up to `MAX_RESIDENT_BYTES` of batch inputs in memory and offloads the rest."""

    def __init__(self) -> None:
        self._memory_budget, self._file = MemoryQuota(MAX_RESIDENT_BYTES), OffloadFile()

    def __call__(self, batch: Batch) -> Batch:
        """Return `batch` if it fits in memory, or else an offloaded equivalent."""
        tensors = collect_tensors((batch.args, batch.kwargs))
        byte_count = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
        if self._memory_budget.reserve_bytes(batch, byte_count):
            return batch
        return _OffloadedBatch.offload_batch(batch, self._file)
