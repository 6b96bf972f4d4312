"""The goals on MACs, parameters and size, as absolute limits."""

from torch import nn

from prunus.config.goals import Goals
from prunus.data.batch import Batch
from prunus.measure.macs import count_macs
from prunus.measure.size import compute_weight_bytes, count_parameters


class CostLimits:
    """`values` maps each of "macs", "params" and "size" that has a goal to its maximum.

    Fractions refer to `original`, and MACs to `example`.
    """

    def __init__(self, goals: Goals, original: nn.Module, example: Batch) -> None:
        self._example = example
        self.values: dict[str, float] = {
            name: limit * (1 if name == "size" else self._measure_cost(name, original))
            for name in ("macs", "params", "size")
            if (limit := getattr(goals, name)) is not None
        }

    def compute_excess(self, model: nn.Module, values: dict[str, float] | None = None) -> float:
        """Return the largest ratio of a cost of `model` to its limit. At most 1 meets them all.

        `values` replaces the limits.
        """
        limits = (values or self.values).items()
        ratios = (self._measure_cost(name, model) / (limit or 1) for name, limit in limits)
        return max(ratios, default=0.0)

    def _measure_cost(self, name: str, model: nn.Module) -> int:
        if name == "macs":
            return count_macs(model, self._example)
        return count_parameters(model) if name == "params" else compute_weight_bytes(model)
