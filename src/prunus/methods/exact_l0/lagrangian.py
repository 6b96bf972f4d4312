"""The augmented Lagrangian of the zero norm (Shen et al., "neural network model compression")."""

from collections.abc import Callable

import torch
from torch import Tensor

_BISECTION_STEPS = 20


class Lagrangian:
    """L = f(w) + λ Σ v² + y C + β C² / (2N), where C = ⟨|w|, 1 − v⟩ and 0 ≤ v ≤ 1.

    With C = 0, v is 1 wherever w is not zero and may be 0 elsewhere, so the least Σ v² is exactly
    ‖w‖₀. β starts at `beta` / mean(`magnitudes`) and rises by the factor `growth`. λ is `penalty`.
    """

    checkpoint_attributes = ("y",)

    def __init__(
        self, magnitudes: Tensor, beta: float, growth: float, penalty: float | None
    ) -> None:
        self._initial_beta = self.beta = beta / max(float(magnitudes.mean()), 1e-12)
        self._growth, self._penalty = growth, penalty
        self.y = 0.0
        self._slack = torch.zeros_like(magnitudes)  # 1 − v

    def compute_gradient(
        self,
        magnitudes: Tensor,
        find_threshold: Callable[[Tensor], Tensor | float],
        progress: float,
    ) -> Tensor:
        """Update v, and return ∂L/∂|w| = τ (1 − v), with τ = y + β C / N, at `progress` (0 to 1).

        v = min(1, τ |w| / 2λ). Without a fixed λ, 2λ / τ is `find_threshold(magnitudes)`.
        """
        self.beta = self._initial_beta * self._growth**progress
        if self._penalty is None:
            threshold = find_threshold(magnitudes)
        else:
            threshold = 2 * self._penalty / self._solve_tau(magnitudes, self._penalty)
        self._slack = compute_slack(magnitudes, threshold)
        return self._slack * (self.y + self.beta * _compute_violation(magnitudes, self._slack))

    def update_multiplier(self, magnitudes: Tensor) -> None:
        """Apply y ← y + β C / N for the current `magnitudes`."""
        self.y += self.beta * _compute_violation(magnitudes, self._slack)

    def _solve_tau(self, magnitudes: Tensor, penalty: float) -> float:
        """Return the τ with τ = y + β C / N, by bisection: C falls as τ rises."""
        low, high = self.y, self.y + self.beta * float(magnitudes.mean()) + 1e-30
        for _ in range(_BISECTION_STEPS):
            tau = (low + high) / 2
            slack = compute_slack(magnitudes, 2 * penalty / tau)
            if tau < self.y + self.beta * _compute_violation(magnitudes, slack):
                low = tau
            else:
                high = tau
        return high


def _compute_violation(magnitudes: Tensor, slack: Tensor) -> float:
    return float(magnitudes @ slack) / len(magnitudes)


def compute_slack(magnitudes: Tensor, threshold: Tensor | float) -> Tensor:
    """Return 1 − v, for v = min(1, `magnitudes` / `threshold`)."""
    return (magnitudes / -(threshold + 1e-30)).add_(1).clamp_min_(0)
