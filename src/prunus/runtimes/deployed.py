"""A model as it executes in a runtime."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from prunus.errors import PrunusError
from prunus.measure.size import compute_weight_bytes
from prunus.quantization.packed import has_int4_layers
from prunus.quantization.plan import QuantizationPlan
from prunus.serialization.manifest import Export


class DeployedModel:
    """A callable with the arguments and output structure of `model`. This class runs PyTorch.

    `model` is the PyTorch model to return and save. It has quantized layers if `is_eager`, or if
    only weights are quantized. `int8_layers` names the quantized layers, of any bit width.
    """

    is_eager = True

    def __init__(
        self, model: nn.Module, runtime: str = "torch", layers: Sequence[str] = ()
    ) -> None:
        self.model = model
        self.runtime = runtime
        self.int8_layers = list(layers)
        self.plan: QuantizationPlan | None = None  # what was requested of the runtime
        self.float_model: DeployedModel | None = None  # the same model and runtime, without int8
        self.notes: list[str] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """Return the output of transformers' `generate`, which takes `args` and `kwargs`."""
        model: Any = self.model
        if not hasattr(model, "generate"):
            raise PrunusError(f"A {type(model).__name__} has no generate method.")
        return model.generate(*args, **kwargs)

    @property
    def precision(self) -> str:
        if has_int4_layers(self.model):
            return "int4"
        return "int8" if self.int8_layers else "original"

    @property
    def size_bytes(self) -> int:
        return compute_weight_bytes(self.model)

    def write_files(self, directory: Path) -> Export | None:
        """Copy the runtime's files into `directory` and return their manifest entry, if any."""
        return None
