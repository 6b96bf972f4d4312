"""Split calibration batches so that their activations fit in memory."""

import math
from collections.abc import Sequence

from prunus.data.batch import Batch, split_batches
from prunus.data.batch_store import BatchStore
from prunus.structure.model_structure import Structure

_MAX_ACTIVATION_BYTES = 2**31


def split_calibration_batches(structure: Structure, batches: Sequence[Batch]) -> list[Batch]:
    """Return `batches`, split where the activations traced in `structure` exceed the limit."""
    trace = structure.default_trace
    if trace.run.batch.size < batches[0].size:  # Tracing showed that batches can be split.
        activations = {value for step in trace.steps for value in step.outputs if value.dynamic}
        activation_bytes = 4 * sum(math.prod(value.shape) for value in activations)
        bytes_per_sample = activation_bytes / trace.run.batch.size
        max_batch_size = max(1, int(_MAX_ACTIVATION_BYTES / max(bytes_per_sample, 1)))
        if any(batch.size > max_batch_size for batch in batches):
            return list(map(BatchStore(), split_batches(batches, max_batch_size)))
    return list(batches)
