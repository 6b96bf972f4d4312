"""The output error of a model with fewer pixels or tokens, in the units of the pruner's curves.

The curves estimate d(y', y) = E ⟨g, y' − y⟩², where g is the gradient of the task's sensitivity
loss at the output y. A smaller image also redraws the noise in y, as a shift or a flip does, which
changes outputs without making them worse. So with r the original's output on a shifted and flipped
input, the error of an output y' is

    d(y', r) − d(y, r)

That is d(y', y) for an error that is independent of the noise, as pruning's is, and for data that
has no augmentation.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from prunus.calibration.autocast import AutocastConfig
from prunus.data.batch import Batch
from prunus.data.outputs import collect_float_tensors
from prunus.execution.seeding import use_seed
from prunus.recovery.augment import Augmentation
from prunus.tasks.categorical import CategoricalTask
from prunus.tasks.task import Task


@dataclass(frozen=True)
class _VariantErrorConfig:
    projection_count: int = 32  # draws of g for each batch
    # Of d(y', y). The difference of two noisy distances can be negative.
    min_error_fraction: float = 0.1


_CONFIG = _VariantErrorConfig()


@dataclass(frozen=True)
class VariantErrorEstimator:
    """Compares models with `original` on `batches`. It reads no labels."""

    task: Task
    original: nn.Module
    batches: Sequence[Batch]
    augmentation: Augmentation
    autocast: AutocastConfig
    seed: int

    def measure_error(self, model: nn.Module) -> float:
        """Return the error of `model` per sample, which is infinite if an output is not finite."""
        reference, original = self._baseline_projections
        variant = self._project_outputs(self._run_model(model, self.batches))
        if not variant.isfinite().all():
            return float("inf")
        excess = self._compute_distance(variant, reference) - self._compute_distance(
            original, reference
        )
        return max(excess, _CONFIG.min_error_fraction * self._compute_distance(variant, original))

    @cached_property
    def _reference_outputs(self) -> list[Any]:
        with use_seed(self.seed):
            batches = map(self.augmentation.perturb_batch, self.batches)
            return self._run_model(self.original, batches)

    @cached_property
    def _baseline_projections(self) -> tuple[Tensor, Tensor]:
        """The projections of r and of y."""
        reference = self._project_outputs(self._reference_outputs)
        if not (self.augmentation.shift or self.augmentation.mirror):
            return reference, reference
        return reference, self._project_outputs(self._run_model(self.original, self.batches))

    @torch.no_grad()
    def _run_model(self, model: nn.Module, batches: Iterable[Batch]) -> list[Any]:
        return [self.autocast.run_model(model, batch) for batch in batches]

    @torch.enable_grad()
    def _project_outputs(self, outputs: Sequence[Any]) -> Tensor:
        """Return ⟨g, output⟩ for each batch and draw of g. Every call draws the same g."""
        projections = []
        with use_seed(self.seed):
            for batch, reference, output in zip(
                self.batches, self._reference_outputs, outputs, strict=True
            ):
                leaves = [tensor.requires_grad_() for tensor in collect_float_tensors(reference)]
                values = [tensor.detach().double() for tensor in collect_float_tensors(output)]
                for _ in range(_CONFIG.projection_count):
                    loss = self.task.compute_sensitivity_loss(
                        reference, batch, torch.default_generator
                    )
                    gradients = torch.autograd.grad(loss, leaves, allow_unused=True)
                    pairs = zip(gradients, values, strict=True)
                    projections.append(
                        sum(float((g * y)[g != 0].sum()) for g, y in pairs if g is not None)
                    )
        return torch.tensor(projections, dtype=torch.float64)

    def _compute_distance(self, projections: Tensor, reference: Tensor) -> float:
        """Return d per sample, between the outputs that have `projections` and `reference`."""
        if isinstance(self.task, CategoricalTask):
            # The resolution scales all logits, which changes no prediction.
            scale = projections @ reference / (projections @ projections).clamp_min(1e-30)
            projections = scale.clamp_min(0) * projections
        draw_count = _CONFIG.projection_count * sum(batch.size for batch in self.batches)
        return float((projections - reference).square().sum()) / draw_count
