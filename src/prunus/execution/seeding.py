"""Reproducible random numbers that do not advance the caller's generators."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def use_seed(seed: int, *stream_key: int) -> Iterator[None]:
    """Seed torch's generators with `seed` in the block. Each `stream_key` is a separate stream."""
    if stream_key:
        seed = int(np.random.SeedSequence([seed, *stream_key]).generate_state(1)[0])
    # Accessing a GPU's generator would initialize CUDA in a CPU-only job.
    gpu_indices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with torch.random.fork_rng(devices=gpu_indices):
        torch.default_generator.manual_seed(seed)
        for index in gpu_indices:
            torch.cuda.default_generators[index].manual_seed(seed)
        yield
