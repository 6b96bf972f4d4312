"""Tensor functions shared by the losses of several tasks."""

from collections.abc import Callable

import torch
from torch import Tensor


def promote_precision(tensor: Tensor) -> Tensor:
    """Return `tensor` in float32, or unchanged if it is float64."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def sample_noise(
    sampler: Callable[..., Tensor], template: Tensor, generator: torch.Generator
) -> Tensor:
    """Return noise from `sampler` and `generator`, with the shape and device of `template`."""
    return sampler(template.shape, generator=generator, device=generator.device).to(template.device)


def compute_random_projection(tensors: list[Tensor], generator: torch.Generator) -> Tensor:
    """Return Σ ⟨tensor, noise⟩ / rms(tensor), which weights `tensors` of any scale equally."""
    total = torch.zeros(())
    for tensor in tensors:
        if tensor.numel():
            tensor = tensor.where(tensor.isfinite(), 0)
            scale = tensor.detach().square().mean().sqrt().clamp_min(1e-12)
            total = total + (tensor * sample_noise(torch.randn, tensor, generator)).sum() / scale
    return total


def compute_relative_square_error(student: Tensor, teacher: Tensor) -> Tensor:
    """Return ‖student − teacher‖² / ‖teacher‖² over the finite elements of `teacher`."""
    student, teacher = promote_precision(student), promote_precision(teacher.detach())
    if not teacher.sum().isfinite():  # Masking costs several passes over a large feature map.
        student, teacher = (tensor.where(teacher.isfinite(), 0) for tensor in (student, teacher))
    # Unlike `mse_loss`, this keeps the memory format of `student` in the gradient.
    error, norm = torch.linalg.vector_norm(student - teacher), torch.linalg.vector_norm(teacher)
    return (error / norm.clamp_min(1e-6)).square()
