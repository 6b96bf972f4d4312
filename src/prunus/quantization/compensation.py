"""Quantize a model's matrices in execution order, so that each cancels the error before it.

With x a layer's input in the quantized model and x° that in the float model, the layer is refitted:

    W* = argmin Σ_rows a ‖W* x − W x° − (s° − s)‖² + λ ‖W* − W‖²

s is the residual stream that the output is added to, if any, and then a = 1 / ‖s°‖², as a norm
follows. W* is rounded by `rounding.round_columns`, with scales that are searched beforehand.
"""

import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from prunus.calibration.linear_algebra import add_upper_gram, compute_cholesky, mirror_upper
from prunus.data.batch import Batch
from prunus.data.outputs import find_padding_mask
from prunus.errors import PrunusError
from prunus.execution.progress import create_progress_bar
from prunus.quantization.groups import (
    PackedMatrix,
    WeightFormat,
    compute_scales,
    invert_scales,
    pack_levels,
    search_scales,
)
from prunus.quantization.packed import get_matrix, pack_layer
from prunus.quantization.rounding import add_damping, round_columns
from prunus.quantization.sequential import InputPair, iterate_layer_inputs


@dataclass(frozen=True)
class _CompensationConfig:
    max_row_count: int = 2**16
    max_input_elements: int = 10**8  # of the widest layer; about six such tensors are alive
    max_chunk_elements: int = 2**24  # of a weight, which are rounded together
    # The refit is scaled by rows / (rows + this × inputs), as part of it fits noise.
    shrinkage_rows_per_input: float = 4.0


_CONFIG = _CompensationConfig()


class _LayerProblem:
    """The moments of a layer's inputs in `pairs`, with the inputs sorted by energy in `order`."""

    def __init__(self, name: str, pairs: Sequence[InputPair]) -> None:
        input_count, device = pairs[0][2].x.shape[-1], pairs[0][2].x.device
        hessian = torch.zeros(input_count, input_count, device=device)
        self.input_drift, self.stream_drift = torch.zeros_like(hessian), torch.zeros(())
        row_count = 0
        for batch, expected, actual in pairs:
            mask = find_padding_mask(actual.x.shape, batch) if actual.x.ndim == 3 else None
            x, expected_x = _select_rows(actual.x, mask), _select_rows(expected.x, mask)
            weights = x.new_ones(len(x), 1)
            if expected.stream is not None and actual.stream is not None:
                stream = _select_rows(expected.stream, mask)
                energy = stream.square().sum(1, keepdim=True)
                weights = (energy + 0.1 * energy.median() + 1e-20).rsqrt()
                drift = (stream - _select_rows(actual.stream, mask)) * weights
                self.stream_drift = self.stream_drift + drift.T @ (x * weights)
            drift, x = (expected_x - x).mul_(weights), x * weights
            add_upper_gram(hessian, x)
            self.input_drift.addmm_(drift.T, x)
            row_count += len(x)
        if not hessian.diagonal().isfinite().all():
            raise PrunusError(f"The input of {name} has NaN or infinite values on this data.")
        self.order = hessian.diagonal().argsort(stable=True)
        hessian = mirror_upper(hessian)[self.order][:, self.order]
        add_damping(hessian, max(row_count, 1))
        self.factor = compute_cholesky(hessian, 1e-20)
        self.shrinkage = row_count / (row_count + _CONFIG.shrinkage_rows_per_input * input_count)

    def quantize_matrix(self, matrix: Tensor, weight_format: WeightFormat) -> PackedMatrix:
        """Return `matrix`, of shape (outputs, inputs), refitted and rounded. Zeros stay zero."""
        order, inverse_order, diagonal = self.order, self.order.argsort(), self.factor.diagonal()
        feedback, words, scales = (self.factor / diagonal).contiguous()[None], [], []
        chunk_size = max(_CONFIG.max_chunk_elements // matrix.shape[1], 1)
        for start in range(0, len(matrix), chunk_size):
            weight = matrix[start : start + chunk_size].float()
            drift, is_nonzero = weight @ self.input_drift, weight != 0
            if self.stream_drift.ndim:
                drift += self.stream_drift[start : start + chunk_size]
            update = torch.cholesky_solve(drift.T[order], self.factor)[inverse_order].T
            weight = weight + self.shrinkage * update
            if weight_format.bits == 8:
                scales.append(compute_scales(weight, weight_format))
            else:
                # Compensation leaves only the part of an input that no later input predicts.
                importance = (diagonal / diagonal.max()).square()[inverse_order]
                scales.append(search_scales(weight * is_nonzero, weight_format, importance))
            steps = weight_format.expand_scales(scales[-1].float(), weight.shape[1])
            inverse_steps = invert_scales(steps) * is_nonzero
            weight, steps, inverse_steps = (
                each.T[order][None] for each in (weight, steps, inverse_steps)
            )
            levels = round_columns(
                weight, steps, inverse_steps, feedback, weight_format.level_range
            )
            words.append(pack_levels(levels[0, inverse_order].T, weight_format.bits))
        return PackedMatrix(torch.cat(words), torch.cat(scales))


def _select_rows(tensor: Tensor, mask: Tensor | None) -> Tensor:
    rows = tensor.reshape(-1, tensor.shape[-1])
    return (rows if mask is None else rows[mask.flatten()]).float()


@torch.no_grad()
def quantize_sequentially(
    model: nn.Module,
    formats: Mapping[str, WeightFormat],
    batches: Sequence[Batch],
    seconds: float,
) -> dict[str, PackedMatrix]:
    """Return the matrices of the layers of `model` in their `formats`, calibrated on `batches`.

    A layer is omitted if no batch calls it, or if it is not reached within `seconds`.
    """
    if not formats:
        return {}
    deadline = time.monotonic() + seconds
    input_count = max(get_matrix(model.get_submodule(name)).shape[1] for name in formats)
    row_count = min(_CONFIG.max_row_count, _CONFIG.max_input_elements // input_count)
    matrices: dict[str, PackedMatrix] = {}
    problem, problem_inputs = None, list[Tensor]()
    with closing(iterate_layer_inputs(model, list(formats), batches, row_count)) as layers:
        for name, layer, pairs in create_progress_bar(layers, "Quantizing", len(formats)):
            if time.monotonic() > deadline:
                break
            if not pairs:
                continue
            # Layers that read one tensor, such as the query, key and value, share its moments.
            inputs = [t for _, _, each in pairs for t in (each.x, each.stream) if t is not None]
            if problem is None or list(map(id, inputs)) != list(map(id, problem_inputs)):
                problem, problem_inputs = None, inputs
                problem = _LayerProblem(name, pairs)
            matrices[name] = problem.quantize_matrix(get_matrix(layer), formats[name])
            pack_layer(layer, formats[name], matrices[name])
    return matrices
