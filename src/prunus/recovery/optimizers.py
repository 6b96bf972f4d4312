"""The default optimizers, whose learning rates are relative to each weight's magnitude.

Good absolute learning rates vary 100-fold between models, and relative ones about 10-fold.
"""

import statistics
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

_ADAM_BETAS = (0.9, 0.99)


@dataclass(frozen=True)
class _MuonConfig:
    momentum: float = 0.9
    # Orthogonalization costs about 20 operations per weight and filter, which is negligible only
    # relative to the forward pass of a narrow convolution.
    max_filters: int = 128
    # This quintic maps all singular values to about 1 in `iterations` iterations.
    coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315)
    iterations: int = 5


_MUON = _MuonConfig()


def create_default_optimizers(
    parameters: list[Tensor], learning_rate: float, muon: bool
) -> list[Optimizer]:
    """Return optimizers for `parameters`: Muon for narrow convolutions if `muon`, else Adam.

    A matrix's step is about `learning_rate` times the RMS of its nonzero weights. Vectors use the
    median RMS of the matrices.
    """
    scales = {
        p: float(p.detach().norm() / p.count_nonzero().sqrt())
        for p in parameters
        if p.ndim > 1 and p.any()
    }
    median_scale = statistics.median(scales.values()) if scales else 0.1
    groups = {p: {"params": [p], "lr": learning_rate * scale} for p, scale in scales.items()}
    muon_groups = [groups.pop(p) for p in scales if muon and _is_narrow_convolution(p)]
    adam_groups = list(groups.values())
    if unscaled := [p for p in parameters if p not in scales]:
        adam_groups.append({"params": unscaled, "lr": learning_rate * median_scale})
    optimizers: list[Optimizer] = [Muon(muon_groups)] if muon_groups else []
    if adam_groups:
        fused = all(p.is_contiguous() and p.device.type in ("cpu", "cuda") for p in parameters)
        optimizers.append(torch.optim.Adam(adam_groups, betas=_ADAM_BETAS, fused=fused))
    return optimizers


def _is_narrow_convolution(weight: Tensor) -> bool:
    return weight.ndim > 2 and weight.shape[1] > 1 and 1 < len(weight) <= _MUON.max_filters


class Muon(Optimizer):
    """Steps along the orthogonalized Nesterov momentum (Jordan et al., 2024).

    `torch.optim.Muon` rejects convolutions and computes in bfloat16, which most CPUs emulate.
    """

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        super().__init__(groups, {})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in (p for p in group["params"] if p.grad is not None):
                if not (state := self.state[weight]):
                    state["momentum"] = torch.zeros_like(weight)
                momentum = state["momentum"].lerp_(weight.grad, 1 - _MUON.momentum)
                nesterov = weight.grad.lerp(momentum, _MUON.momentum)
                direction = orthogonalize_matrix(nesterov.flatten(1))
                step_size = group["lr"] * max(direction.shape) ** 0.5
                weight.sub_(direction.reshape(weight.shape), alpha=step_size)


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Return approximately U Vᵀ for `matrix` = U Σ Vᵀ, by Newton-Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T).T
    a, b, c = _MUON.coefficients
    x = matrix / matrix.norm().clamp_min(1e-20)
    for _ in range(_MUON.iterations):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=b, alpha=c), x, beta=a)
    return x
