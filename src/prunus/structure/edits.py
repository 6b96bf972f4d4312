"""The structural edits to a model, which pruning and loading share."""

import copy
from collections import OrderedDict
from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from prunus.errors import PrunusError, summarize_error
from prunus.structure.wrappers import Wrapper, set_wrappers

Shape = tuple[int, ...]
SizeValue = int | tuple[int, ...]

_EDITS_ATTRIBUTE = "_prunus_edits"
_UNIFORM_ATTRIBUTE = "_prunus_uniform"


@dataclass(frozen=True)
class DropSpec:
    """The output of a dropped module: its input or zeros, first in a tuple if `outputs` is set.

    The tuple's other items are None, or the arguments whose indices or keywords are `forwarded`.
    """

    gives: Literal["input", "zeros"]
    outputs: int | None = None
    forwarded: tuple[int | str | None, ...] = ()  # only in layers that are removed before saving


class FactoredLinear(nn.Sequential):
    """A low-rank linear layer, with the read-only attributes of the `nn.Linear` it replaces."""

    down: nn.Linear
    up: nn.Linear

    @property
    def weight(self) -> Tensor:
        return self.up.weight @ self.down.weight

    @property
    def bias(self) -> Tensor | None:
        return self.up.bias

    @property
    def in_features(self) -> int:
        return self.down.in_features

    @property
    def out_features(self) -> int:
        return self.up.out_features


@dataclass(frozen=True)
class FactorSpec:
    """The sizes of two linear layers that replace one whose weight had the shape `fresh`."""

    fresh: Shape
    inputs: int
    rank: int
    outputs: int
    bias: bool

    def build_module(self, like: Tensor) -> nn.Sequential:
        """Return an uninitialized factored layer with the device and dtype of `like`."""
        linear = partial(nn.utils.skip_init, nn.Linear, device=like.device, dtype=like.dtype)
        down = linear(self.inputs, self.rank, bias=False)
        up = linear(self.rank, self.outputs, bias=self.bias)
        return FactoredLinear(OrderedDict(down=down, up=up)).requires_grad_(like.requires_grad)


@dataclass(frozen=True)
class Edits:
    """The differences from a new instance of the model's class, as (original, current) pairs.

    Factors are applied first and separately, so the other edits may refer to their submodules.
    """

    shapes: dict[str, tuple[Shape, Shape]] = field(default_factory=dict)
    attributes: dict[str, tuple[SizeValue, SizeValue]] = field(default_factory=dict)
    biases: dict[str, int] = field(default_factory=dict)  # module -> length of its added bias
    drops: dict[str, DropSpec] = field(default_factory=dict)
    factors: dict[str, FactorSpec] = field(default_factory=dict)
    wrappers: tuple[Wrapper, ...] = ()  # A later one replaces one of the same type and module.

    def compose_with(self, later: "Edits") -> "Edits":
        """Return the composition of these edits followed by `later`."""
        drops = self.drops | later.drops
        replaced = drops | later.factors

        def compose_pairs(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
            pairs = first | {
                key: (first.get(key, pair)[0], pair[1]) for key, pair in second.items()
            }
            return {
                key: pair for key, pair in pairs.items() if not is_inside_modules(key, replaced)
            }

        shapes = compose_pairs(self.shapes, later.shapes)
        biases = {
            module_name: n
            for module_name, n in (self.biases | later.biases).items()
            if not is_inside_modules(f"{module_name}.", replaced)
        }
        for module in biases:
            if resized := shapes.pop(qualify_name(module, "bias"), None):
                biases[module] = resized[1][0]
        outermost = {
            name: drop for name, drop in drops.items() if not is_inside_modules(name, drops)
        }
        factors = self.factors | {
            module_name: replace(
                factor, fresh=self.shapes.get(f"{module_name}.weight", [factor.fresh])[0]
            )
            for module_name, factor in later.factors.items()
        }
        factors = {
            module_name: factor
            for module_name, factor in factors.items()
            if not is_inside_modules(f"{module_name}.", drops)
        }
        wrappers = {
            (wrapper.edit, wrapper.module): wrapper
            for wrapper in (*self.wrappers, *later.wrappers)
            if not is_inside_modules(wrapper.module, drops)
        }
        attributes = compose_pairs(self.attributes, later.attributes)
        return Edits(shapes, attributes, biases, outermost, factors, tuple(wrappers.values()))


class Dropped(nn.Module):
    """Replaces a residual block or sublayer that was removed."""

    def __init__(self, drop: DropSpec) -> None:
        super().__init__()
        self.drop = drop

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        y = x if self.drop.gives == "input" else torch.zeros_like(x)
        if self.drop.outputs is None:
            return y
        arguments: dict[Any, Any] = dict(enumerate(args)) | kwargs
        return y, *map(arguments.get, self.drop.forwarded or [None] * (self.drop.outputs - 1))

    def extra_repr(self) -> str:
        return f"gives={self.drop.gives}"


def qualify_name(module: str, name: str) -> str:
    """Return the dotted path of `name` in `module`, which is "" for the root."""
    return f"{module}.{name}" if module else name


def is_inside_modules(name: str, modules: Container[str]) -> bool:
    """Return whether the dotted `name` is a descendant of one of `modules`."""
    return any(name[:end] in modules for end, char in enumerate(name) if char == ".")


def get_named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and buffers of `model`, with a tied tensor under each of its names."""
    parameters = model.named_parameters(remove_duplicate=False)
    return dict([*parameters, *model.named_buffers(remove_duplicate=False)])


def copy_model(model: nn.Module, *, share_weights: bool = False) -> nn.Module:
    """Return a deep copy of `model`, whose parameters share storage with it if `share_weights`."""
    memo: dict[int, Any] = {}
    for module in model.modules():
        # Hooks such as weight_norm cache non-leaf tensors, which deepcopy rejects.
        cached = (t for t in vars(module).values() if isinstance(t, Tensor) and not t.is_leaf)
        memo |= {id(t): t.detach() for t in cached}
    if share_weights:
        memo |= {id(p): nn.Parameter(p.data, p.requires_grad) for p in model.parameters()}
    try:
        return copy.deepcopy(model, memo)
    except (TypeError, RuntimeError) as error:
        raise PrunusError(
            f"prunus needs a copy of the model, and copy.deepcopy failed: {summarize_error(error)}"
        ) from error


def get_edits(model: nn.Module) -> Edits:
    """Return the composition of all edits applied to `model`."""
    return vars(model).get(_EDITS_ATTRIBUTE, Edits())


def is_uniform(model: nn.Module) -> bool:
    """Return whether `model` must be saved as a transformers checkpoint, with dense weights."""
    return vars(model).get(_UNIFORM_ATTRIBUTE, False)


def set_uniform(model: nn.Module, value: bool) -> None:
    """Set the value of `is_uniform` for `model` and its future copies."""
    vars(model)[_UNIFORM_ATTRIBUTE] = value


def copy_annotations(source: nn.Module, target: nn.Module) -> None:
    """Copy to `target` the attributes that prunus set on `source`, except its edits."""
    names = (name for name in vars(source) if name.startswith("_prunus_"))
    vars(target).update({name: vars(source)[name] for name in names if name != _EDITS_ATTRIBUTE})


def apply_edits(model: nn.Module, edits: Edits, values: Mapping[str, Tensor] | None = None) -> None:
    """Apply `edits` to `model` in place, filling resized tensors from `values` or with zeros."""
    state = get_named_tensors(model)
    for name, (_, shape) in edits.shapes.items():
        tensor = state[name]
        # Replacing only the storage preserves weight tying.
        tensor.data = values[name] if values else tensor.new_zeros(shape)
        tensor.grad = None
    for path, (_, value) in edits.attributes.items():
        module_name, _, name = path.rpartition(".")
        module = model.get_submodule(module_name)
        original = getattr(module, name)
        setattr(module, name, list(value) if isinstance(original, list) else value)  # type: ignore[arg-type]
    for module_name, length in edits.biases.items():
        module = model.get_submodule(module_name)
        weight = module.get_parameter("weight")
        module.bias = nn.Parameter(weight.new_zeros(length), weight.requires_grad)
    for name, drop in edits.drops.items():
        dropped = Dropped(drop).train(model.training)
        # A parent may select a layer's arguments by a string, such as its `attention_type`.
        attributes = vars(model.get_submodule(name)).items()
        vars(dropped).update({k: v for k, v in attributes if type(v) is str and k[0] != "_"})
        model.set_submodule(name, dropped)
    for name, factor in edits.factors.items():
        model.set_submodule(
            name, factor.build_module(state[f"{name}.weight"]).train(model.training)
        )
    vars(model)[_EDITS_ATTRIBUTE] = get_edits(model).compose_with(edits)
    # A module that was dropped or factored passes its wrappers to its replacement.
    wrappers = get_edits(model).wrappers
    for name in {wrapper.module for wrapper in wrappers}:
        set_wrappers(model.get_submodule(name), tuple(w for w in wrappers if w.module == name))


def create_edited_copy(model: nn.Module, edits: Edits, *, share_weights: bool = False) -> nn.Module:
    """Return a copy of `model` with `edits` applied, which shares storage if `share_weights`."""
    edited = copy_model(model, share_weights=share_weights)
    apply_edits(edited, edits)
    return edited
