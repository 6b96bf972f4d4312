"""Identifying the library that defines a model's class."""

from typing import Any

from torch import nn


def get_library_class_name(model: nn.Module, library: str) -> str | None:
    """Return the name of the nearest base class of `model` that the package `library` defines.

    A PEFT wrapper is identified by its base model. The result is None if there is no such class.
    """
    base_model = next((m for m in model.modules() if not _find_base_class(m, "peft")), model)
    return _find_base_class(base_model, library)


def has_transformers_head(model: nn.Module, *suffixes: str) -> bool:
    """Return whether `model` is a transformers model whose name ends with one of `suffixes`."""
    return (get_library_class_name(model, "transformers.models") or "").endswith(suffixes)


def get_config_value(model: nn.Module, name: str) -> Any:
    """Return the attribute `name` of `model.config`, or None if either is missing."""
    return getattr(getattr(model, "config", None), name, None)


def _find_base_class(module: nn.Module, library: str) -> str | None:
    bases = type(module).__mro__
    return next((c.__name__ for c in bases if c.__module__.startswith(f"{library}.")), None)
