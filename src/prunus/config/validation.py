"""Validation of arguments against their type annotations."""

import typing
from collections.abc import Collection, Iterable
from dataclasses import fields, is_dataclass
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

import numpy as np
from pydantic import ConfigDict, TypeAdapter, ValidationError

from prunus.errors import PrunusError

_STRICT = ConfigDict(strict=True, allow_inf_nan=False, arbitrary_types_allowed=True)


@cache
def _get_adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation, config=_STRICT)


def validate_value(name: str, value: Any, annotation: Any, hint: str = "") -> Any:
    """Return `value` as a Python value of type `annotation`, or raise a `PrunusError`.

    The message names the argument `name`, and ends with `hint`.
    """
    try:
        scalar = value.item() if isinstance(value, np.generic) else value
        return _get_adapter(annotation).validate_python(scalar)
    except ValidationError as error:
        cause = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise PrunusError(f"Invalid {name}={value!r}. {cause}. {hint}".strip()) from error


def validate_fields(settings: Any) -> None:
    """Replace each field of the frozen dataclass `settings` by its validated value."""
    annotations = typing.get_type_hints(type(settings), include_extras=True)
    for field in fields(settings):
        name, hint = field.name, field.metadata.get("hint", "")
        if is_dataclass(annotations[name]):  # it has validated itself
            continue
        value = validate_value(name, getattr(settings, name), annotations[name], hint)
        object.__setattr__(settings, name, value)


def check_patterns(name: str, patterns: Iterable[str], module_names: Collection[str]) -> None:
    """Raise a `PrunusError` if a pattern in the setting `name` matches none of `module_names`."""
    for pattern in patterns:
        if not any(fnmatchcase(module_name, pattern) for module_name in module_names):
            examples = ", ".join(list(module_names)[:5])
            raise PrunusError(
                f"{name}: the pattern {pattern!r} matches no prunable module, such as {examples}."
            )
