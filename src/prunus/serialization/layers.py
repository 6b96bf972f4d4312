"""Standard layers that a user may substitute into a library model, such as a new head."""

from collections import OrderedDict
from typing import Any

from torch import nn

from prunus.errors import PrunusError, import_optional
from prunus.serialization.manifest import LayerDefinition
from prunus.structure.edits import Dropped

_CONVOLUTION_ARGUMENTS = (
    *("in_channels", "out_channels", "kernel_size", "stride", "padding"),
    *("dilation", "groups", "bias", "padding_mode"),
)
_BATCH_NORM_ARGUMENTS = ("num_features", "eps", "momentum", "affine", "track_running_stats")
_ARGUMENT_NAMES: dict[str, tuple[str, ...]] = {
    "Linear": ("in_features", "out_features", "bias"),
    "Conv1d": _CONVOLUTION_ARGUMENTS,
    "Conv2d": _CONVOLUTION_ARGUMENTS,
    "ConvTranspose2d": (*_CONVOLUTION_ARGUMENTS, "output_padding"),
    "BatchNorm1d": _BATCH_NORM_ARGUMENTS,
    "BatchNorm2d": _BATCH_NORM_ARGUMENTS,
    "FrozenBatchNorm2d": ("num_features", "eps"),
    "GroupNorm": ("num_groups", "num_channels", "eps", "affine"),
    "LayerNorm": ("normalized_shape", "eps", "elementwise_affine", "bias"),
    "AdaptiveAvgPool2d": ("output_size",),
    "AdaptiveMaxPool2d": ("output_size",),
    "MaxPool2d": ("kernel_size", "stride", "padding", "dilation", "ceil_mode"),
    "Flatten": ("start_dim", "end_dim"),
    "Dropout": ("p", "inplace"),
    "GELU": ("approximate",),
    "LeakyReLU": ("negative_slope", "inplace"),
    **dict.fromkeys(("ReLU", "ReLU6", "SiLU", "Hardswish"), ("inplace",)),
    **dict.fromkeys(("Softmax", "LogSoftmax"), ("dim",)),
    **dict.fromkeys(("Identity", "Sigmoid", "Tanh", "Sequential"), ()),
}


def describe_layer(module: nn.Module) -> LayerDefinition | None:
    """Return the definition that rebuilds `module`, or None if it is not a standard layer."""
    if isinstance(module, Dropped):
        return LayerDefinition(kind="Identity")
    kind = type(module).__name__
    if kind not in _ARGUMENT_NAMES or type(module) is not _get_layer_class(kind):
        return None
    children = {}
    for name, child in module._modules.items():
        if child is None or (definition := describe_layer(child)) is None:
            return None
        children[name] = definition
    arguments = {name: _read_argument(module, name) for name in _ARGUMENT_NAMES[kind]}
    return LayerDefinition(kind=kind, arguments=arguments, children=children)


def build_layer(layer: LayerDefinition) -> nn.Module:
    """Return a new module built from the definition `layer`."""
    if layer.kind not in _ARGUMENT_NAMES or set(layer.arguments) != set(
        _ARGUMENT_NAMES[layer.kind]
    ):
        raise PrunusError(f"the layer kind {layer.kind} or its arguments are not supported")
    if layer.kind == "Sequential":
        return nn.Sequential(OrderedDict((n, build_layer(c)) for n, c in layer.children.items()))
    return _get_layer_class(layer.kind)(**layer.arguments)


def _get_layer_class(kind: str) -> type[nn.Module]:
    library = import_optional("torchvision.ops", "vision") if kind == "FrozenBatchNorm2d" else nn
    return getattr(library, kind)


def _read_argument(module: Any, name: str) -> Any:
    if name == "bias":
        return module.bias is not None
    value = getattr(module, name) if hasattr(module, name) else len(module.weight)
    return tuple(value) if isinstance(value, list) else value
