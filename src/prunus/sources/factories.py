"""Load objects from the user's source files, specified as `file.py:name`."""

import importlib.util
import sys
from pathlib import Path
from typing import Any

from prunus.errors import PrunusError, summarize_error


def is_factory(spec: str) -> bool:
    """Return whether `spec` refers to a Python file."""
    return spec.rpartition(":")[0].endswith(".py") or spec.endswith(".py")


def load_object(spec: str) -> Any:
    """Import the file in `spec` and return its named attribute."""
    file, _, name = spec.rpartition(":")
    if not file.endswith(".py"):
        raise PrunusError(f"{spec} does not name a function. Write it as file.py:function.")
    path = Path(file).resolve()
    if not path.is_file():
        raise PrunusError(f"The file {file} does not exist.")
    # Each file is imported once, under a name that shadows no imported module.
    module_name = path.stem
    while (module := sys.modules.get(module_name)) and getattr(module, "__file__", "") != str(path):
        module_name += "_"
    if module_name not in sys.modules:
        module_spec = importlib.util.spec_from_file_location(module_name, path)
        assert module_spec is not None and module_spec.loader is not None
        sys.modules[module_name] = importlib.util.module_from_spec(module_spec)
        sys.path.append(str(path.parent))
        try:
            module_spec.loader.exec_module(sys.modules[module_name])
        except Exception as error:
            del sys.modules[module_name]
            raise PrunusError(f"{file} failed to import: {summarize_error(error)}") from error
    if not hasattr(sys.modules[module_name], name):
        raise PrunusError(f"{file} defines no {name!r}.")
    return getattr(sys.modules[module_name], name)


def call_factory(spec: str) -> Any:
    """Return the result of calling the function that `spec` names, without arguments."""
    factory = load_object(spec)
    try:
        return factory()
    except Exception as error:
        raise PrunusError(f"{spec}() failed: {summarize_error(error)}") from error
