"""Collectives for a job on several processes. With one process, none of them communicates.

Every rank runs the same code on the same data. The ranks shard the expensive passes, and take any
value that could differ between them, such as a timing, from rank 0.
"""

import atexit
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from itertools import islice
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from prunus.errors import PrunusError, summarize_error

T = TypeVar("T")
R = TypeVar("R")

_IS_DISTRIBUTED: ContextVar[bool] = ContextVar("is_distributed", default=False)


def _has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


@contextmanager
def _set_distributed(is_distributed: bool) -> Iterator[None]:
    token = _IS_DISTRIBUTED.set(is_distributed)
    try:
        yield
    finally:
        _IS_DISTRIBUTED.reset(token)


@contextmanager
def enable_distributed(device: torch.device | str | None = None) -> Iterator[None]:
    """Distribute the block over the processes that torchrun or Accelerate started.

    If there is no process group, one is created. It uses NCCL only if `device` is a CUDA device,
    or if `device` is None and CUDA is available.
    """
    is_launched = "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1
    if is_launched and not _has_process_group():
        device_type, _, index = str(device or "cuda").partition(":")
        uses_cuda = device_type == "cuda" and torch.cuda.is_available()
        if uses_cuda:
            torch.cuda.set_device(int(index or os.environ.get("LOCAL_RANK", "0")))
        dist.init_process_group("cpu:gloo,cuda:nccl" if uses_cuda else "gloo")
        atexit.register(_destroy_process_group)
    with _set_distributed(_has_process_group()):
        yield


def _destroy_process_group() -> None:
    if _has_process_group():
        dist.destroy_process_group()


@cache
def _get_cpu_group(world_group: Any) -> Any:
    """Return a group that reduces CPU tensors, which a caller's NCCL-only group cannot do."""
    is_nccl_only = dist.get_backend(world_group) == dist.Backend.NCCL
    return dist.new_group(backend="gloo") if is_nccl_only else world_group


def get_world_size() -> int:
    """Return the number of processes that run the current block."""
    return dist.get_world_size() if _IS_DISTRIBUTED.get() else 1


def get_rank() -> int:
    """Return the index of this process among those that run the current block."""
    return dist.get_rank() if _IS_DISTRIBUTED.get() else 0


def is_main_process() -> bool:
    """Return whether this is the process that saves and prints, during a job or after it."""
    return not _has_process_group() or dist.get_rank() == 0


@contextmanager
def _wrap_collective_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise PrunusError(
            f"Another process of this job exited or timed out ({summarize_error(error)})."
        ) from error


def gather_values(value: T) -> list[T]:
    """Return the `value` of every rank, in rank order. Its tensors should be on the CPU."""
    values = [value] * get_world_size()
    if get_world_size() > 1:
        with _wrap_collective_errors():
            dist.all_gather_object(values, value, group=_get_cpu_group(dist.group.WORLD))
    return values


def reduce_sum(tensors: Iterable[Tensor]) -> None:
    """Replace each of `tensors` in place by its sum over the ranks."""
    for tensor in tensors if get_world_size() > 1 else ():
        total = tensor.contiguous()
        with _wrap_collective_errors():
            dist.all_reduce(total, group=_get_cpu_group(dist.group.WORLD) if total.is_cpu else None)
        tensor.copy_(total)


def select_local_shard(items: Sequence[T]) -> list[tuple[int, T]]:
    """Return this rank's shard of `items`, as (index, item) pairs."""
    return list(enumerate(items))[get_rank() :: get_world_size()]


def gather_by_index(values_by_index: dict[int, T]) -> list[T]:
    """Return the values in the `values_by_index` of all ranks, sorted by index."""
    merged = {
        index: value for shard in gather_values(values_by_index) for index, value in shard.items()
    }
    return [merged[index] for index in sorted(merged)]


def map_across_ranks(items: Iterable[T], compute: Callable[[T], R]) -> Iterator[tuple[T, R]]:
    """Lazily yield (item, `compute(item)`) for all `items`. Rank i mod n computes item i."""
    iterator = iter(items)
    while chunk := list(islice(iterator, get_world_size())):
        if get_world_size() == 1:
            yield chunk[0], compute(chunk[0])
            continue
        shard = {
            index: _run_locally(partial(compute, item)) for index, item in select_local_shard(chunk)
        }
        for item, (result, error_message) in zip(chunk, gather_by_index(shard), strict=True):
            if error_message:
                raise PrunusError(error_message)
            yield item, result


def run_on_rank_zero(compute: Callable[[], R]) -> R:
    """Call `compute` on rank 0 and return its result on every rank."""
    return next(map_across_ranks([None], lambda _: compute()))[1]


def _run_locally(compute: Callable[[], Any]) -> tuple[Any, str | None]:
    """Return (result, None) or (None, error message), so that every rank can raise the error."""
    try:
        with _set_distributed(False):
            return compute(), None
    except PrunusError as error:
        return None, str(error)
