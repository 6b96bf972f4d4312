"""Symbolic integers that record the expression that computed them.

During tracing, tensor shapes and integer attributes are `SymbolicSize` objects. An argument such as
`c // self.num_heads` is then a formula, which is distinguishable from a literal.
"""

import operator
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeAlias

from prunus.structure.groups import Indices

# A longer formula, such as a running total in a loop, is treated as a literal.
_MAX_FORMULA_LENGTH = 100


@dataclass(frozen=True)
class Attribute:
    """An integer attribute of a module, or item `index` of a sequence of them."""

    path: str
    index: int | None
    value: int


@dataclass(frozen=True, eq=False)
class AxisLength:
    """The length of one axis of a traced tensor."""

    tensor: Any
    dim: int


@dataclass(frozen=True, eq=False)
class LabelCount:
    """The number of `labels` that remain after pruning."""

    labels: Indices


@dataclass(frozen=True, eq=False)
class Formula:
    """The binary operation `left <sign> right`."""

    sign: str
    left: "Term"
    right: "Term"


Term: TypeAlias = int | Attribute | AxisLength | LabelCount | Formula

OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
}

# Called with (left, right, reason) when the traced code requires two terms to stay equal.
assumption_listener: ContextVar[Callable[[Term, Term, str], None] | None] = ContextVar(
    "on_assumption", default=None
)


def to_plain_int(number: int) -> int:
    """Return `number` as a built-in int, without its symbolic term."""
    return int.__int__(number)


def get_term(number: Any) -> Term:
    """Return the symbolic term of `number`, or `number` itself if it is a literal."""
    return number.term if isinstance(number, SymbolicSize) else number


def iter_leaves(term: Term) -> Iterator[Term]:
    """Yield the operands of `term` that are not formulas."""
    if isinstance(term, Formula):
        yield from iter_leaves(term.left)
        yield from iter_leaves(term.right)
    else:
        yield term


def _record_assumption(left: Term, right: Term, reason: str) -> None:
    if listener := assumption_listener.get():
        listener(left, right, reason)


def _assume_constant(*numbers: Any) -> None:
    """Record that each symbolic size in `numbers` must keep its value."""
    for number in numbers:
        if isinstance(number, SymbolicSize):
            _record_assumption(number.term, to_plain_int(number), "the size is used as a number")


def _build_operator(name: str, sign: str = "", *, swap: bool = False) -> Callable[[Any, Any], Any]:
    """Return the method for the operator `name`, which builds a formula if `sign` is given."""
    compute = getattr(operator, name)

    def method(size: "SymbolicSize", other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        left, right = (other, size) if swap else (size, other)
        a, b = (to_plain_int(n) if isinstance(n, SymbolicSize) else n for n in (left, right))
        result = compute(a, b)
        if name == "mod" and result == 0:
            return result  # a divisibility test; the guarded reshape adds the constraint
        if sign and isinstance(result, int) and not (sign == "/" and a % b):
            length = size.length + getattr(other, "length", 1)
            if length <= _MAX_FORMULA_LENGTH:
                return SymbolicSize(result, Formula(sign, get_term(left), get_term(right)), length)
        _assume_constant(left, right)
        return result

    return method


class SymbolicSize(int):
    """An `int` that carries the term it was computed from."""

    term: Term
    length: int

    def __new__(cls, value: int, term: Term, length: int = 1) -> "SymbolicSize":
        size = super().__new__(cls, value)
        size.term, size.length = term, length
        return size

    __add__, __radd__ = _build_operator("add", "+"), _build_operator("add", "+", swap=True)
    __sub__, __rsub__ = _build_operator("sub", "-"), _build_operator("sub", "-", swap=True)
    __mul__, __rmul__ = _build_operator("mul", "*"), _build_operator("mul", "*", swap=True)
    __floordiv__ = _build_operator("floordiv", "/")
    __rfloordiv__ = _build_operator("floordiv", "/", swap=True)
    __truediv__, __rtruediv__ = _build_operator("truediv"), _build_operator("truediv", swap=True)
    __mod__, __rmod__ = _build_operator("mod"), _build_operator("mod", swap=True)
    __pow__ = _build_operator("pow")  # type: ignore[assignment]
    __hash__ = int.__hash__

    def __neg__(self) -> int:
        return 0 - self

    def __float__(self) -> float:
        _assume_constant(self)
        return float(to_plain_int(self))

    def __eq__(self, other: object) -> bool:
        equal = int.__eq__(self, other)
        if equal is True and isinstance(other, int):
            _record_assumption(self.term, get_term(other), "the size is compared with another")
        return equal

    def __ne__(self, other: object) -> bool:
        equal = self.__eq__(other)
        return equal if equal is NotImplemented else not equal

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return int, (to_plain_int(self),)
