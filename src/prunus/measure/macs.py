"""Count the multiply-accumulates (MACs) of one forward pass."""

from torch import nn

from prunus.data.batch import Batch
from prunus.structure.coupling import propagate_labels
from prunus.structure.trace import TracedTensor
from prunus.structure.tracing import record_example_trace


def count_macs(model: nn.Module, example: Batch) -> int:
    """Return the MACs of all matrix products and convolutions that `model` runs on `example`."""
    state: dict[str, TracedTensor] = {}
    wiring = propagate_labels([record_example_trace(model, example, state)], state, {})
    return sum(part.macs for parts in wiring.mac_terms.values() for part in parts)
