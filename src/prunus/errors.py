"""Exception and warning classes, and helpers that raise them."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType


class PrunusError(Exception):
    """Bad input or an impossible request. The message names the cause."""


class PrunusWarning(UserWarning):
    """A result was returned, but it differs from the request."""


class NearChanceWarning(PrunusWarning):
    """The original scores at chance level, so the labels or preprocessing may be wrong."""


def summarize_error(error: BaseException) -> str:
    """Return the type of `error` and the first line of its message, truncated."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__


def import_optional(module: str, extra: str) -> ModuleType:
    """Import and return the optional `module`, or raise an error that names its `extra`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise PrunusError(
            f"This needs {module}, which could not be imported ({summarize_error(error)}). "
            f'In the prunus checkout, run: pip install ".[{extra}]"'
        ) from error


@contextmanager
def wrap_errors(prefix: str) -> Iterator[None]:
    """Raise any exception in the block as a `PrunusError` whose message starts with `prefix`."""
    try:
        yield
    except Exception as error:
        cause = str(error) if isinstance(error, PrunusError) else summarize_error(error)
        raise PrunusError(f"{prefix}: {cause.rstrip('.')}.") from error
