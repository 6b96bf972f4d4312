"""A runtime-independent description of what to quantize."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import nn


class PackedSource(NamedTuple):
    """The float model that was exported, and its copy with quantized weights."""

    float_model: nn.Module
    packed_model: nn.Module


@dataclass(frozen=True)
class QuantizationPlan:
    """The names of the `layers` to store in int8, and the activation `scheme`.

    The "static" scheme calibrates activation ranges once; "dynamic" computes them on each call.
    A plan that `is_trial` gives the latency and size of the final model quickly, not its accuracy.
    The "weights" scheme leaves activations in float, and takes the weights from `packed`.
    """

    layers: tuple[str, ...]
    scheme: str
    is_trial: bool = False
    packed: PackedSource | None = None
