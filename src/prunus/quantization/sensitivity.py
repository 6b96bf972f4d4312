"""Estimate each layer's sensitivity to int8 in one forward and one backward pass.

With g the gradient of the task's label-free loss at a layer's output, and e the quantization error
of that output, the sensitivity is Σ (g·e)² + (Σ g·e)² over elements. The first term models
independent errors, and the second models correlated ones, such as those of a weight.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from prunus.calibration.checkpointing import disable_checkpointing
from prunus.data.batch import Batch
from prunus.quantization.int8 import find_float_weights, quantize_tensor
from prunus.quantization.layer_classes import get_output_axis
from prunus.structure.edits import copy_model
from prunus.tasks.task import Task

_SENSITIVITY_REDUCTION = 3.0


def rank_layer_subsets(
    model: nn.Module,
    layers: Sequence[str],
    batch: Batch,
    task: Task,
    savings: Mapping[str, float],
) -> list[tuple[list[str], float]]:
    """Return shrinking subsets of `layers`, each with its fraction of their MACs on `batch`.

    Each subset has at most a third of the total sensitivity of the previous one. Layers are
    excluded in order of sensitivity per unit of `savings`, the time that int8 saves in them. A
    layer that `savings` lacks is assumed to save the others' average for each of its MACs.
    """
    sensitivity, macs = _measure_layers(model, layers, batch, task)
    total_macs = max(sum(macs.values()), 1)
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    timed_macs = sum(macs[name] for name in savings)
    saving_per_mac = sum(savings.values()) / timed_macs if timed_macs else 1.0

    def compute_sensitivity_per_saving(name: str) -> float:
        layer, benefit = model.get_submodule(name), savings.get(name, saving_per_mac * macs[name])
        if isinstance(layer, nn.Embedding):  # it saves bytes, so its fraction of those counts
            benefit = saving_per_mac * total_macs * layer.weight.numel() / parameter_count
        return sensitivity[name] / max(benefit, saving_per_mac)

    ranked = sorted(layers, key=compute_sensitivity_per_saving, reverse=True)
    subsets, threshold = [], sum(sensitivity.values()) / _SENSITIVITY_REDUCTION
    for start in range(1, len(ranked)):
        subset = ranked[start:]
        if (remaining := sum(sensitivity[name] for name in subset)) < threshold:
            subsets.append((subset, sum(macs[name] for name in subset) / total_macs))
            threshold = remaining / _SENSITIVITY_REDUCTION
    return subsets


def _measure_layers(
    model: nn.Module, layers: Sequence[str], batch: Batch, task: Task
) -> tuple[dict[str, float], dict[str, float]]:
    """Return the sensitivity and the MACs of each of `layers`."""
    model = copy_model(model, share_weights=True).requires_grad_(False)
    sensitivity, macs = dict.fromkeys(layers, 0.0), dict.fromkeys(layers, 0.0)
    records: list[tuple[str, Tensor, Tensor]] = []

    def record_error(name: str, layer: nn.Module, args: Any, kwargs: Any, result: Any) -> Any:
        weights = [owner.get_parameter(key) for owner, key in find_float_weights(layer)]
        output = _get_first_output(result)
        if not (args and weights and isinstance(output, Tensor)):
            return None
        with torch.no_grad():
            error = _simulate_int8(layer, weights, args, kwargs) - output
        if not isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            channel_count = getattr(layer, "out_channels", output.shape[-1])
            macs[name] += output.numel() / channel_count * sum(w.numel() for w in weights)
        offset = torch.zeros_like(output, requires_grad=True)
        records.append((name, offset, error))
        return (output + offset, *result[1:]) if isinstance(result, tuple) else output + offset

    for name in layers:
        hook = partial(record_error, name)
        model.get_submodule(name).register_forward_hook(hook, with_kwargs=True)
    # cuDNN has no backward pass for recurrent layers in evaluation mode.
    with torch.enable_grad(), disable_checkpointing(), torch.backends.cudnn.flags(enabled=False):
        loss = task.compute_sensitivity_loss(
            batch.call_model(model), batch, torch.Generator().manual_seed(0)
        )
        if loss.requires_grad:
            loss.backward()
    for name, offset, error in records:
        if offset.grad is not None:
            effect = (offset.grad * error).float()
            sensitivity[name] += float(effect.square().sum() + effect.sum().square())
    return sensitivity, macs


def _get_first_output(result: Any) -> Any:
    return result[0] if isinstance(result, tuple) else result


def _simulate_int8(layer: nn.Module, weights: Sequence[Tensor], args: Any, kwargs: Any) -> Tensor:
    """Return the output of `layer` with its `weights` and first input rounded to 8 bits."""
    originals, first = [weight.data for weight in weights], args[0]
    if isinstance(first, Tensor) and first.is_floating_point():
        first = _fake_quantize(first)
    try:
        for weight in weights:
            weight.data = torch.mul(*quantize_tensor(weight.data, get_output_axis(layer)))
        output = _get_first_output(layer.forward(first, *args[1:], **kwargs))
    finally:
        for weight, original in zip(weights, originals, strict=True):
            weight.data = original
    # The runtimes also keep a convolution's output in int8.
    return _fake_quantize(output) if weights[0].ndim > 2 else output


def _fake_quantize(tensor: Tensor) -> Tensor:
    scale = ((tensor.max().clamp_min(0) - tensor.min().clamp_max(0)) / 255).clamp_min(1e-12)
    return (tensor / scale).round() * scale
