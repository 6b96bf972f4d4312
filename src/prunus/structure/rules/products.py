"""Rules for linear layers, matrix products and embeddings."""

import math
import string
from collections.abc import Sequence
from typing import Any

from prunus.structure.rules.registry import UnsupportedError, register_operations
from prunus.structure.trace import Axes, Axis, TracedTensor
from prunus.structure.wiring import Product, Wiring

_BATCH_SUBSCRIPTS = "".join(chr(ord("α") + offset) for offset in range(16))  # invalid in einsum
_ALIGNMENT_BYTES = 16  # of the matrix strides that `grouped_mm` accepts


def is_weight(value: TracedTensor) -> bool:
    """Return whether `value` depends on the model's state and not on its inputs."""
    return value.depends_on_state and not value.dynamic


def _contract_operands(
    wiring: Wiring, operands: Sequence[tuple[TracedTensor, str]], result: str
) -> dict[str, Axis]:
    """Join the axes of `operands` by subscript, record the MACs, and return the axes by letter.

    Subscripts that are absent from `result` are contracted.
    """
    uses: dict[str, list[Axis]] = {}
    lengths: dict[str, int] = {}
    for value, letters in operands:
        for letter, length, axis in zip(letters, value.shape, value.axes, strict=True):
            uses.setdefault(letter, [])
            if length != 1:
                uses[letter].append(axis)
                lengths[letter] = length
    joined = {letter: wiring.join(*axes) for letter, axes in uses.items()}
    wiring.mixes("sum")
    if len(operands) > 1 and set(uses) - set(result):
        # With more than two operands, the cost depends on the contraction order that ran.
        measured = wiring.step.measured_macs if len(operands) > 2 else 0
        wiring.record_macs([measured] if measured else lengths.values(), joined.values())
    return joined


def _record_weight_products(
    wiring: Wiring, operands: Sequence[tuple[TracedTensor, str]], result: str
) -> None:
    """Record a product for each weight in `operands` that is not applied as a dense layer."""
    x, x_letters = next(
        (pair for pair in operands if pair[0].dynamic and not pair[0].is_expert_weight), (None, "")
    )
    for weight, letters in operands:
        if x is not None and (is_weight(weight) or weight.is_expert_weight):
            if weight.is_expert_weight:
                _align_expert_axes(wiring, weight)
            axes = dict(zip(letters, weight.axes, strict=True))
            input_axis = next(
                (axes[subscript] for subscript in letters if subscript not in result), None
            )
            for letter in letters:
                if letter in result and letter not in x_letters:
                    wiring.record_product(Product(None, x, weight, None, input_axis, axes[letter]))


def _align_expert_axes(wiring: Wiring, weight: TracedTensor) -> None:
    """Tie the last two axes of `weight` in blocks, so that `grouped_mm` accepts any pruned size.

    This applies to every expert implementation, since a model can switch between them. Where the
    length allows it, the blocks also suit a later cast to 16 bits.
    """
    for axis in weight.axes[-2:]:
        if axis is not None:
            item_size = 2 if len(axis) % _ALIGNMENT_BYTES == 0 else weight.dtype.itemsize
            block_size = math.gcd(len(axis), _ALIGNMENT_BYTES // item_size)
            wiring.tie_slices(axis, (len(axis) // block_size, block_size), 0)


def _contract_subscripts(
    wiring: Wiring, operands: Sequence[tuple[TracedTensor, str]], result: str
) -> Axes:
    joined = _contract_operands(wiring, operands, result)
    _record_weight_products(wiring, operands, result)
    return tuple(joined[letter] for letter in result)


def _add_bias(wiring: Wiring, axes: Axes, bias: TracedTensor | None) -> Axes:
    return (
        axes
        if bias is None
        else wiring.align_axes([(wiring.output.shape, axes), (bias.shape, bias.axes)])
    )


@register_operations("linear")
def propagate_linear(
    wiring: Wiring, input: TracedTensor, weight: TracedTensor, bias: TracedTensor | None = None
) -> Axes:
    batch = _BATCH_SUBSCRIPTS[: input.ndim - 1]
    result = batch + "oi"[-weight.ndim : -1]
    operands = [(input, batch + "i"), (weight, "oi"[-weight.ndim :])]
    joined = _contract_operands(wiring, operands, result)
    if weight.is_expert_weight:
        _record_weight_products(wiring, operands, result)
    if weight.ndim == 2 and not weight.dynamic:
        wiring.record_product(
            Product("linear", input, weight, bias, weight.axes[1], weight.axes[0])
        )
        wiring.hint_attribute("in_features", weight.axes[1])
        wiring.hint_attribute("out_features", weight.axes[0])
    return _add_bias(wiring, tuple(joined[letter] for letter in result), bias)


def _multiply_matrices(
    wiring: Wiring,
    a: TracedTensor,
    b: TracedTensor,
    bias: TracedTensor | None = None,
    scaled: bool = False,
) -> Axes:
    """Return the axes of `a @ b + bias`, which is not a dense layer if it is `scaled`."""
    rank = max(a.ndim, b.ndim, 2) - 2
    left = (_BATCH_SUBSCRIPTS[:rank] + "mk")[-a.ndim :]
    right = (_BATCH_SUBSCRIPTS[:rank] + "kn")[-b.ndim :] if b.ndim > 1 else "k"
    result = _BATCH_SUBSCRIPTS[:rank] + "m" * (a.ndim > 1) + "n" * (b.ndim > 1)
    operands = [(a, left), (b, right)]
    joined = _contract_operands(wiring, operands, result)
    is_dense = not scaled and a.ndim > 1 and (bias is None or (bias.ndim == 1 and not bias.dynamic))
    if b.ndim == 2 and is_weight(b) and not is_weight(a) and is_dense:
        wiring.record_product(Product("matmul", a, b, bias, b.axes[0], b.axes[1]))
        wiring.hint_attribute("nx|in_features", b.axes[0])
        wiring.hint_attribute("nf|out_features", b.axes[1])
    else:
        _record_weight_products(wiring, operands, result)
    return _add_bias(wiring, tuple(joined[letter] for letter in result), bias)


@register_operations("matmul linalg_matmul mm bmm mv dot vdot")
def propagate_matmul(wiring: Wiring, *args: Any, **kwargs: Any) -> Axes:
    return _multiply_matrices(wiring, wiring.step.inputs[0], wiring.step.inputs[1])


@register_operations("addmm baddbmm")
def propagate_addmm(
    wiring: Wiring, *args: Any, alpha: float = 1, beta: float = 1, **kwargs: Any
) -> Axes:
    bias, first, second = wiring.step.inputs
    return _multiply_matrices(wiring, first, second, bias, scaled=alpha != 1 or beta != 1)


@register_operations("grouped_mm _grouped_mm transformers::grouped_mm_fallback")
def propagate_grouped_matmul(
    wiring: Wiring,
    input: TracedTensor,
    weight: TracedTensor,
    offs: TracedTensor | None = None,
    bias: TracedTensor | None = None,
    **_: Any,
) -> Axes:
    """Each group of rows of `input` is multiplied by one matrix of the stack `weight`."""
    if weight.ndim != 3 or bias is not None:
        raise UnsupportedError
    _align_expert_axes(wiring, weight)
    if offs is None:
        return _multiply_matrices(wiring, input, weight)
    rows, columns = input.axes
    wiring.pin(rows, weight.axes[0], *offs.axes, why="selects experts by index")
    contracted = wiring.join(columns, weight.axes[1])
    wiring.mixes("sum")
    wiring.record_macs((*input.shape, weight.shape[2]), (contracted, weight.axes[2]))
    if is_weight(weight):
        wiring.record_product(Product(None, input, weight, None, weight.axes[1], weight.axes[2]))
    return (None, weight.axes[2])


@register_operations("einsum")
def propagate_einsum(wiring: Wiring, equation: str, *_: Any) -> Axes:
    if not isinstance(equation, str):
        raise UnsupportedError
    sources, arrow, result = equation.replace(" ", "").partition("->")
    operands = []
    for value, letters in zip(wiring.step.inputs, sources.split(","), strict=True):
        ellipsis_rank = value.ndim - len(letters.replace("...", ""))
        operands.append(
            (
                value,
                letters.replace("...", _BATCH_SUBSCRIPTS[len(_BATCH_SUBSCRIPTS) - ellipsis_rank :]),
            )
        )
    if not arrow:
        result = "..." + "".join(
            subscript for subscript in sorted(string.ascii_letters) if sources.count(subscript) == 1
        )
    ellipsis_rank = wiring.output.ndim - len(result.replace("...", ""))
    result = result.replace("...", _BATCH_SUBSCRIPTS[len(_BATCH_SUBSCRIPTS) - ellipsis_rank :])
    return _contract_subscripts(wiring, operands, result)


@register_operations("tensordot")
def propagate_tensordot(
    wiring: Wiring, a: TracedTensor, b: TracedTensor, dims: Any = 2, **kwargs: Any
) -> Axes:
    pairs = (range(-dims, 0), range(dims)) if isinstance(dims, int) else dims
    left, right = list(_BATCH_SUBSCRIPTS[: a.ndim]), list(string.ascii_letters[: b.ndim])
    for left_dim, right_dim in zip(*pairs, strict=True):
        right[right_dim] = left[left_dim]
    result = "".join(letter for letter in left + right if (left + right).count(letter) == 1)
    return _contract_subscripts(wiring, [(a, "".join(left)), (b, "".join(right))], result)


@register_operations("bilinear")
def propagate_bilinear(
    wiring: Wiring,
    a: TracedTensor,
    b: TracedTensor,
    weight: TracedTensor,
    bias: TracedTensor | None = None,
) -> Axes:
    batch = _BATCH_SUBSCRIPTS[: a.ndim - 1]
    operands = [(a, batch + "i"), (b, batch + "j"), (weight, "oij")]
    joined = _contract_operands(wiring, operands, batch + "o")
    _record_weight_products(wiring, operands, batch + "o")
    for name, letter in (("in1_features", "i"), ("in2_features", "j"), ("out_features", "o")):
        wiring.hint_attribute(name, joined[letter])
    return _add_bias(wiring, tuple(joined[letter] for letter in batch + "o"), bias)


@register_operations("embedding embedding_bag")
def propagate_embedding(
    wiring: Wiring, *args: Any, max_norm: float | None = None, **kwargs: Any
) -> Axes:
    ids, table = sorted(wiring.step.inputs[:2], key=lambda value: value.dtype.is_floating_point)
    others = (axis for value in wiring.step.inputs[2:] for axis in value.axes)
    wiring.pin(table.axes[0], *ids.axes, *others, why="picks its rows by index")
    if max_norm is not None:
        wiring.pin(table.axes[1], why="limits the norm of whole rows")
    if not table.dynamic:
        wiring.record_product(Product(None, ids, table, None, None, table.axes[1]))
        wiring.hint_attribute("embedding_dim", table.axes[1])
    return (*[None] * (wiring.output.ndim - 1), table.axes[1])
