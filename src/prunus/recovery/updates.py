"""Optimizer updates with finiteness checks, float32 master weights and gradient averaging."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from prunus.config.types import OptimizerFactory
from prunus.errors import PrunusError
from prunus.execution import ranks
from prunus.recovery.optimizers import create_default_optimizers


class Updater:
    """Updates `parameters` with `optimizer`, or else with the defaults at `learning_rate`."""

    def __init__(
        self,
        parameters: Sequence[Tensor],
        optimizer: OptimizerFactory | None,
        learning_rate: float,
        muon: bool = False,
    ) -> None:
        self.parameters = list(parameters)
        # Small updates round to zero in 16 bits, so such parameters get float32 master copies.
        self._masters = {p: p.detach().float() for p in parameters if p.element_size() < 4}
        optimized = [self._masters.get(p, p) for p in parameters]
        if optimizer:
            self._optimizers = [optimizer(optimized)]
        else:
            self._optimizers = create_default_optimizers(optimized, learning_rate, muon)
        if not isinstance(self._optimizers[0], Optimizer):
            raise PrunusError(
                "optimizer must take the parameters and return a torch.optim.Optimizer, such as "
                "`lambda parameters: torch.optim.SGD(parameters, lr=0.01)`; it returned "
                f"{type(self._optimizers[0]).__name__}."
            )
        self._group_indices = {p: i for i, g in enumerate(self._groups) for p in g["params"]}
        self._peak_learning_rates = [float(group["lr"]) for group in self._groups]

    @property
    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def update_parameters(self, loss: Tensor, factor: float) -> bool:
        """Take a step on `loss` at `factor` times the learning rate; return False if non-finite."""
        if not loss.requires_grad or not torch.isfinite(loss):
            return False
        loss.backward(inputs=self.parameters)
        if ranks.get_world_size() > 1:
            self._average_gradients()
        gradients = [p.grad for p in self.parameters if p.grad is not None]
        # A sum is finite only if every term is.
        is_finite = bool(gradients) and bool(
            sum(gradient.sum(dtype=torch.float32) for gradient in gradients) * 0 == 0
        )
        if is_finite:
            for group, peak in zip(self._groups, self._peak_learning_rates, strict=True):
                group["lr"] = peak * factor
            self._step_optimizers()
        for parameter in self.parameters:
            parameter.grad = None
        return is_finite

    def _average_gradients(self) -> None:
        """Average the gradients over all ranks. One that is None on every rank stays None."""
        counts = torch.tensor([p.grad is not None for p in self.parameters], dtype=torch.float32)
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters]
        flat = torch.cat([*(g.flatten() for g in gradients), counts.to(gradients[0].device)])
        ranks.reduce_sum([flat])
        sizes = [*(gradient.numel() for gradient in gradients), len(gradients)]
        *means, counts = flat.div_(ranks.get_world_size()).split(sizes)
        for parameter, gradient, mean, count in zip(
            self.parameters, gradients, means, counts.tolist(), strict=True
        ):
            parameter.grad = gradient.copy_(mean.view(gradient.shape)) if count else None

    def state_dict(self) -> dict[str, Any]:
        """Return the optimizer states and the master copies."""
        optimizers = [optimizer.state_dict() for optimizer in self._optimizers]
        return {"optimizers": optimizers, "masters": list(self._masters.values())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore `state`, a result of `state_dict`."""
        for optimizer, saved in zip(self._optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)
        for master, saved in zip(self._masters.values(), state["masters"], strict=True):
            master.copy_(saved)

    @torch.no_grad()
    def _step_optimizers(self) -> None:
        for parameter, master in self._masters.items():
            # Propagate changes made to the parameter since the last step, such as masking.
            master.copy_(torch.where(parameter == master.to(parameter.dtype), master, parameter))
            master.grad = None if parameter.grad is None else parameter.grad.float()
        for optimizer in self._optimizers:
            optimizer.step()
        for parameter, master in self._masters.items():
            parameter.copy_(master)

    def get_gradient_scale(self, parameter: Tensor) -> Tensor | None:
        """Return Adam's √v + ε for `parameter`, or None if the optimizer has no such state."""
        master = self._masters.get(parameter, parameter)
        state = self._optimizers[-1].state.get(master, {})
        if "exp_avg_sq" not in state:
            return None
        group = self._groups[self._group_indices[master]]
        moment = state["exp_avg_sq"] / (1 - group["betas"][1] ** float(state["step"]))
        return moment.sqrt_().add_(group["eps"])

    def get_step_size(self, parameter: Tensor) -> Tensor:
        """Return the update of `parameter` per unit gradient: η for SGD, η / (√v + ε) for Adam."""
        master = self._masters.get(parameter, parameter)
        if master not in self._group_indices:
            return master.new_zeros(())
        learning_rate = self._groups[self._group_indices[master]]["lr"]
        if (scale := self.get_gradient_scale(parameter)) is None:
            return master.new_full((), learning_rate)
        return scale.reciprocal_().mul_(learning_rate)
