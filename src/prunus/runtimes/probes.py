"""Build single layers of any width, to be timed in a runtime."""

from dataclasses import dataclass

import torch

from prunus.runtimes.interface import Geometry, LayerSpec, Probe
from prunus.runtimes.registry import get_runtime

_POINTWISE_WIDTH = 64


@dataclass(frozen=True)
class ProbeBuilder:
    """The runtime, precision and hardware that probes are built for."""

    runtime: str
    is_int8: bool
    threads: int
    device: torch.device
    dtype: torch.dtype

    def build_layer_probe(
        self, geometry: Geometry, input_count: int, output_count: int | None, groups: int = 1
    ) -> Probe:
        """Return a probe of a layer with `geometry` and the given channel counts."""
        settings = (self.is_int8, self.threads, self.device, self.dtype)
        spec = LayerSpec(geometry, input_count, output_count, groups, *settings)
        return get_runtime(self.runtime).build_probe(spec)

    def build_pointwise_probe(self, element_count: int) -> Probe:
        """Return a probe of a typical unfused operation on `element_count` elements."""
        return self.build_layer_probe(
            Geometry((element_count // _POINTWISE_WIDTH,)), _POINTWISE_WIDTH, None
        )
