"""Compress trained PyTorch models: physically smaller, measurably faster, with evidence."""

import importlib
from typing import TYPE_CHECKING, Any

from prunus.errors import PrunusError
from prunus.telemetry import disable_telemetry

if TYPE_CHECKING:
    from prunus import methods
    from prunus.api import (
        compress,
        evaluate,
        export,
        inspect,
        measure_latency_table,
        sweep_tradeoff,
    )
    from prunus.pipeline.result import Result
    from prunus.runtimes.registry import load_deployed_model
    from prunus.serialization.loading import load
    from prunus.structure.rules import register_rule

__all__ = [
    "PrunusError",
    "Result",
    "compress",
    "evaluate",
    "export",
    "inspect",
    "load",
    "load_deployed_model",
    "measure_latency_table",
    "methods",
    "register_rule",
    "sweep_tradeoff",
]

_MODULE_BY_ATTRIBUTE = {
    "Result": "pipeline.result",
    "compress": "api",
    "evaluate": "api",
    "export": "api",
    "inspect": "api",
    "load_deployed_model": "runtimes.registry",
    "measure_latency_table": "api",
    "sweep_tradeoff": "api",
    "load": "serialization.loading",
    "register_rule": "structure.rules",
}

disable_telemetry()


def __getattr__(name: str) -> Any:
    """Import the public attribute `name` lazily, so that `prunus --help` does not load torch."""
    if name == "methods":
        return importlib.import_module("prunus.methods")
    if name in _MODULE_BY_ATTRIBUTE:
        return getattr(importlib.import_module(f"prunus.{_MODULE_BY_ATTRIBUTE[name]}"), name)
    raise AttributeError(f"module 'prunus' has no attribute {name!r}")
