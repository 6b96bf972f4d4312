"""Rules that describe how each torch operation couples the axes of its inputs and outputs."""

from typing import Any, Literal

from prunus.errors import PrunusError
from prunus.structure.calls import get_raw_op_name, normalize_op_name
from prunus.structure.rules import (  # noqa: F401 (importing them registers their rules)
    attention,
    convolution,
    indexing,
    joining,
    pointwise,
    products,
    recurrent,
    reductions,
    reshaping,
)
from prunus.structure.rules.registry import RULES, Rule


def register_rule(op: Any, rule: Rule | Literal["elementwise"]) -> None:
    """Register `rule` for the operation `op`, so that axes can be pruned through it.

    `op` is the callable, or its name as `inspect` prints it. `rule` is "elementwise", or a function
    `rule(wiring, *args, **kwargs)` that returns the output's axes as a tuple. It receives the
    call's arguments, with each tensor replaced by an object that has `.shape` and `.axes`.
    """
    if rule != "elementwise" and not callable(rule):
        raise PrunusError(f'rule must be a function or "elementwise"; got {rule!r}.')
    name = op if isinstance(op, str) else normalize_op_name(get_raw_op_name(op))
    RULES[name] = rule if callable(rule) else pointwise.propagate_elementwise


def find_rule(name: str) -> Rule | None:
    """Return the rule for the operation `name`, or None if it has none."""
    return RULES.get(name) or (
        pointwise.propagate_elementwise if pointwise.has_pointwise_tag(name) else None
    )
