"""The precision and memory format of calibration and training passes.

Weights keep their dtype. Reported scores and latencies are measured without these settings.
"""

import logging
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from prunus.calibration.kernels import use_matmul_precision
from prunus.data.batch import Batch
from prunus.data.outputs import collect_float_tensors, collect_tensors, mask_padding

logger = logging.getLogger(__name__)

# With fewer MACs per batch, the casts cost about as much as bfloat16 saves.
_MIN_MACS = 3e8


@dataclass(frozen=True)
class AutocastConfig:
    """Whether passes use the channels_last format, and the device type that uses bfloat16."""

    channels_last: bool = False
    bfloat16_device_type: str | None = None

    def copy_batch(self, batch: Batch) -> Batch:
        """Return a copy of `batch` in the configured memory format, for a model to modify."""

        def copy_tensor(tensor: Tensor) -> Tensor:
            convert = self.channels_last and tensor.ndim == 4 and tensor.is_floating_point()
            memory_format = torch.channels_last if convert else torch.preserve_format
            return tensor.clone(memory_format=memory_format)

        return batch.map_tensors(copy_tensor)

    def autocast_forward(self) -> AbstractContextManager[Any]:
        """Return the context for a forward pass. Casts are not cached, because weights change."""
        if self.bfloat16_device_type is None:
            return nullcontext()
        return torch.autocast(self.bfloat16_device_type, torch.bfloat16, cache_enabled=False)

    def autocast_matmuls(self) -> AbstractContextManager[None]:
        """Return the context in which float32 matmuls may round their operands to bfloat16."""
        return use_matmul_precision("bf16") if self.bfloat16_device_type == "cpu" else nullcontext()

    def upcast_output(self, output: Any) -> Any:
        """Return `output` with its bfloat16 tensors cast to float32, for computing a loss."""
        if self.bfloat16_device_type is None:
            return output
        return tree_map_only(
            Tensor, lambda t: t.float() if t.dtype == torch.bfloat16 else t, output
        )

    def run_model(self, model: nn.Module, batch: Batch) -> Any:
        """Run `model` on a copy of `batch` with these settings and return its upcast output."""
        with self.autocast_forward():
            return self.upcast_output(self.copy_batch(batch).call_model(model))


NO_AUTOCAST = AutocastConfig()


class AutocastModel(nn.Module):
    """A wrapper that runs `model` with the settings in `autocast`."""

    def __init__(self, model: nn.Module, autocast: AutocastConfig) -> None:
        super().__init__()
        self.model, self.autocast = model, autocast

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.autocast.run_model(self.model, Batch(args, kwargs))

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """Return the result of `model.generate` under autocast."""
        with self.autocast.autocast_forward():
            return cast(Any, self.model).generate(*args, **kwargs)


def has_fast_bfloat16(device: torch.device) -> bool:
    """Return whether products on `device` are faster in bfloat16 than in float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    cpu = torch.cpu.get_capabilities()
    # Without AMX, Intel's bfloat16 dot product is slower than float32. Only AMD has SSE4a.
    is_fast = cpu.get("amx_bf16") or (cpu.get("avx512_bf16") and cpu.get("sse4a"))
    return device.type == "cpu" and bool(is_fast)


def is_pytree_mappable(output: Any) -> bool:
    """Return whether every tensor in `output` is a pytree leaf."""
    return len(collect_tensors(output)) == sum(
        isinstance(leaf, Tensor) for leaf in tree_leaves(output)
    )


def select_autocast_config(
    model: nn.Module, probe: Batch, macs: float, tolerance: float
) -> AutocastConfig:
    """Return the settings that keep the relative error of `model` on `probe` within `tolerance`.

    `macs` is the MAC count of one batch. No timing is used, so the selection is reproducible.
    """
    selected = NO_AUTOCAST
    if macs < _MIN_MACS:
        return selected
    weight = next(model.parameters())
    options: list[dict[str, Any]] = []
    if any(isinstance(module, nn.Conv2d) for module in model.modules()):
        options.append({"channels_last": True})
    if weight.dtype != torch.float64 and has_fast_bfloat16(weight.device):
        options.append({"bfloat16_device_type": weight.device.type})
    with torch.no_grad():
        expected = selected.run_model(model, probe) if options else None
        for option in options if is_pytree_mappable(expected) else ():
            # `Tensor.view` can reject channels_last, and NumPy rejects bfloat16.
            with suppress(RuntimeError, TypeError, ValueError):
                candidate = replace(selected, **option)
                if (
                    _compute_max_error(candidate.run_model(model, probe), expected, probe)
                    <= tolerance
                ):
                    selected = candidate
    logger.debug("Calibration and training use %s", selected)
    return selected


def _compute_max_error(output: Any, expected_output: Any, batch: Batch) -> float:
    """Return the largest error norm of a tensor in `output`, relative to its centered norm."""
    errors = [0.0]
    for pair in zip(
        collect_float_tensors(output), collect_float_tensors(expected_output), strict=True
    ):
        actual, expected = (mask_padding(t.float(), batch).nan_to_num(0, 0, 0) for t in pair)
        centered_norm = (expected - expected.mean()).norm().clamp_min(1e-20)
        errors.append(float((actual - expected).norm() / centered_norm))
    return max(errors)
