"""Conditions on input shapes: read from torch.export, evaluated, and enforced in an ONNX graph.

A constraint is a SymPy condition whose symbols are named after the dynamic input axes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, cast

import numpy as np
import sympy
from torch import SymInt

from prunus.runtimes.graph_editor import GraphEditor, import_ir

# The runtimes quote this node name in the error for a rejected input.
GUARD_NAME = "unsupported_input_shape"

# By SymPy class name: the NumPy function, and the ONNX operator on int64 if there is one.
_OPERATORS: dict[str, tuple[Any, str | None]] = {
    "Add": (np.add, "Add"),
    "Mul": (np.multiply, "Mul"),
    "Pow": (np.power, "Pow"),
    "PowByNatural": (np.power, "Pow"),
    "Mod": (np.mod, "Mod"),
    "PythonMod": (np.mod, "Mod"),
    "FloorDiv": (np.floor_divide, "Div"),
    "CleanDiv": (np.floor_divide, "Div"),
    "Max": (np.maximum, "Max"),
    "Min": (np.minimum, "Min"),
    "Equality": (np.equal, "Equal"),
    "Unequality": (np.not_equal, "Equal"),
    "LessThan": (np.less_equal, "LessOrEqual"),
    "StrictLessThan": (np.less, "Less"),
    "GreaterThan": (np.greater_equal, "GreaterOrEqual"),
    "StrictGreaterThan": (np.greater, "Greater"),
    "And": (np.logical_and, "And"),
    "Or": (np.logical_or, "Or"),
    "Not": (np.logical_not, "Not"),
    "IntTrueDiv": (np.divide, None),
    "FloatTrueDiv": (np.divide, None),
    "ToFloat": (np.positive, None),
    "TruncToInt": (np.trunc, None),
    "FloorToInt": (np.floor, None),
    "CeilToInt": (np.ceil, None),
}


@dataclass(frozen=True)
class DynamicAxis:
    """Axis `index` of input `input_name`. Axes with one symbolic size share a `label`."""

    input_name: str
    index: int
    traced_size: int
    label: str


def read_constraints(
    shapes: Mapping[str, Sequence[Any]], sample_axis: int
) -> tuple[dict[sympy.Symbol, DynamicAxis], list[Any]]:
    """Return the dynamic axes of the symbolic input `shapes`, and the conditions of their trace.

    The `sample_axis` of the first input is named "batch".
    """
    axes: dict[sympy.Symbol, DynamicAxis] = {}
    symbols: dict[Any, sympy.Symbol] = {}
    constraints, shape_env = [], None
    for position, (name, shape) in enumerate(shapes.items()):
        for index, size in enumerate(shape):
            if not isinstance(size, SymInt) or size.node.expr.is_number:
                continue
            expression, shape_env = size.node.expr, size.node.shape_env
            label = f"{name}_axis{index}"
            if position == 0 and index == sample_axis:
                label = "batch"
            elif position == 0 and index <= 1 and len(shape) <= 3:
                label = "sequence"
            symbol = sympy.Symbol(label, integer=True)
            first = symbols.setdefault(expression, symbol)
            axes[symbol] = DynamicAxis(name, index, cast(int, size.node.hint), first.name)
            # torch.export assumes that a dynamic size is not 1, without recording a guard.
            constraints.append(sympy.Ne(symbol, 1) if first is symbol else sympy.Eq(symbol, first))
    if shape_env is None:
        return {}, []

    guards = [guard.expr for guard in shape_env.guards]
    guards += [check.expr for check in shape_env.deferred_runtime_asserts.get(None, ())]
    guards = [guard.xreplace(shape_env.replacements) for guard in guards]
    substitutions = {key: symbol for key, symbol in symbols.items() if key.is_Symbol}
    for expression, symbol in symbols.items():
        if not expression.is_Symbol:  # a derived size, such as 4 * s0
            guards.append(sympy.Eq(symbol, expression))
            for root in expression.free_symbols - substitutions.keys():
                substitutions[root] = _invert_size(expression, root, symbol)
    for root in substitutions:
        bounds = shape_env.var_to_range[root]
        guards += [sympy.Ge(root, bounds.lower)] if bounds.lower.is_Integer else []
        guards += [sympy.Le(root, bounds.upper)] if bounds.upper.is_Integer else []
    for guard in guards:
        constraint = guard.xreplace(substitutions) if guard.free_symbols else guard
        if constraint.free_symbols and constraint.free_symbols <= axes.keys():
            is_known = _uses_only(constraint, set(_OPERATORS))
            constraints += [constraint] if is_known else fix_axes(constraint.free_symbols, axes)
    return axes, list(dict.fromkeys(constraints))


def _invert_size(expression: Any, root: Any, symbol: Any) -> Any:
    """Return `root` in terms of `symbol`, which equals the linear `expression`."""
    offset, factor = expression.subs(root, 0), expression.coeff(root)
    return sympy.Function("FloorDiv")(symbol - offset, factor)


def _uses_only(constraint: Any, operator_names: set[str]) -> bool:
    terms = sympy.preorder_traversal(constraint)
    return all(term.is_Atom or type(term).__name__ in operator_names for term in terms)


def fix_axes(symbols: Any, axes: Mapping[sympy.Symbol, DynamicAxis]) -> list[Any]:
    """Return constraints that fix each of `symbols` at its traced size."""
    return [sympy.Eq(symbol, axes[symbol].traced_size) for symbol in axes if symbol in symbols]


def can_enforce(constraint: Any) -> bool:
    """Return whether `constraint` can be computed with ONNX's integer operators."""
    names = {name for name, (_, op_type) in _OPERATORS.items() if op_type}
    is_integral = all(number.is_Integer for number in constraint.atoms(sympy.Number))
    return is_integral and _uses_only(constraint, names)


def evaluate_constraint(expression: Any, sizes: Mapping[sympy.Symbol, Any]) -> Any:
    """Return the value of `expression` at `sizes`, which are numbers or arrays."""
    if expression.is_Atom:
        return np.asarray(sizes[expression] if expression.is_Symbol else float(expression), float)
    function, _ = _OPERATORS[type(expression).__name__]
    operands = [evaluate_constraint(argument, sizes) for argument in expression.args]
    with np.errstate(all="ignore"):
        return function(*operands) if len(operands) == 1 else reduce(function, operands)


def format_constraint(constraint: Any) -> str:
    """Return `constraint` as text, such as "batch <= 16"."""
    if not constraint.is_Relational:
        return str(constraint)
    constraint = constraint.reversed if constraint.lhs.is_number else constraint
    return f"{constraint.lhs} {constraint.rel_op} {constraint.rhs}"


def _is_read_by_value(value: Any) -> bool:
    """Return whether `value` has an axis and a consumer that needs more than its shape."""
    return len(value.shape) > 0 and any(node.op_type != "Shape" for node in value.consumers())


def enforce_constraints(
    graph: Any, axes: Mapping[sympy.Symbol, DynamicAxis], constraints: Sequence[Any]
) -> None:
    """Make `graph` fail on an input that violates any of `constraints`.

    ONNX has no assertion, so a violation becomes an out-of-range ScatterND index. One input is
    expanded by a factor of 1 that depends on the result, so the check cannot be optimized away.
    """
    inputs = {value.name: value for value in graph.inputs}
    gated = max(inputs.values(), key=_is_read_by_value)
    uses, editor = list(gated.uses()), GraphEditor(graph[0], GUARD_NAME)

    def add_size(value: Any, index: int) -> Any:
        return editor.add_node("Shape", value, start=index, end=index + 1)

    def add_expression(expression: Any) -> Any:
        if expression.is_Symbol:
            return add_size(inputs[axes[expression].input_name], axes[expression].index)
        if expression.is_Atom:
            return np.array([int(expression)], np.int64)
        name, operands = type(expression).__name__, list(map(add_expression, expression.args))
        op_type = str(_OPERATORS[name][1])
        if op_type == "Not":
            return editor.add_node("Not", *operands)
        if op_type == "Div":  # Div truncates, so the dividend is first rounded down
            operands[0] = editor.add_node("Sub", operands[0], editor.add_node("Mod", *operands))
        result = reduce(lambda a, b: editor.add_node(op_type, a, b), operands)
        return editor.add_node("Not", result) if name == "Unequality" else result

    is_valid = reduce(lambda a, b: editor.add_node("And", a, b), map(add_expression, constraints))
    violation = editor.add_node("Not", is_valid)
    violation = editor.add_node("Cast", violation, to=import_ir().DataType.INT64)
    indices = editor.add_node("Unsqueeze", violation, np.zeros(1, np.int64))
    zero = editor.add_node("ScatterND", np.zeros(1, np.int64), indices, violation)
    ones = editor.add_node("Add", zero, np.ones(1, np.int64))
    checked = editor.add_node("Expand", gated, ones)
    checked.type, checked.shape = gated.type, gated.shape
    for node, index in uses:
        node.replace_input_with(index, checked)
