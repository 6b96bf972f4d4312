"""Compare the outputs of two implementations of one model."""

from collections.abc import Callable
from typing import Any

import torch

from prunus.data.batch import Batch
from prunus.runtimes.signature import flatten_outputs


def compute_output_error(
    candidate: Callable[..., Any], reference: Callable[..., Any], batch: Batch
) -> float:
    """Return the largest relative error among the outputs of `candidate` on `batch`."""
    with torch.no_grad():
        return compute_relative_error(batch.call_model(candidate), batch.call_model(reference))


def compute_relative_error(actual: Any, expected: Any) -> float:
    """Return max |a - b| / |b| over the tensors of `actual` and `expected`; inf on other shapes."""
    errors = [0.0]
    for a, b in zip(
        flatten_outputs(actual).values(), flatten_outputs(expected).values(), strict=True
    ):
        a, b = a.detach().cpu(), b.detach().cpu()  # MPS has no float64
        if a.shape != b.shape:
            return float("inf")
        # Masked logits may be infinite in both.
        is_equal = (a == b) | (a.isnan() & b.isnan())
        difference = torch.where(is_equal, 0, a.double() - b.double()).nan_to_num(float("inf"))
        norm = b.double().nan_to_num(0, 0, 0).norm().clamp_min(1e-12)
        errors.append(float(difference.norm() / norm))
    return max(errors)
