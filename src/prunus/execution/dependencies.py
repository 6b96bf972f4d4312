"""Checksums of the user's code and values that are transitively reachable from some objects.

User code is any code outside the standard library, the installed packages and prunus. Library
code is identified by its name and version.
"""

import argparse
import dataclasses
import dis
import os
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from functools import cache, cached_property, partial
from importlib.machinery import PathFinder
from pathlib import Path, PurePath
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
from torch import Tensor, nn

from prunus.execution.digest import SCALAR_TYPES, compute_digest, get_closure_values

# The id of the namespace that holds a value, and the value's name in that namespace.
DependencyKey = tuple[int, str]

_MAX_DEPTH = 64


def compute_dependency_digests(
    roots: Mapping[str, Any], excluded_tensors: Iterable[Tensor] = ()
) -> dict[DependencyKey, str]:
    """Return a digest of each of `roots` and of each function and variable that they reference.

    The values of `excluded_tensors` are not read.
    """
    walker = _DependencyWalker({id(tensor) for tensor in excluded_tensors})
    walker.add_namespace(0, roots)
    digests = {}
    while walker.pending:
        key, value = walker.pending.pop()
        digests[key] = compute_digest(walker.describe_value(value, {}, 0))
    return digests


class _DependencyWalker:
    def __init__(self, excluded_ids: set[int]) -> None:
        self.pending: list[tuple[DependencyKey, Any]] = []
        self._keys: set[DependencyKey] = set()
        self._excluded_ids = excluded_ids

    def add_namespace(self, namespace_id: int, variables: Mapping[str, Any]) -> None:
        for name, value in variables.items():
            if (key := (namespace_id, name)) not in self._keys:
                self._keys.add(key)
                self.pending.append((key, value))

    def describe_value(self, value: Any, visited: dict[int, Any], depth: int) -> Any:
        """Return nested lists that represent `value`, and enqueue the code that it references."""
        if id(value) in self._excluded_ids or depth > _MAX_DEPTH:
            return None
        if isinstance(value, Enum | PurePath | range):
            return str(value)
        if isinstance(value, (*SCALAR_TYPES, Tensor, np.ndarray, np.generic, CodeType)):
            return value
        if not isinstance(value, tuple | frozenset):  # Python may or may not intern these.
            if id(value) in visited:
                return None
            visited[id(value)] = value  # The reference prevents reuse of the id.
        if isinstance(value, set | frozenset):
            return sorted(
                compute_digest(self.describe_value(x, dict(visited), depth + 1)) for x in value
            )
        return [self.describe_value(x, visited, depth + 1) for x in self._list_children(value)]

    def _list_children(self, value: Any) -> list[Any]:
        match value:
            case Mapping() if value is not os.environ:
                return [item for pair in value.items() for item in pair]
            case list() | tuple():
                return list(value)
            case partial():
                return [value.func, value.args, value.keywords]
            case MethodType():
                return [value.__func__, value.__self__]
            case property():
                return [value.fget, value.fset]
            case cached_property():
                return [value.func]
            case staticmethod() | classmethod():
                return [value.__func__]
            case ModuleType():
                return [_get_library_version(value.__name__)]
            case FunctionType():
                self._add_function(value)
                return [value.__qualname__, _get_library_version(value.__module__)]
            case type():
                for base in filter(_is_user_class, value.__mro__):
                    self.add_namespace(id(base), _get_class_attributes(base))
                return [value.__qualname__, _get_library_version(value.__module__)]
        attributes = getattr(value, "__dict__", {})
        if isinstance(value, nn.Module):
            # Hooks are keyed by a process-wide counter.
            return [type(value)] + [
                item
                for name, attribute in attributes.items()
                for item in (attribute.values() if _is_hook_table(name, attribute) else [attribute])
            ]
        if _has_inspectable_state(value):
            slots = [getattr(value, name, None) for name in getattr(type(value), "__slots__", ())]
            return [type(value), attributes, *slots]
        # Other library objects, such as loggers, hold process state.
        name = value.__qualname__ if isinstance(value, BuiltinFunctionType) else None
        return [type(value), name, attributes.get("__wrapped__")]

    def _add_function(self, function: FunctionType) -> None:
        code = function.__code__
        if not _is_user_file(code.co_filename):
            # A library's decorator holds the user's function in its closure.
            closure = {k: v for k, v in get_closure_values(function).items() if callable(v)}
            constants = {
                name: value
                for name in code.co_names
                if isinstance(value := function.__globals__.get(name), SCALAR_TYPES)
            }
            self.add_namespace(id(function), constants | closure)
            return
        definition = {
            "<code>": code,
            "<imports>": _read_imported_sources(code),
            "<defaults>": (function.__defaults__, function.__kwdefaults__),
        }
        self.add_namespace(id(function), definition | get_closure_values(function))
        names = sorted({name for block in _iterate_code(code) for name in block.co_names})
        package = function.__globals__.get("__package__")
        # A module that is imported inside the function is not among its globals.
        imported = [*names, *(f"{package}.{name}" for name in names if package)]
        candidates = [*map(sys.modules.get, imported), *get_closure_values(function).values()]
        namespaces = [function.__globals__, *map(vars, filter(_is_user_module, candidates))]
        for namespace in namespaces:  # The list grows as attributes name further modules.
            variables = {name: namespace[name] for name in names if name in namespace}
            self.add_namespace(id(namespace), variables)
            for module in filter(_is_user_module, variables.values()):
                if all(vars(module) is not known for known in namespaces):
                    namespaces.append(vars(module))


def _iterate_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_code(constant)


def _read_imported_sources(code: CodeType) -> list[bytes]:
    """Return the source of the user's modules that `code` imports, which may not have run yet."""
    specs = [
        PathFinder.find_spec(instruction.argval.partition(".")[0])
        for block in _iterate_code(code)
        for instruction in dis.get_instructions(block)
        if instruction.opname == "IMPORT_NAME" and instruction.argval
    ]
    paths = [Path(spec.origin) for spec in specs if spec and spec.origin]
    return [path.read_bytes() for path in paths if path.is_file() and _is_user_file(str(path))]


def _get_class_attributes(cls: type) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(cls).items()
        if not name.startswith("__") or isinstance(value, FunctionType)
    }


def _is_hook_table(name: str, value: Any) -> bool:
    return name.startswith("_") and "hooks" in name and isinstance(value, dict)


def _has_inspectable_state(value: Any) -> bool:
    return (
        isinstance(value, SimpleNamespace | argparse.Namespace)
        or dataclasses.is_dataclass(value)
        or _is_user_class(type(value))
        or type(value).__module__.startswith("prunus.")
    )


def _get_library_version(module_name: str | None) -> str | None:
    package = sys.modules.get((module_name or "").partition(".")[0])
    return None if package is None else str(vars(package).get("__version__", "")) or None


def _is_user_class(cls: type) -> bool:
    # A class from a notebook or from `exec` has no module file, but its methods have a filename.
    return _is_user_module(sys.modules.get(cls.__module__)) or any(
        isinstance(method, FunctionType)
        and method.__code__.co_filename != "<string>"
        and _is_user_file(method.__code__.co_filename)
        for method in vars(cls).values()
    )


def _is_user_module(value: Any) -> bool:
    if not isinstance(value, ModuleType):
        return False
    # torch.ops and similar proxies have a `__file__` that is not a real path.
    locations = [vars(value).get("__file__") or "", *(vars(value).get("__path__") or ())]
    return value.__name__ == "__main__" or any(
        Path(location).is_absolute() and _is_user_file(location) for location in locations
    )


@cache
def _is_user_file(filename: str) -> bool:
    library_directories: tuple[str | Path, ...] = (
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        site.getusersitepackages(),
        Path(__file__).parents[1],
    )
    path = Path(filename).resolve()
    return not filename.startswith("<frozen") and not any(
        path.is_relative_to(Path(directory).resolve()) for directory in library_directories
    )
