"""The data-parallel forward pass of a training step.

Each rank runs a slice of the batch and receives the outputs of all slices, so every rank computes
the same loss. Gradients flow only through the local slice. The update equals that of one process.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map, tree_map_only

from prunus.calibration.autocast import NO_AUTOCAST, AutocastConfig, is_pytree_mappable
from prunus.data.batch import Batch
from prunus.data.outputs import collect_tensors
from prunus.data.streams import is_batch_first
from prunus.execution import ranks
from prunus.recovery.features import capture_features, select_feature_modules


@dataclass(frozen=True)
class DataParallelForward:
    """A forward pass with `autocast`. Unless `split_batches`, every rank runs the whole batch."""

    autocast: AutocastConfig = NO_AUTOCAST
    split_batches: bool = False

    def __call__(
        self, model: nn.Module, batch: Batch, feature_names: Sequence[str] = ()
    ) -> tuple[Any, dict[str, Tensor]]:
        """Return the output of `model` on `batch`, and those of the modules in `feature_names`."""
        is_split = self.split_batches and 1 < ranks.get_world_size() <= batch.size
        start, stop = (
            batch.size * (ranks.get_rank() + end) // ranks.get_world_size() for end in (0, 1)
        )
        batch_norm_mode = _SyncBatchNormMode() if is_split else nullcontext()
        with capture_features(model, feature_names) as features, batch_norm_mode:
            output = self.autocast.run_model(
                model, batch.slice_samples(start, stop) if is_split else batch
            )
        result = tree_map(_remove_cache, output), features
        if is_split:
            gather = partial(_gather_samples, start=start, batch_size=batch.size)
            return tree_map_only(Tensor, gather, result)
        return result


@torch.no_grad()
def is_splittable_by_sample(model: nn.Module, batch: Batch) -> bool:
    """Return whether axis 0 indexes samples in `batch` and in `model`'s outputs and features."""
    if batch.size < 2 or not is_batch_first(batch, model):
        return False
    result = DataParallelForward()(model, batch.slice_samples(0, 1), select_feature_modules(model))
    return is_pytree_mappable(result) and all(
        t.ndim and len(t) == 1 for t in collect_tensors(result)
    )


def _remove_cache(leaf: Any) -> Any:
    """Return None if `leaf` is a key-value cache, which is large and unused, and else `leaf`."""
    return None if type(leaf).__name__.endswith("Cache") else leaf


def _gather_samples(local: Tensor, start: int, batch_size: int) -> Tensor:
    """Return all ranks' samples, with gradients for `local`, which begins at index `start`."""
    gathered = local.new_zeros(batch_size, *local.shape[1:])
    gathered[start : start + len(local)] = local.detach()
    ranks.reduce_sum([gathered])
    if local.requires_grad:
        # The ranks' gradients are terms of a sum, but they will be averaged.
        local, scale = local.view_as(local), ranks.get_world_size()
        local.register_hook(lambda gradient: gradient * scale)
        gathered[start : start + len(local)] = local
    return gathered


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor) -> Tensor:
        ranks.reduce_sum([total := local.clone()])
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        # On a GPU this runs in an autograd thread, which lacks the distributed context.
        with ranks.enable_distributed():
            return _AllReduce.forward(ctx, gradient)


class _SyncBatchNormMode(TorchFunctionMode):
    """Computes BatchNorm statistics over all ranks. `nn.SyncBatchNorm` does not support CPUs."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.batch_norm and kwargs["training"]:  # It forwards its options as keywords.
            return _apply_sync_batch_norm(*args, **kwargs)
        return func(*args, **(kwargs or {}))


def _apply_sync_batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    rows = x.movedim(1, -1).to(torch.promote_types(x.dtype, torch.float32))
    dims = tuple(range(x.ndim - 1))
    ranks.reduce_sum([count := rows.new_tensor(rows[..., 0].numel())])
    mean = _AllReduce.apply(rows.sum(dims)) / count
    variance = _AllReduce.apply((rows - mean).square().sum(dims)) / count
    if running_mean is not None and running_var is not None:
        running_mean.lerp_(mean.detach().to(running_mean), momentum)
        running_var.lerp_((variance.detach() * count / (count - 1)).to(running_var), momentum)
    y = (rows - mean) * (variance + eps).rsqrt()
    y = y * (1 if weight is None else weight) + (0 if bias is None else bias)
    return y.movedim(-1, 1).to(x.dtype)
