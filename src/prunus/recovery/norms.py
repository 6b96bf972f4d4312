"""BatchNorm modes and running statistics during training."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from prunus.data.batch import Batch

MIN_BATCH_NORM_SAMPLES = 8  # The statistics of a smaller batch are too noisy.
_RECALIBRATION_SAMPLES, _MAX_RECALIBRATION_BATCHES = 512, 16


def find_batch_norms(model: nn.Module) -> list[_BatchNorm]:
    """Return the BatchNorm modules of `model` that have running statistics."""
    return [m for m in model.modules() if isinstance(m, _BatchNorm) and m.track_running_stats]


@contextlib.contextmanager
def enable_training_mode(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Put only `modules` in training mode, so the model keeps its inference inputs and outputs."""
    for module in modules:
        module.training = True
    try:
        yield
    finally:
        for module in modules:
            module.training = False


@torch.no_grad()
def recalibrate_batch_norms(model: nn.Module, batches: Sequence[Batch]) -> bool:
    """Re-estimate the running statistics of `model` on `batches`; return whether any changed."""
    norms = find_batch_norms(model)
    usable_batches = [batch for batch in batches if batch.size >= MIN_BATCH_NORM_SAMPLES]
    if not norms or not usable_batches:
        return False
    momenta, sample_count = [norm.momentum for norm in norms], 0
    with enable_training_mode(norms):
        for batch in usable_batches[:_MAX_RECALIBRATION_BATCHES]:
            sample_count += batch.size
            for norm in norms:
                norm.momentum = batch.size / sample_count
            batch.call_model(model)
            if sample_count >= _RECALIBRATION_SAMPLES:
                break
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.momentum = momentum
    return True
