"""The output error that pruning a channel causes by changing a normalization's denominator.

A transformer has a few outlier channels, hundreds of times larger than the others. Removing one
enlarges all other outputs of a LayerNorm or RMSNorm, even if no layer depends on its value. If a
channel holds the fraction s of a row's energy, removing it from n channels scales that row by
1 + δ = √((1 − 1/n) / (1 − s)), so

    error = Σ_rows (δ · ∂L/∂log scale)²
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from prunus.structure.calls import CallSite, flatten_tree
from prunus.structure.layers import DataflowGraph
from prunus.structure.model_structure import Structure
from prunus.structure.trace import TraceStep

_MAX_ENERGY_FRACTION = 0.999


class NormRescalingAccumulator:
    """Accumulates per-unit `errors` for each normalized pruning group of `structure`."""

    def __init__(self, structure: Structure) -> None:
        units, device = structure.units, next(structure.model.parameters()).device
        self.positions: dict[CallSite, dict[int, Tensor]] = {}
        self.errors: dict[int, Tensor] = {}
        for trace in (trace for trace in structure.traces if not trace.run.training):
            for step in filter(partial(_is_normalization, DataflowGraph(trace)), trace.steps):
                axis = step.inputs[0].axes[-1]
                for group in units.find_axis_groups(axis):
                    assert axis is not None
                    positions = torch.as_tensor(
                        units.get_unit_positions(axis, group), device=device
                    )
                    self.positions.setdefault(step.site, {})[group] = positions
                    self.errors[group] = torch.zeros(len(positions), device=device)

    def create_gradient_hook(
        self, site: CallSite, arguments: Any, y: Tensor
    ) -> Callable[[Tensor], None]:
        """Return the hook for the gradient of `y`, the result of calling `site` on `arguments`."""
        x, *affine = (tensor.detach().float() for tensor in flatten_tree(arguments))
        if site.op == "mean":  # A mean of squares, whose root then divides the row.
            energy, scale_derivative = x, 2 * y.detach().float()
        else:
            energy = (x - x.mean(-1, keepdim=True) if site.op == "layer_norm" else x).square()
            scale_derivative = y.detach().float() - (affine[1] if affine[1:] else 0)
        return partial(self._add_errors, site, energy, scale_derivative)

    def _add_errors(
        self, site: CallSite, energy: Tensor, scale_derivative: Tensor, gradient: Tensor
    ) -> None:
        energy = energy.reshape(-1, energy.shape[-1])
        scale_gradient = (gradient.float() * scale_derivative).reshape(len(energy), -1).sum(1)
        fraction = (energy / energy.sum(1, keepdim=True)).clamp_max_(_MAX_ENERGY_FRACTION)
        delta = ((1 - 1 / energy.shape[1]) / (1 - fraction)).sqrt_().sub_(1)
        errors = scale_gradient.square().nan_to_num(0, 0) @ delta.square_().nan_to_num_(0, 0)
        for group, positions in self.positions[site].items():
            self.errors[group] += errors[positions].sum(1)


def _is_normalization(flow: DataflowGraph, step: TraceStep) -> bool:
    """Return whether `step` normalizes the last axis or is the mean in a custom RMSNorm."""
    if step.site.op not in ("layer_norm", "rms_norm", "mean") or not step.inputs[0].ndim:
        return False
    x = step.inputs[0]
    if step.site.op != "mean":
        return all(value.ndim == 1 for value in step.inputs[1:])
    is_squared = x in flow.producer and flow.producer[x].site.op in ("pow", "square")
    return is_squared and step.outputs[0].shape == (*x.shape[:-1], 1)
