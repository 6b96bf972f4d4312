"""Solve the size equations, so that every size that the model computes is valid after pruning.

Each equation requires two terms to stay equal. In order of preference, it is satisfied by
redefining an attribute, by tying two sets of positions, or by pinning them.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from prunus.structure.groups import Indices
from prunus.structure.labels import Components, Labels
from prunus.structure.sizes import (
    OPERATORS,
    Attribute,
    AxisLength,
    Formula,
    LabelCount,
    Term,
    iter_leaves,
)
from prunus.structure.trace import PinCause

_TOLERANCE = 1e-9


class Equation(NamedTuple):
    """The constraint `left == right`, and the `cause` to report if it pins positions."""

    left: Term
    right: Term
    cause: PinCause


@dataclass
class Definitions:
    """The term that gives each attribute's value after pruning."""

    terms: dict[Attribute, Term]

    def expand(self, term: Term) -> Term:
        """Return `term` expressed in label counts, constants and undefined attributes."""
        if isinstance(term, Formula):
            return Formula(term.sign, self.expand(term.left), self.expand(term.right))
        if isinstance(term, AxisLength):
            labels = term.tensor.axes[term.dim]
            return term.tensor.shape[term.dim] if labels is None else LabelCount(labels)
        if isinstance(term, Attribute) and term in self.terms:
            return self.expand(self.terms[term])
        return term

    def evaluate(self, term: Term, count: Callable[[Indices], int]) -> int:
        """Return the value of `term`, where `count` gives the remaining length of an axis."""
        return round(_evaluate_term(self.expand(term), count))


def _evaluate_term(term: Term, count: Callable[[Indices], int]) -> float:
    if isinstance(term, Formula):
        return OPERATORS[term.sign](
            _evaluate_term(term.left, count), _evaluate_term(term.right, count)
        )
    if isinstance(term, LabelCount):
        return count(term.labels)
    return term.value if isinstance(term, Attribute) else term  # type: ignore[return-value]


def _differentiate_term(term: Term, scale: float = 1.0) -> list[tuple[float, Indices]]:
    """Return `scale` times the derivative of `term` with respect to each label count in it."""
    if isinstance(term, LabelCount):
        return [(scale, term.labels)]
    if not isinstance(term, Formula):
        return []
    a, b = _evaluate_term(term.left, len), _evaluate_term(term.right, len)
    if term.sign == "/":
        left, right = 1 / b, -a / b**2
    else:
        left, right = {"+": (1, 1), "-": (1, -1), "*": (b, a)}[term.sign]
    return _differentiate_term(term.left, scale * left) + _differentiate_term(
        term.right, scale * right
    )


def _compute_component_derivatives(
    term: Term, components: Components
) -> tuple[Indices, NDArray[np.float64]]:
    """Return the prunable `components` that change `term`, by position, and their derivatives."""
    derivatives = _differentiate_term(term)
    if not derivatives:
        return np.zeros(0, np.int64), np.zeros(0)
    labels = np.concatenate([part for _, part in derivatives])
    weights = np.concatenate([np.full(len(part), derivative) for derivative, part in derivatives])
    is_prunable = components.is_prunable[labels]
    roots, first, inverse_indices = np.unique(components.root[labels[is_prunable]], True, True)
    net = np.bincount(inverse_indices, weights[is_prunable], len(roots)).astype(float)
    order = np.argsort(first)
    order = order[np.abs(net[order]) > _TOLERANCE]
    return roots[order], net[order]


def _isolate_attribute(unknown: Attribute, term: Term, target: Term) -> Term:
    """Return the solution of `term == target` for `unknown`, which occurs once in `term`."""
    if not isinstance(term, Formula):
        return target
    inverse = {"+": "-", "-": "+", "*": "/", "/": "*"}[term.sign]
    if unknown in iter_leaves(term.left):
        return _isolate_attribute(unknown, term.left, Formula(inverse, target, term.right))
    if term.sign in "+*":
        return _isolate_attribute(unknown, term.right, Formula(inverse, target, term.left))
    return _isolate_attribute(unknown, term.right, Formula(term.sign, term.left, target))


def _define_attribute(
    residual: Term, definitions: Definitions, labels: Labels, components: Components
) -> bool:
    """Make `residual` zero by defining one of its attributes, and return whether that succeeded."""
    unknowns = [leaf for leaf in iter_leaves(residual) if isinstance(leaf, Attribute)]
    options = []
    for unknown in unknowns:
        if unknowns.count(unknown) == 1:
            try:
                term = _isolate_attribute(unknown, residual, 0)
                roots, derivatives = _compute_component_derivatives(term, components)
            except ZeroDivisionError:
                continue
            options.append((min(1.0, np.abs(derivatives).min(initial=1)), unknown, term, roots))
    if not options:
        return False
    unit_fraction, unknown, term, roots = max(options, key=lambda option: option[0])
    # If one unit changes the attribute by 1/k, units are pruned in blocks of k.
    block_size = round(1 / unit_fraction)
    if len(roots) % block_size:
        return False
    blocks = roots.reshape(block_size, -1)
    labels.tie(blocks, blocks[:1], PinCause(f"`{unknown.path}` must stay an integer"))
    definitions.terms |= {other: other.value for other in unknowns} | {unknown: term}
    return True


def solve_equations(
    equations: list[Equation], labels: Labels, hints: dict[Attribute, Term]
) -> tuple[Definitions, Components]:
    """Tie and pin `labels` until `equations` hold for every selection.

    Returns the attribute definitions and the connected components. `hints` holds default
    definitions for attributes that no equation defines.
    """
    definitions = Definitions({})
    for term_type in (LabelCount, int):
        for left, right, _ in equations:
            for name, other in ((left, right), (right, left)):
                if isinstance(name, Attribute) and name not in definitions.terms:
                    expanded = definitions.expand(other)
                    if isinstance(expanded, term_type):
                        definitions.terms[name] = expanded
        definitions.terms = hints | definitions.terms

    tied: set[int] = set()
    changed = True
    while changed:
        components, changed = labels.find_components(), False
        for index, (left, right, cause) in enumerate(equations):
            residual = definitions.expand(Formula("-", left, right))
            roots, derivatives = _compute_component_derivatives(residual, components)
            if not len(roots):
                continue
            changed = True
            if _define_attribute(residual, definitions, labels, components):
                continue
            positive_roots, negative_roots = roots[derivatives > 0], roots[derivatives < 0]
            if len(positive_roots) and len(negative_roots) and index not in tied:
                tied.add(index)
                common_divisor = math.gcd(len(positive_roots), len(negative_roots))
                blocks = np.concatenate([positive_roots, negative_roots]).reshape(
                    -1, common_divisor
                )
                labels.tie(blocks, blocks[:1], cause)
            else:
                labels.pin(roots, cause)
    return definitions, components
