"""Build a method's settings from a TOML recipe and `--set key=value` assignments."""

import tomllib
import typing
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from prunus.errors import PrunusError, wrap_errors
from prunus.methods import METHODS
from prunus.sources.factories import is_factory, load_object


def build_method_settings(name: str | None, recipe: str | None, assignments: Sequence[str]) -> Any:
    """Return the method's settings. `name` and `assignments` override the file `recipe`."""
    values: dict[str, Any] = {}
    if recipe is not None:
        with wrap_errors(f"Cannot read the recipe {recipe}"):
            values = tomllib.loads(Path(recipe).read_text(encoding="utf-8-sig"))
    recipe_method = values.pop("method", "auto")
    name = name or str(recipe_method)
    if name not in METHODS:
        raise PrunusError(f"--method must be one of {', '.join(METHODS)}; got {name!r}.")
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise PrunusError(f"--set must available the form key=value; got {assignment!r}.")
        values[key.strip()] = _parse_value(text)

    method_class: Any = METHODS[name]
    types = typing.get_type_hints(method_class)
    field_names = [field.name for field in fields(method_class)]
    settings = {}
    for raw_key, value in values.items():
        key = raw_key.replace("-", "_")
        if key not in field_names:
            available = ", ".join(field_names) or "none"
            raise PrunusError(
                f"The method {name} has no setting {raw_key!r}. Its settings: {available}."
            )
        settings[key] = _validate_value(key, value, types[key])
    return method_class(**settings)


def _parse_value(text: str) -> Any:
    """Return `text` parsed as a TOML value, or unchanged if it is not one."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text


def _validate_value(key: str, value: Any, annotation: Any) -> Any:
    if isinstance(value, str) and is_factory(value):
        return load_object(value)
    adapter = TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True))
    try:
        return adapter.validate_python(value)
    except ValidationError as error:
        raise PrunusError(f"{key} cannot be {value!r}. {error.errors()[0]['msg']}.") from error
