"""Find the axes described by integer attributes that no traced run reads."""

import ast
import inspect
import re
import textwrap
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from functools import cache

import numpy as np
from torch import nn

from prunus.structure.edits import qualify_name
from prunus.structure.equations import Equation
from prunus.structure.groups import Indices
from prunus.structure.sizes import Attribute, LabelCount, Term, iter_leaves
from prunus.structure.trace import PinCause, Trace, TracedTensor

_WIDTH_NAME = re.compile(
    r"(^|_)(dims?|widths?|channels?|chs|features|planes|units|hidden|heads|n_?head|num_head|c\d?|d_model)($|_)"
    r"|(hidden|intermediate|embed|embedding|split|head|inner|ffn)_sizes?$"
)
_SPLIT_CALLS = {"split", "split_with_sizes"}
_SHAPE_CALLS = {
    *("view", "reshape", "unflatten", "narrow", "expand", "tensor_split"),
    *("zeros", "ones", "empty", "full", "new_zeros", "new_ones", "new_empty", "new_full"),
}
_SETUP_METHOD = re.compile("init|reset|repr")


def list_integer_attributes(name: str, module: nn.Module) -> Iterator[tuple[str, Attribute]]:
    """Yield each integer attribute of `module`, or item of a sequence of integers, with its key."""
    for key, value in list(vars(module).items()):
        if type(value) is int:
            yield key, Attribute(qualify_name(name, key), None, value)
        elif type(value) in (tuple, list) and all(type(item) is int for item in value):
            for index, item in enumerate(value):
                yield key, Attribute(qualify_name(name, key), index, item)


@cache
def _find_size_uses(module_class: type) -> dict[str, bool]:
    """Map each attribute that `module_class` uses as a size to whether it is evidently a width."""
    if module_class.__module__.partition(".")[0] in ("torch", "builtins"):
        return {}
    uses: dict[str, bool] = {}
    for name, method in vars(module_class).items():
        if not inspect.isfunction(method) or _SETUP_METHOD.search(name):
            continue
        try:
            tree = ast.parse(textwrap.dedent(inspect.getsource(method)))
        except (OSError, SyntaxError):  # the source is unavailable, as in an interactive session
            continue
        for node in ast.walk(tree):
            call = getattr(node.func, "attr", "") if isinstance(node, ast.Call) else ""
            if isinstance(node, ast.Call) and call in _SPLIT_CALLS | _SHAPE_CALLS:
                expressions: list[ast.AST] = [*node.args, *node.keywords]
            elif isinstance(node, ast.Slice):
                expressions = [node]
            elif isinstance(node, ast.Assign):
                expressions = [node.value]
            else:
                continue
            for part in (part for expression in expressions for part in ast.walk(expression)):
                if isinstance(part, ast.Attribute) and getattr(part.value, "id", "") == "self":
                    is_width = call in _SPLIT_CALLS or bool(_WIDTH_NAME.search(part.attr))
                    if is_width or not isinstance(node, ast.Assign):
                        uses[part.attr] = uses.get(part.attr, False) or is_width
    return uses


def _select_axes(values: Sequence[TracedTensor], length: int) -> list[Indices]:
    axes = (axis for value in values for axis in value.axes if axis is not None)
    return list({id(axis): axis for axis in axes if len(axis) == length}.values())


class UntracedAttributes:
    """The integer attributes of `model` that occur in neither `equations` nor `hints`."""

    def __init__(
        self,
        model: nn.Module,
        traces: Sequence[Trace],
        state: Mapping[str, TracedTensor],
        equations: Sequence[Equation],
        hints: Container[Attribute],
    ) -> None:
        terms = (term for equation in equations for term in equation[:2])
        traced = {
            leaf for term in terms for leaf in iter_leaves(term) if isinstance(leaf, Attribute)
        }
        self._attributes = [
            (name, module, key, attribute)
            for name, module in model.named_modules()
            for key, attribute in list_integer_attributes(name, module)
            if attribute.value > 1 and attribute not in traced and attribute not in hints
        ]
        self._state = state
        self._own_outputs: dict[str, list[TracedTensor]] = defaultdict(list)
        self._visible_values: dict[str | None, list[TracedTensor]] = defaultdict(list)
        for trace in traces:
            for step in trace.steps:
                self._own_outputs[step.module] += step.outputs
                self._visible_values[step.module] += [*step.inputs, *step.outputs]
            for call in trace.calls:
                self._visible_values[call.caller] += [*call.inputs, *call.outputs]

    def build_equations(self) -> Iterator[Equation]:
        """Yield equations that keep valid the sizes used by code that did not run.

        An attribute that is evidently a width follows the axes of its length. For any other size,
        the equality may be a coincidence, so those axes keep their length.
        """
        for name, module, key, attribute in self._attributes:
            uses = [u[key] for base in type(module).__mro__ if key in (u := _find_size_uses(base))]
            if not uses:
                continue
            axes = _select_axes(self._own_outputs[name], attribute.value) or _select_axes(
                self._visible_values[name], attribute.value
            )
            cause = PinCause(f"code that no traced run executed uses `{attribute.path}` as a size")
            for axis in axes:
                yield Equation(attribute if any(uses) else attribute.value, LabelCount(axis), cause)

    def infer_definitions(self, roots: Indices) -> dict[Attribute, Term]:
        """Return the axis of each attribute that is named like a width and matches only one.

        `roots` maps each label to its connected component.
        """
        definitions: dict[Attribute, Term] = {}
        for name, _, key, attribute in self._attributes:
            if not _WIDTH_NAME.search(key):
                continue
            prefix = qualify_name(name, "")
            tensors = [value for path, value in self._state.items() if path.startswith(prefix)]
            axes = _select_axes([*self._visible_values[name], *tensors], attribute.value)
            if len({np.sort(roots[axis]).tobytes() for axis in axes}) == 1:
                definitions[attribute] = LabelCount(axes[0])
        return definitions
