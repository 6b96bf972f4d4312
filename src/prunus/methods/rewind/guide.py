"""The guide matrix G, which accelerates a rewound model along its previous trajectory."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

_DEFAULTS = {"additive": (1.0, 32.0), "multiplicative": (4.0, 2.0)}


class GradientGuide:
    """The gradient guide. With mask M and D = M ⊙ (θj − θ0), at step i of n:

    additive        G = ρ [(1 − i/n)^k − (1 − (i+1)/n)^k] D      θ ← M ⊙ (θ − η∇L + G)
    multiplicative  G = 1 + ρ (1 − i/n)^k |D| / mean_kept |D|    θ ← M ⊙ (θ − η G ⊙ ∇L)

    The optimizer's update replaces −η∇L. The constructor resets `model` to M ⊙ θ0.
    """

    checkpoint_attributes = ("position", "previous_values")

    @torch.no_grad()
    def __init__(
        self,
        model: nn.Module,
        initial: Mapping[str, Tensor],
        masks: Mapping[str, Tensor],
        kind: str,
        rho: float | None,
        k: float | None,
    ) -> None:
        default_rho, default_k = _DEFAULTS[kind]
        self.rho, self.k = default_rho if rho is None else rho, default_k if k is None else k
        self.is_additive, self.position = kind == "additive", 0.0
        self.displacements: dict[Tensor, Tensor] = {}
        self.previous_values: list[Tensor] = []
        unmasked_count = 0
        for name, parameter in model.named_parameters():
            mask = masks.get(name, parameter.new_ones((), dtype=torch.bool).expand_as(parameter))
            if parameter.is_floating_point():
                self.displacements[parameter] = (parameter - initial[name]) * mask
                parameter.copy_(initial[name] * mask)
                unmasked_count += int(mask.sum())
        if not self.is_additive:
            total = sum(float(d.float().abs().sum()) for d in self.displacements.values())
            mean = total / unmasked_count
            self.displacements = {p: d.abs() / (mean or 1) for p, d in self.displacements.items()}
            self.previous_values = [parameter.clone() for parameter in self.displacements]

    @torch.no_grad()
    def apply_step(self, position: float) -> None:
        """Add the guide to the optimizer's last update, which reached `position` = (i + 1) / n."""
        strength, self.position = self.rho * (1 - self.position) ** self.k, position
        if not strength:
            return
        for index, (parameter, displacement) in enumerate(self.displacements.items()):
            if self.is_additive:
                parameter.add_(displacement, alpha=strength - self.rho * (1 - position) ** self.k)
            else:
                parameter.addcmul_(
                    displacement, parameter - self.previous_values[index], value=strength
                )
                self.previous_values[index].copy_(parameter)
