"""A checksum of models, data and settings that is equal in every process."""

import dataclasses
import hashlib
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from prunus.execution.offload import get_raw_bytes

SCALAR_TYPES = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)
_MAX_DEPTH = 12


def compute_digest(value: Any) -> str:
    """Return 16 hexadecimal digits that depend on the contents of `value`, not on its address."""
    checksum = hashlib.sha256()
    for chunk in _iterate_chunks(value, set(), 0):
        checksum.update(chunk)
    return checksum.hexdigest()[:16]


def get_closure_values(function: FunctionType) -> dict[str, Any]:
    """Return the bound free variables of `function` by name."""
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The cell is unbound.
            values[name] = cell.cell_contents
    return values


def _iterate_chunks(value: Any, ancestor_ids: set[int], object_depth: int) -> Iterator[Any]:
    if isinstance(value, SCALAR_TYPES):
        yield f"{value!r};".encode()
    elif isinstance(value, Tensor):
        yield f"{value.dtype}{list(value.shape)}".encode()
        yield get_raw_bytes(value.to_dense())
    elif id(value) not in ancestor_ids and object_depth < _MAX_DEPTH:
        depth = object_depth + (not isinstance(value, list | tuple))
        yield b"("
        for child in _list_children(value):
            yield from _iterate_chunks(child, ancestor_ids | {id(value)}, depth)
        yield b")"


def _list_children(value: Any) -> list[Any]:
    match value:
        case Mapping():
            return [item for pair in value.items() for item in pair]
        case list() | tuple():
            return list(value)
        case set() | frozenset():
            return sorted(map(compute_digest, value))
        case np.ndarray() | np.generic():
            content = value.tolist() if value.dtype.hasobject else value.tobytes()
            return [str(value.dtype), value.shape, content]
        case Path() if value.is_file():
            with value.open("rb") as file:
                return [hashlib.file_digest(file, "sha256").digest()]
        case Path():
            return [str(value)]
        case partial():
            return [value.func, value.args, value.keywords]
        case MethodType():
            return [value.__func__, value.__self__]
        case FunctionType():
            defaults = value.__defaults__, value.__kwdefaults__
            return [value.__code__, defaults, get_closure_values(value)]
        case CodeType():
            return [value.co_code, value.co_consts, value.co_names]
        case type() | ModuleType():
            return [value.__name__]
        case nn.Module():
            scalars = [
                {name: x for name, x in vars(module).items() if isinstance(x, SCALAR_TYPES)}
                for module in value.modules()
            ]
            return [repr(value), scalars, dict(value.named_parameters()), list(value.buffers())]
        case _ if dataclasses.is_dataclass(value):
            # A method's setting may name a file as a string, and the file's content matters.
            fields = (getattr(value, field.name) for field in dataclasses.fields(value))
            return [Path(x) if isinstance(x, str) and os.path.isfile(x) else x for x in fields]  # noqa: PTH113
    return [type(value), getattr(value, "__name__", None), getattr(value, "__dict__", None)]
