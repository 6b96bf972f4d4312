"""Edits that change what a module receives or returns, and leave its tensors as they are.

A wrapped module's class is replaced by a subclass whose `forward` runs the wrappers. It has no
hooks, and the names in its state dict do not change.
"""

import copy
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cache, partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from prunus.structure.calls import map_tree
from prunus.structure.sizes import SymbolicSize, to_plain_int
from prunus.structure.token_matching import match_tokens, merge_tokens

_WRAPPERS_ATTRIBUTE = "_prunus_wrappers"
# transformers passes these flags to each block, and then collects values for every token.
_PER_TOKEN_FLAGS = ("output_hidden_states", "output_attentions")


@dataclass(frozen=True)
class Wrapper:
    """A function around the `forward` of the module named `module`. `edit` is its saved tag."""

    edit: ClassVar[str]
    module: str

    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def to_dict(self) -> dict[str, Any]:
        """Return the tag and the fields as plain data."""
        return {"edit": self.edit, **asdict(self)}


@dataclass(frozen=True)
class ResizeInput(Wrapper):
    """Resizes an image of the (height, width) `original` to `size`.

    A longer side shrinks by the same ratio. No side is enlarged, or reduced below `size`.
    """

    edit = "resize_input"
    original: tuple[int, int]
    size: tuple[int, int]

    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        image, lengths = args[0], _get_shape(args[0])[-2:]
        size = [
            torch.sym_max(length * target // original, torch.sym_min(length, target))
            for length, original, target in zip(lengths, self.original, self.size, strict=True)
        ]
        return forward(F.interpolate(image, size, mode="bilinear"), *args[1:], **kwargs)


@dataclass(frozen=True)
class MergeTokens(Wrapper):
    """Halves the tokens that enter a block, apart from the first `protected`.

    That removes `count` of the example's `length` tokens.
    """

    edit = "merge_tokens"
    length: int
    count: int
    protected: int

    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        x = args[0]
        if _get_shape(x)[1] > self.protected + 1:
            x = merge_tokens(x, self.protected, match_tokens(x, self.protected))
        return forward(x, *args[1:], **kwargs)


@dataclass(frozen=True)
class OmitExportMask(Wrapper):
    """Passes no attention mask to a block of merged tokens during `torch.export`.

    Where an eager call has no mask, transformers then builds an empty one of the original length.
    """

    edit = "omit_export_mask"

    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_exporting():
            args, kwargs = map_tree((args, kwargs), Tensor, lambda t: None if t.ndim == 4 else t)
        return forward(*args, **kwargs)


@dataclass(frozen=True)
class FirstTokenLayer(Wrapper):
    """Runs a token-wise module on the first token, and repeats the result for the others."""

    edit = "first_token_layer"

    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if args[0].is_nested:
            return forward(*args, **kwargs)
        first = forward(*map_tree(args, Tensor, _select_first_token), **kwargs)
        return first.expand(-1, args[0].shape[1], -1).contiguous()


@dataclass(frozen=True)
class FirstTokenBlock(Wrapper):
    """Returns only the first token of a block in which a `FirstTokenLayer` skips the others."""

    edit = "first_token_block"

    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        if isinstance(output, tuple):
            return (_select_first_token(output[0]), *output[1:])
        return _select_first_token(output)


WRAPPER_TYPES = {
    kind.edit: kind
    for kind in (ResizeInput, MergeTokens, OmitExportMask, FirstTokenLayer, FirstTokenBlock)
}


def _get_shape(x: Tensor) -> list[Any]:
    """Return the shape of `x`, without the terms that would make a trace record assumptions."""
    return map_tree(list(x.shape), SymbolicSize, to_plain_int)


def _select_first_token(x: Tensor) -> Tensor:
    return x if x.is_nested else x[:, :1].contiguous()


class WrappedModule(nn.Module):
    """A mixin that runs a module's wrappers around the `forward` of `unwrapped_class`."""

    unwrapped_class: type[nn.Module]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        needs_all_tokens = any(kwargs.get(flag) for flag in _PER_TOKEN_FLAGS)
        if needs_all_tokens and FirstTokenBlock in map(type, get_wrappers(self)):
            return _copy_for_all_tokens(self).forward(*args, **kwargs)
        return wrap_forward(self, super().forward)(*args, **kwargs)

    def extra_repr(self) -> str:
        return ", ".join(filter(None, [super().extra_repr(), *map(repr, get_wrappers(self))]))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _create_empty_module, (self.unwrapped_class,), self.__getstate__()


@cache
def _create_wrapped_class(base: type) -> type[WrappedModule]:
    # Libraries select blocks for sharding by the name of their class.
    return type(base.__name__, (WrappedModule, base), {"unwrapped_class": base})


def _create_empty_module(base: type) -> WrappedModule:
    return object.__new__(_create_wrapped_class(base))


def _copy_for_all_tokens(module: nn.Module) -> nn.Module:
    """Return a copy of `module` that shares its tensors and hooks, and skips no token."""
    duplicate = object.__new__(type(module))
    vars(duplicate).update(vars(module), _modules=copy.copy(module._modules))
    for name, child in module.named_children():
        duplicate._modules[name] = _copy_for_all_tokens(child)
    vars(duplicate)[_WRAPPERS_ATTRIBUTE] = tuple(
        w for w in get_wrappers(module) if not isinstance(w, FirstTokenLayer | FirstTokenBlock)
    )
    return duplicate


def get_wrappers(module: nn.Module) -> tuple[Wrapper, ...]:
    """Return the wrappers of `module` itself, innermost first."""
    return getattr(module, _WRAPPERS_ATTRIBUTE, ())


def wrap_forward(module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
    """Return `forward` inside the wrappers of `module`."""
    for wrapper in get_wrappers(module):
        forward = partial(wrapper, forward)
    return forward


def set_wrappers(module: Any, wrappers: tuple[Wrapper, ...]) -> None:
    """Replace the wrappers of `module` in place. Without any, it regains its original class."""
    if wrappers:
        vars(module)[_WRAPPERS_ATTRIBUTE] = wrappers
        if not isinstance(module, WrappedModule):
            module.__class__ = _create_wrapped_class(module.__class__)
    elif vars(module).pop(_WRAPPERS_ATTRIBUTE, None):
        module.__class__ = module.unwrapped_class


def can_wrap(model: nn.Module, name: str) -> bool:
    """Return whether a subclass can change the `forward` of the submodule `name` of `model`."""
    module = model.get_submodule(name)
    alias_count = sum(other is module for _, other in model.named_modules(remove_duplicate=False))
    has_generated_class = isinstance(
        module, torch.jit.ScriptModule | torch.fx.GraphModule
    ) or nn.utils.parametrize.is_parametrized(module)
    has_own_forward = "forward" in vars(module)
    return bool(name) and alias_count == 1 and not has_generated_class and not has_own_forward
