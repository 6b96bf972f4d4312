"""PyTorch layers that store their weights in int8.

Each output channel has a scale s = max|w| / 127 and stores q = round(w / s). On a CPU with VNNI,
a linear layer quantizes each input row in the same way and multiplies in integers. An embedding
dequantizes only the rows that it reads. Other layers dequantize their weights on each call.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from prunus.errors import PrunusError
from prunus.measure.size import is_layer
from prunus.quantization.layer_classes import QuantizedLayer, get_output_axis
from prunus.structure.edits import copy_model, is_inside_modules

_MAX_LEVEL = 127
_MIN_BLOCKED_SIZE, _BLOCK_SIZE = 2**22, 2**19  # in weights
_VALUES_SUFFIX, _SCALE_SUFFIX = "_int8", "_scale"
# Without VNNI, torch._int_mm is a scalar loop, many times slower than the float product.
_HAS_INTEGER_KERNEL = torch.cpu._is_vnni_supported()


class Int8Weight(QuantizedLayer):
    """A mixin that stores each weight `w` as `w_int8` and `w_scale`. Reading `w` dequantizes it."""

    class_prefix = "Int8"

    def __getattr__(self, name: str) -> Any:
        values = vars(self).get("_parameters", {}).get(name + _VALUES_SUFFIX)
        if values is None:
            return super().__getattr__(name)
        scale = getattr(self, name + _SCALE_SUFFIX)
        return values.to(scale.dtype).mul_(scale)

    def forward_linear(self, x: Tensor) -> Tensor:
        if not self._can_multiply_integers(x):
            return self._multiply_dequantized(x)
        rows, scales = quantize_tensor(x.detach().reshape(-1, x.shape[-1]), axis=0)
        y = torch._int_mm(_to_row_major(rows), _to_row_major(self.weight_int8).T)
        y = y.float().mul_(scales).mul_(self.weight_scale.T).to(x.dtype).reshape(*x.shape[:-1], -1)
        if x.requires_grad and torch.is_grad_enabled():
            # Straight-through estimator: adds zero, and gives x its gradient without rounding.
            y = y + nn.functional.linear(x - x.detach(), self.weight)
        return y if self.bias is None else y + self.bias

    def _multiply_dequantized(self, x: Tensor) -> Tensor:
        """Return the float product. A large weight is converted in blocks that stay in cache."""
        values = self._parameters.get("weight_int8")
        is_plain = x.is_cpu and x.dtype == torch.float32 and not (x.is_nested or x.requires_grad)
        if values is None or values.numel() < _MIN_BLOCKED_SIZE or not is_plain:
            return nn.functional.linear(x, self.weight, self.bias)
        buffer = x.new_empty(max(_BLOCK_SIZE // values.shape[1], 1), values.shape[1])
        blocks = (buffer[: len(block)].copy_(block) for block in values.split(len(buffer)))
        y = torch.cat([nn.functional.linear(x, block) for block in blocks], -1)
        y.mul_(self.weight_scale[:, 0])
        return y if self.bias is None else y + self.bias

    def _can_multiply_integers(self, x: Tensor) -> bool:
        # With one input feature both strides of the weight are 1, which torch._int_mm misreads.
        is_supported = x.is_cpu and not x.is_nested and x.numel() > 0 and x.shape[-1] > 1
        has_int8_weight = "weight_int8" in self._parameters
        return _HAS_INTEGER_KERNEL and not self.training and has_int8_weight and is_supported

    def gather_rows(self, indices: Tensor) -> Tensor:
        values, scale = self.weight_int8, self.weight_scale
        return nn.functional.embedding(indices, values) * nn.functional.embedding(indices, scale)

    def get_integer_weights(self) -> dict[str, Tensor]:
        keys = (key for key in self._parameters if key.endswith(_VALUES_SUFFIX))
        return {key.removesuffix(_VALUES_SUFFIX): getattr(self, key) for key in keys}

    def remove_weights(self) -> None:
        for name in self.get_integer_weights():
            delattr(self, name + _VALUES_SUFFIX)
            delattr(self, name + _SCALE_SUFFIX)


def _to_row_major(matrix: Tensor) -> Tensor:
    """`contiguous` keeps any stride on an axis of size 1, but torch._int_mm reads that stride."""
    return matrix.reshape(-1).view(matrix.shape)


def quantize_tensor(
    tensor: Tensor, axis: int, max_level: int = _MAX_LEVEL
) -> tuple[Tensor, Tensor]:
    """Return int8 values within ±`max_level`, and a scale for each index of `axis` of `tensor`."""
    other_axes = [dim for dim in range(tensor.ndim) if dim != axis]
    max_magnitude = tensor.abs().amax(other_axes, keepdim=True)
    scale = (max_magnitude / max_level).clamp_min(torch.finfo(tensor.dtype).tiny)
    return (tensor.float() / scale).round_().clamp_(-max_level, max_level).to(torch.int8), scale


def _list_weight_owners(layer: Any) -> list[nn.Module]:
    """Return `layer` and the modules that hold the source tensors of its parametrizations."""
    return [layer, *(layer.parametrizations.values() if is_parametrized(layer) else ())]


def find_float_weights(layer: nn.Module) -> list[tuple[nn.Module, str]]:
    """Return the owner and attribute name of each float weight of `layer` that can be int8."""
    if not (is_layer(layer) or isinstance(layer, nn.Embedding | nn.EmbeddingBag)):
        return []
    return [
        (owner, name)
        for owner in _list_weight_owners(layer)
        for name, parameter in owner.named_parameters(recurse=False, remove_duplicate=False)
        if parameter.is_floating_point() and parameter.ndim >= 2 and parameter.numel()
        # weight_g and original0 are weight_norm's magnitudes, one value for each channel.
        if "bias" not in name and name not in ("weight_g", "original0")
    ]


def find_quantizable_layers(model: nn.Module, names: Iterable[str] | None = None) -> list[str]:
    """Return the float layers of `model` that can be int8, within the modules `names` if given.

    Layers that share a weight are returned together or not at all, so it is never stored twice.
    """
    scopes = {""} if names is None else set(names)
    if unknown := scopes - dict(model.named_modules(remove_duplicate=False)).keys():
        raise PrunusError(f"The model has no module named {min(unknown)!r} to quantize.")
    layers = {
        path: layer
        for path, layer in model.named_modules()
        if ("" in scopes or is_inside_modules(f"{path}.", scopes)) and find_float_weights(layer)
    }
    references = defaultdict(list)
    for module in model.modules():
        for name, parameter in module._parameters.items():
            references[id(parameter)].append((module, name))
    while True:
        axes = {
            weight: get_output_axis(layer)
            for layer in layers.values()
            for weight in find_float_weights(layer)
        }
        conflicts = [
            path
            for path, layer in layers.items()
            for owner, name in find_float_weights(layer)
            if any(axes.get(r) != axes[owner, name] for r in references[id(getattr(owner, name))])
        ]
        if not conflicts:
            return list(layers)
        layers = {path: layer for path, layer in layers.items() if path not in conflicts}


def find_quantized_layers(model: nn.Module) -> list[str]:
    """Return the names of the layers of `model` that store a weight as integers."""
    return [
        path
        for path, module in model.named_modules()
        if not isinstance(module, nn.ModuleList)
        and any(isinstance(owner, QuantizedLayer) for owner in _list_weight_owners(module))
    ]


def quantize_modules(model: nn.Module, names: Iterable[str] | None = None) -> nn.Module:
    """Quantize the layers within the modules `names` (default: all) in place. Return `model`."""
    quantized: dict[Tensor, tuple[nn.Parameter, Tensor]] = {}
    for name in find_quantizable_layers(model, names):
        quantize_layer(model.get_submodule(name), quantized)
    return model


def quantize_layer(
    layer: nn.Module, quantized: dict[Tensor, tuple[nn.Parameter, Tensor]] | None = None
) -> None:
    """Quantize `layer` in place. `quantized` caches results, so that tied weights stay tied."""
    quantized = {} if quantized is None else quantized
    for owner, name in find_float_weights(layer):
        weight = owner.get_parameter(name)
        if weight not in quantized:
            values, scale = quantize_tensor(weight.detach().contiguous(), get_output_axis(layer))
            quantized[weight] = nn.Parameter(values, requires_grad=False), scale
        delattr(owner, name)
        Int8Weight.convert_layer(owner)
        owner.register_parameter(name + _VALUES_SUFFIX, quantized[weight][0])
        owner.register_buffer(name + _SCALE_SUFFIX, quantized[weight][1])


def dequantize_model(model: nn.Module, *, keeps_values: bool = True) -> nn.Module:
    """Return `model` if it has no quantized layer, or else a copy with float weights.

    Unless it `keeps_values`, those are zeros that take no memory.
    """
    if not find_quantized_layers(model):
        return model
    float_model = copy_model(model)
    weights: dict[Tensor, nn.Parameter] = {}
    for owner in [module for module in float_model.modules() if isinstance(module, QuantizedLayer)]:
        restored = {}
        for name, integers in owner.get_integer_weights().items():
            if integers not in weights:
                weight = getattr(owner, name).detach().contiguous()
                placeholder = weight.new_zeros(()).expand(weight.shape)
                weights[integers] = nn.Parameter(weight if keeps_values else placeholder)
            restored[name] = weights[integers]
        owner.remove_weights()
        owner.__class__ = owner.float_class  # type: ignore[assignment]
        owner._parameters = restored | owner._parameters
    return float_model
