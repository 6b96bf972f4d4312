"""Rules for pointwise operations and tensor factories."""

from functools import cache
from typing import Any

import torch

from prunus.structure.rules.registry import parse_integers, register_operations
from prunus.structure.trace import Axes, TracedTensor
from prunus.structure.wiring import Wiring


@cache
def has_pointwise_tag(name: str) -> bool:
    """Return whether torch tags the operation `name` as pointwise."""
    packet = getattr(torch.ops.aten, name, None)
    overloads = packet.overloads() if hasattr(packet, "overloads") else []  # type: ignore[union-attr]
    return any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in overloads)


@register_operations(
    "add sub rsub mul div truediv floordiv floor_divide mod pow and or xor invert neg pos abs "
    "multiply divide subtract true_divide negative absolute square clip clamp where masked_fill "
    "eq ne lt le gt ge greater less isfinite isclose arctan arcsin arccos fix copy fill zero "
    "relu relu6 leaky_relu rrelu elu celu selu gelu silu mish hardswish hardsigmoid hardtanh "
    "hardshrink softshrink tanhshrink softsign softplus threshold _threshold log_sigmoid "
    "logsigmoid sigmoid tanh special_expit special_erf special_gammaln "
    "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout "
    "contiguous clone detach data float double half bfloat16 long int bool type cpu cuda "
    "real imag conj angle polar complex zeros_like ones_like empty_like full_like"
)
def propagate_elementwise(wiring: Wiring, *args: Any, **kwargs: Any) -> Axes:
    if wiring.step.site.op == "where" and len(wiring.step.inputs) == len(args) + len(kwargs) == 1:
        wiring.pin(*wiring.step.inputs[0].axes)
        return (None,)
    if wiring.step.site.op == "div" and wiring.can_change(count := args[-1]):
        # Division by an axis length is a mean, which is computed over the kept positions.
        wiring.sized_arguments[id(count)] += 1
        wiring.mixes("statistic")
    return wiring.broadcast_axes(*wiring.step.inputs)


@register_operations("view_as_complex view_as_real")
def propagate_complex_view(wiring: Wiring, input: TracedTensor) -> Axes:
    wiring.pin(*input.axes[wiring.output.ndim :])
    return (*input.axes, None)[: wiring.output.ndim]


@register_operations("to type_as")
def propagate_convert(wiring: Wiring, x: TracedTensor, *args: Any, **kwargs: Any) -> Axes:
    return x.axes


@register_operations("rand_like randn_like normal uniform bernoulli")
def propagate_noise_like(wiring: Wiring, *args: Any, **kwargs: Any) -> Axes:
    wiring.mixes("statistic")
    return wiring.broadcast_axes(*wiring.step.inputs) or (None,) * wiring.output.ndim


@register_operations("zeros ones empty full rand randn new_zeros new_ones new_empty new_full")
def propagate_factory(wiring: Wiring, *args: Any, **kwargs: Any) -> Axes:
    if wiring.step.site.op.startswith("rand"):
        wiring.mixes("statistic")
    if not wiring.output.ndim:
        return ()
    sizes = parse_integers(
        args[1:] if wiring.step.site.op.startswith("new_") else args, kwargs, "size"
    )
    return tuple(wiring.create_axis(size) for size in sizes)


@register_operations("new_tensor")
def propagate_constant(wiring: Wiring, like: TracedTensor, *args: Any, **kwargs: Any) -> Axes:
    wiring.pin(*(axis for value in wiring.step.inputs[1:] for axis in value.axes))
    return (None,) * wiring.output.ndim


@register_operations("prelu")
def propagate_prelu(wiring: Wiring, input: TracedTensor, weight: TracedTensor) -> Axes:
    if weight.shape != (1,):
        wiring.hint_attribute("num_parameters", wiring.join(input.axes[1], weight.axes[0]))
    return input.axes


@register_operations("_weight_norm")
def propagate_weight_norm(wiring: Wiring, v: TracedTensor, g: TracedTensor, dim: int = 0) -> Axes:
    # Pruning rescales g, so that the remaining weights keep their values.
    wiring.broadcast_axes(v, g)
    return v.axes
