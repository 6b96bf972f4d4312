"""Removal of absolute paths from saved metadata."""

import copy
import dataclasses
import os
import re
from pathlib import Path, PurePath, PureWindowsPath
from typing import Any, TypeVar

T = TypeVar("T")

_ROOT = r"(?:/|[A-Za-z]:[\\/])"
_WHOLE_PATH = re.compile(rf"{_ROOT}[^\n]*[\\/][^\n]+")
_EMBEDDED_PATH = re.compile(
    rf"""(?<=['"]){_ROOT}[^'"\n]+(?=['"])|(?<![\w./\\<-]){_ROOT}(?!/)[^\s'",;)]+"""
)
# Labels and tokens such as "/m/09x0r" only resemble paths.
_LITERAL_KEY = re.compile(r"label|_tokens?$|_tokens_decoder$|template")
_PATH_KEY = re.compile(r"path|dir|file|model|checkpoint|_name$|_from$")


def strip_paths(value: T, key: str = "") -> T:
    """Return a copy of `value` with each absolute path reduced to its last component.

    `value` may nest strings, lists, tuples, dicts and dataclasses. `key` is the name that it is
    stored under. A string is a path if its top directory exists, or if `key` denotes a path.
    """
    result: Any = value
    if _LITERAL_KEY.search(key):
        return value
    if isinstance(value, str | PurePath):
        result = _strip_text(str(value), key)
    elif isinstance(value, dict):
        result = {name: strip_paths(item, str(name)) for name, item in value.items()}
    elif isinstance(value, list | tuple) and type(value) in (list, tuple):
        result = type(value)(strip_paths(item, key) for item in value)
    elif dataclasses.is_dataclass(value):
        result = copy.copy(value)
        for field in dataclasses.fields(value):
            stripped = strip_paths(getattr(value, field.name), field.name)
            object.__setattr__(result, field.name, stripped)
    return result


def _strip_text(text: str, key: str) -> str:
    if _WHOLE_PATH.fullmatch(text) and (_PATH_KEY.search(key) or _is_local_path(text)):
        return PureWindowsPath(text).name  # It splits at both separators.
    return _EMBEDDED_PATH.sub(
        lambda match: PureWindowsPath(match[0]).name if _is_local_path(match[0]) else match[0], text
    )


def _is_local_path(text: str) -> bool:
    parts = Path(text).parts
    return Path(text).is_absolute() and len(parts) > 2 and os.path.isdir(Path(*parts[:2]))  # noqa: PTH112
