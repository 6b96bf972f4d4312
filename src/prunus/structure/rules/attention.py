"""Rules for fused attention."""

import inspect
from typing import Any

import numpy as np
import torch.nn.functional as F

from prunus.structure.rules.registry import UnsupportedError, register_operations
from prunus.structure.rules.reshaping import HEAD_COUNT_PATTERN
from prunus.structure.sizes import to_plain_int
from prunus.structure.trace import Axes, TracedTensor
from prunus.structure.wiring import Product, Wiring

_MULTI_HEAD_SIGNATURE = inspect.signature(F.multi_head_attention_forward)


@register_operations("scaled_dot_product_attention")
def propagate_attention(
    wiring: Wiring,
    query: TracedTensor,
    key: TracedTensor,
    value: TracedTensor,
    attn_mask: TracedTensor | None = None,
    *args: Any,
    scale: float | None = None,
    enable_gqa: bool = False,
    **kwargs: Any,
) -> Axes:
    parts = [(query.shape[:-2], query.axes[:-2])]
    for shared in (key, value):
        shape, axes = list(shared.shape[:-2]), list(shared.axes[:-2])
        if enable_gqa and shape[-1] > 1:
            heads, shape[-1] = axes[-1], query.shape[-3]
            axes[-1] = None if heads is None else heads.repeat(shape[-1] // len(heads))
        parts.append((tuple(shape), tuple(axes)))
    if attn_mask is not None:
        parts.append((attn_mask.shape[:-2], attn_mask.axes[:-2]))
        wiring.pin(*attn_mask.axes[-2:])
    batch = wiring.align_axes(parts)
    features = wiring.join(query.axes[-1], key.axes[-1])
    if scale is None:
        wiring.pin(features, why="scales by the length of this axis")
    wiring.pin(query.axes[-2], key.axes[-2], value.axes[-2], why="attends along this axis")
    wiring.mixes("sum")
    for length, axis in ((query.shape[-1], features), (value.shape[-1], value.axes[-1])):
        wiring.record_macs((*wiring.output.shape[:-1], key.shape[-2], length), (*batch, axis))
    return (*batch, None, value.axes[-1])


@register_operations("multi_head_attention_forward")
def propagate_multi_head_attention(wiring: Wiring, *args: Any, **kwargs: Any) -> list[Axes]:
    """Return the output axes, tying the inner and outer widths as the module requires."""
    arguments = _MULTI_HEAD_SIGNATURE.bind(*args, **kwargs).arguments
    query, key, value = arguments["query"], arguments["key"], arguments["value"]
    output_weight, width = arguments["out_proj_weight"], query.axes[-1]
    if arguments.get("static_k") is not None or arguments.get("static_v") is not None:
        raise UnsupportedError
    # All embedding axes are pruned identically; packed weights contain three copies.
    embedding_axes = [width, *output_weight.axes]
    embedding_axes += [
        arguments[name].axes[-1]
        for name in ("out_proj_bias", "bias_k", "bias_v")
        if arguments[name]
    ]
    packed = [arguments[name] for name in ("in_proj_weight", "in_proj_bias") if arguments[name]]
    for source, letter in ((query, "q"), (key, "k"), (value, "v")):
        weight = arguments["in_proj_weight"] or arguments[f"{letter}_proj_weight"]
        wiring.hint_attribute(f"{letter}dim", wiring.join(source.axes[-1], weight.axes[1]))
        wiring.pin(*source.axes[:-1], why="attends along this axis")
        wiring.record_product(Product(None, source, weight, None, weight.axes[1], weight.axes[0]))
        wiring.record_macs((*source.shape, query.shape[-1]), (source.axes[-1], width))
        if not arguments["in_proj_weight"]:
            embedding_axes.append(weight.axes[0])
    width = wiring.join(*embedding_axes)
    for tensor in packed:
        wiring.join(tensor.axes[0], None if width is None else np.tile(width, 3))

    heads = None
    if width is not None:
        count = to_plain_int(arguments["num_heads"])
        heads = wiring.tie_slices(width, (count, len(width) // count), 0)
        wiring.sized(arguments["num_heads"], heads)
        wiring.sized(arguments["embed_dim_to_check"], width)
    mask = arguments.get("attn_mask")
    if mask is not None and mask.ndim == 3:
        wiring.pin(heads, *mask.axes, why="is given a mask for each head")
    wiring.hint_attribute(HEAD_COUNT_PATTERN, heads)
    wiring.hint_attribute("in_features|out_features", width)
    wiring.record_product(
        Product(None, query, output_weight, None, output_weight.axes[1], output_weight.axes[0])
    )
    wiring.mixes("sum")
    wiring.record_macs((*query.shape, query.shape[-1]), (width, width))
    wiring.record_macs((2, *query.shape, key.shape[0]), (width,))

    outputs: list[Axes] = [(*[None] * (query.ndim - 1), width)]
    for weights in wiring.step.outputs[1:]:
        if wiring.is_live(weights):
            wiring.pin(heads, why="returns the attention weights of its heads")
        outputs.append((None,) * weights.ndim)
    return outputs
