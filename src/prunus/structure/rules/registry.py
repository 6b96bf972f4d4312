"""The registry of rules by operation name, and helpers that parse call arguments."""

from collections.abc import Callable
from typing import Any, TypeAlias

from prunus.structure.trace import Axes

# Called as rule(wiring, *args, **kwargs) with a TracedTensor for each tensor. It returns the
# axes of every output, or a list with the axes of each.
Rule: TypeAlias = Callable[..., Axes | list[Axes]]

RULES: dict[str, Rule] = {}


class UnsupportedError(Exception):
    """The rule does not cover this use of its operation."""


def register_operations(names: str) -> Callable[[Rule], Rule]:
    """Return a decorator that registers a rule for the space-separated operation `names`."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def parse_integers(arguments: tuple[Any, ...], keywords: dict[str, Any], *names: str) -> list[Any]:
    """Return the integers passed as `f(2, 3)`, `f((2, 3))` or under a keyword in `names`."""
    values = next((keywords[name] for name in names if name in keywords), None)
    if values is None:
        values = arguments[0] if isinstance(arguments[0], list | tuple) else arguments
    return list(values) if isinstance(values, list | tuple) else [values]


def normalize_dims(dim: Any, rank: int) -> list[int]:
    """Return `dim` as non-negative dimensions of a tensor of `rank`, where None means all."""
    dims = [dim] if isinstance(dim, int) else dim
    return [int(d) % max(rank, 1) for d in dims] if dims else list(range(rank))
