"""The test that identifies a sample axis: slicing along it commutes with the model."""

import math
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from prunus.data.batch import Batch, concatenate_batches
from prunus.data.outputs import Model, collect_tensors, get_output_field, use_evaluation_mode

# The relative error that a different batch size may cause in 16-bit arithmetic.
ROUNDING_TOLERANCE = 0.02
_SLICE_SIZE = 2
_NOISE_FACTOR = 3


def probe_model(model: Model, batch: Batch) -> Tensor | None:
    """Return the main non-scalar output of `model` on a copy of `batch`, or None if it raises.

    An output with one mapping per sample, such as a detector's, gives a zero for each sample.
    """
    try:
        with use_evaluation_mode(model), warnings.catch_warnings(action="ignore"):
            output = batch.map_tensors(torch.clone).call_model(model)
    except Exception:
        return None
    if isinstance(output, list) and all(isinstance(item, Mapping) for item in output):
        return torch.zeros(len(output))
    first = output[0] if type(output) is tuple and output else output
    if isinstance(first, PackedSequence):
        output = pad_packed_sequence(first, batch_first=True)[0]
    tensors = [
        tensor
        for tensor in collect_tensors((get_output_field(output, "logits"), output))
        if tensor.ndim
    ]
    tensors.sort(key=lambda tensor: not tensor.is_floating_point())
    return tensors[0].float().nan_to_num(0, 0, 0) if tensors else None


def slice_ends(batch: Batch) -> tuple[Batch, Batch]:
    """Return the first and the last few samples of `batch`. A single sample is returned twice."""
    size = max(1, min(_SLICE_SIZE, batch.size // 2))
    return batch.slice_samples(0, size), batch.slice_samples(batch.size - size, batch.size)


def measure_commutation_error(model: Model, batch: Batch) -> tuple[float, int]:
    """Compare model(concat(a, b)) with concat(model(a), model(b)) for two slices of `batch`.

    Returns the relative error, which is infinite if the shapes differ or `model` raises, and the
    sample axis of the output. An error within a stochastic model's noise counts as rounding.
    """
    first, last = slice_ends(batch)
    joined = concatenate_batches([first, last])
    outputs = []
    for each in (joined, first, last):
        if (output := probe_model(model, each)) is None:
            return math.inf, 0
        outputs.append(output)
    errors = (
        (max(map(compute_relative_error, actual, expected)), axis)
        for axis, actual, expected in _align_outputs(outputs[0], outputs[1:], first.size)
    )
    error, axis = min(errors, default=(math.inf, 0))
    if ROUNDING_TOLERANCE < error < math.inf:
        repeated = probe_model(model, joined)
        noise = 0 if repeated is None else compute_relative_error(repeated, outputs[0])
        error = ROUNDING_TOLERANCE if error <= _NOISE_FACTOR * noise else error
    return error, axis


def compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return ‖actual − expected‖ / ‖expected‖, or infinity if the shapes are incompatible.

    `expected` is cropped to the shape of `actual`, since a larger batch may have more padding.
    """
    if actual.ndim == expected.ndim:
        expected = expected[tuple(map(slice, actual.shape))]
    if actual.shape != expected.shape:
        return math.inf
    return float((actual - expected).norm() / expected.norm().clamp_min(1e-30))


def _align_outputs(joined: Tensor, outputs: list[Tensor], slice_size: int) -> Iterator[Any]:
    """Yield (axis, slice outputs, matching parts of `joined`) for each possible sample axis."""
    if any(output.ndim != joined.ndim for output in outputs):
        return
    for axis, size in enumerate(joined.shape):
        sizes = [output.shape[axis] for output in outputs]
        if sum(sizes) != size:
            continue
        yield axis, outputs, joined.split(sizes, axis)
        if axis == 0 and size > 0 and sizes[0] == sizes[1] and sizes[0] % slice_size == 0:
            # A sequence-first output that was flattened to (tokens * samples, ...).
            unflattened = [output.unflatten(0, (-1, slice_size)) for output in outputs]
            yield 1, unflattened, joined.unflatten(0, (-1, 2 * slice_size)).chunk(2, 1)
