"""Export scaled dot-product attention in the form that the runtimes fuse.

The exporter's own translation reshapes the keys twice, scales queries and keys separately, and
scans the attention weights for NaN. Each of those prevents a fusion.
"""

from typing import Any

import numpy as np

from prunus.errors import import_optional
from prunus.runtimes.graph_editor import get_constant, import_ir, remove_unused_nodes
from prunus.runtimes.graph_weights import get_scopes

_IDENTITIES = {"Add": 0, "Mul": 1}
_MASKED_SCORE = float(np.finfo(np.float32).min)  # finite, so that Softmax never returns NaN


def translate_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Return softmax(scale * query @ key^T + attn_mask) @ value, as ONNX nodes.

    The parameters are those of `torch.nn.functional.scaled_dot_product_attention`. As in any
    export, dropout is inactive.
    """
    op, ir = import_optional("onnxscript", "onnx").opset18, import_ir()
    rank = len(key.shape)

    def get_size(tensor: Any, axis: int) -> Any:
        return op.Squeeze(op.Shape(tensor, start=axis, end=axis + 1 or None))

    def create_scalar(number: float) -> Any:
        return op.Constant(value=ir.tensor(number, dtype=query.dtype))

    if enable_gqa and not query.shape[-3] == key.shape[-3] == value.shape[-3]:
        key, value = (
            op.Gather(tensor, ir.tensor(_map_query_heads(query, tensor)), axis=-3)
            for tensor in (key, value)
        )
    scores = op.MatMul(query, op.Transpose(key, perm=[*range(rank - 2), rank - 1, rank - 2]))
    if scale is None:
        head_size = op.Cast(get_size(query, -1), to=query.dtype)
        scores = op.Mul(scores, op.Reciprocal(op.Sqrt(head_size)))
    else:
        scores = op.Mul(scores, create_scalar(scale))
    has_visible_key = None
    if is_causal:
        rows, columns = (op.Range(0, get_size(tensor, -2), 1) for tensor in (query, key))
        attn_mask = op.GreaterOrEqual(op.Unsqueeze(rows, [1]), columns)
    elif attn_mask is not None and attn_mask.dtype == ir.DataType.BOOL:
        has_visible_key = op.ReduceMax(op.Cast(attn_mask, to=query.dtype), [-1])
    if is_causal or has_visible_key is not None:
        attn_mask = op.Where(attn_mask, create_scalar(0.0), create_scalar(_MASKED_SCORE))
    if attn_mask is not None:
        scores = op.Add(scores, attn_mask)
    output = op.MatMul(op.Softmax(scores, axis=-1), value)
    # PyTorch returns zeros for a query whose keys are all masked, such as left padding.
    return output if has_visible_key is None else op.Mul(output, has_visible_key)


def _map_query_heads(query: Any, tensor: Any) -> np.ndarray:
    """Return the index of the head of `tensor` that each head of `query` reads."""
    return np.arange(query.shape[-3]) // (query.shape[-3] // tensor.shape[-3])


def remove_empty_masks(model: Any) -> None:
    """Remove each attention mask of `model` that hides no key, whatever the input.

    transformers builds such a mask only while it is traced.
    """
    for node in model.graph:
        is_attention = "".join(get_scopes(node)[-1:]).startswith("scaled_dot_product_attention")
        if not is_attention or node.op_type not in _IDENTITIES or node.outputs[0].is_graph_output():
            continue
        if _find_uniform_value(node.inputs[1]) == _IDENTITIES[node.op_type]:
            import_ir().convenience.replace_all_uses_with(node.outputs[0], node.inputs[0])
    remove_unused_nodes(model)


def _find_uniform_value(value: Any) -> Any:
    """Return the number that every element of `value` equals on any input, or None."""
    if (array := get_constant(value)) is not None:
        return array.flat[0] if array.size and (array == array.flat[0]).all() else None
    node = value.producer()
    if node is None or node.op_type not in ("Cast", "Expand", "ReduceMax", "Where"):
        return None
    if (number := _find_uniform_value(node.inputs[0])) is None:
        return None
    if node.op_type == "Cast":
        return number.astype(import_ir().DataType(node.attributes.get_int("to")).numpy())
    if node.op_type == "Where":
        return _find_uniform_value(node.inputs[1 if number else 2])
    return number
