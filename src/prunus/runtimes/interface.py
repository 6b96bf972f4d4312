"""The protocols that a runtime implements, and the values that they exchange."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import nn

from prunus.data.batch import Batch, split_batches, take_samples
from prunus.quantization.plan import QuantizationPlan
from prunus.runtimes.deployed import DeployedModel
from prunus.serialization.manifest import Export

MAX_CALIBRATION_SAMPLES = 256
VALIDATION_BATCH_COUNT = 2  # the first calibration batches, which measure int8's output error
MIN_REPORTED_WEIGHT_SIZE = 1024  # elements; smaller float tensors are not named in the notes
# Calibrators hold every activation of a batch in memory, so the batches are small.
_CALIBRATION_BATCH_SIZE, _MAX_CALIBRATION_BATCHES = 4, 64


@dataclass(frozen=True)
class Geometry:
    """What a layer's latency depends on, besides its widths. A linear layer has no `kernel`."""

    input_positions: tuple[int, ...]  # the input shape without the channel axis
    kernel: tuple[int, ...] = ()
    stride: tuple[int, ...] = ()
    padding: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()

    def get_input_shape(self, channel_count: int) -> tuple[int, ...]:
        """Return the shape of an input with `channel_count` channels."""
        first, *others = self.input_positions
        return (
            (first, channel_count, *others)
            if self.kernel
            else (*self.input_positions, channel_count)
        )


@dataclass(frozen=True)
class LayerSpec:
    """One layer to time. With `output_count=None` it is a typical pointwise operation.

    Only an eager runtime reads `device` and `dtype`; the others run on the CPU in float32.
    """

    geometry: Geometry
    input_count: int
    output_count: int | None
    groups: int
    is_int8: bool
    threads: int
    device: torch.device
    dtype: torch.dtype

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.geometry.get_input_shape(self.input_count)


@dataclass(frozen=True)
class Probe:
    """A `call` to time, and how many times it repeats the operation."""

    call: Callable[[], Any]
    repeat_count: int


@dataclass(frozen=True)
class ExportSource:
    """What was exported. `model` may have int8 layers, and is never modified.

    `varying_axes` are the (input name, axis) pairs whose size varies in the data. With
    `static_shapes`, the exported files accept only the shapes of `example`.
    """

    model: nn.Module
    example: Batch
    calibration_batches: Sequence[Batch]
    threads: int | None
    varying_axes: frozenset[tuple[str, int]] = frozenset()
    static_shapes: bool = False


class ExportedModel(Protocol):
    """One model in one runtime, which can quantize any of `quantizable_layers` by any scheme.

    `unsupported_weights` names the large tensors that the runtime cannot store in int8.
    """

    source: ExportSource
    float_model: DeployedModel
    quantizable_layers: list[str]
    unsupported_weights: list[str]
    schemes: tuple[str, ...]

    def apply_quantization(self, plan: QuantizationPlan) -> DeployedModel:
        """Return a new deployed model with the layers of `plan` in int8."""
        ...


class Runtime(Protocol):
    """An inference engine. It `is_eager` if it runs the PyTorch model itself, with no export."""

    name: str
    is_eager: bool

    def check_available(self) -> None:
        """Raise `PrunusError` if a required library is not installed."""
        ...

    def export_model(
        self,
        model: nn.Module,
        example: Batch,
        batches: Sequence[Batch],
        threads: int | None,
        *,
        sample_count: int = MAX_CALIBRATION_SAMPLES,
        reference: ExportedModel | None = None,
        static_shapes: bool = False,
        traces: dict[int, Any] | None = None,
    ) -> ExportedModel:
        """Export `model`, which is in evaluation mode, and verify it against PyTorch.

        The first `sample_count` samples of `batches` calibrate int8. `reference` is an earlier
        export with the same `batches`, whose input shapes are reused instead of read again.
        With `static_shapes`, or a `reference` that had it, a file accepts only the shapes of
        `example`. Runtimes that export the same `model` and data can share the cache `traces`.
        """
        ...

    def load_model(
        self, directory: Path, export: Export, model: nn.Module, threads: int | None
    ) -> DeployedModel:
        """Open the files of `export` in `directory`. `model` defines the call signature."""
        ...

    def build_probe(self, spec: LayerSpec) -> Probe:
        """Return a call that runs the layer described by `spec`."""
        ...

    def format_usage(self, directory: str) -> list[str]:
        """Return the lines of Python that open the exported files in `directory`."""
        ...

    def format_call(self, output: str | None) -> str:
        """Return the expression for `output`, or for all outputs, given the dict `feed`."""
        ...


def select_calibration_batches(batches: Sequence[Batch], sample_count: int) -> list[Batch]:
    """Return about the first `sample_count` samples of `batches`, in small batches."""
    small_batches = split_batches(batches, min(sample_count, _CALIBRATION_BATCH_SIZE))
    return take_samples(islice(small_batches, _MAX_CALIBRATION_BATCHES), sample_count)
