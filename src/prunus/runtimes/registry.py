"""The only mapping from runtime names to implementations."""

from pathlib import Path

from torch import nn

from prunus.errors import PrunusError, wrap_errors
from prunus.runtimes.deployed import DeployedModel
from prunus.runtimes.interface import Runtime
from prunus.runtimes.onnx_runtime import OnnxRuntime
from prunus.runtimes.openvino import OpenVinoRuntime
from prunus.runtimes.pytorch import TorchRuntime
from prunus.serialization.directory import read_manifest
from prunus.serialization.loading import load

_REGISTERED: tuple[Runtime, ...] = (
    TorchRuntime(),
    OnnxRuntime(),
    OpenVinoRuntime(),
)
RUNTIMES = {runtime.name: runtime for runtime in _REGISTERED}


def get_runtime(name: str) -> Runtime:
    """Return the runtime called `name`, or raise `PrunusError`."""
    if name not in RUNTIMES:
        raise PrunusError(f"runtime must be one of {', '.join(RUNTIMES)}; got {name!r}.")
    return RUNTIMES[name]


def load_deployed_model(
    directory: str | Path, model: nn.Module | None = None, threads: int | None = None
) -> DeployedModel:
    """Return the result saved in `directory` in its runtime, on `threads` threads.

    `model` is what `load` returns for `directory`, and is loaded by default.
    """
    directory = Path(directory)
    model = load(directory) if model is None else model
    with wrap_errors(f"Cannot run {directory}"):
        export = read_manifest(directory).export
        if export is None:
            return TorchRuntime().load_model(directory, None, model, threads)
        return get_runtime(export.runtime).load_model(directory, export, model, threads)
