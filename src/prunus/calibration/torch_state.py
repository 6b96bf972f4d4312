"""Save and restore the ambient torch state, which all greenlets of a thread share.

A greenlet that is suspended inside `torch.autocast`, `torch.inference_mode` or a similar context
would otherwise leave that context active for the other greenlets.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import overrides
from torch._C import _autograd
from torch.backends import cuda
from torch.utils import _device, _python_dispatch


class _Accessor(NamedTuple):
    """The getter and the setter of one piece of state."""

    get_value: Callable[[], Any]
    set_value: Callable[[Any], object]


def _create_stack_accessor(
    get_stack: Callable[[], list[Any]], pop: Callable[[], object], push: Callable[[Any], object]
) -> _Accessor:
    def set_stack(items: list[Any]) -> None:
        for _ in get_stack():
            pop()
        for item in items:
            push(item)

    return _Accessor(get_stack, set_stack)


def _get_saved_tensor_hooks() -> list[Any]:
    """Return the stack of (pack, unpack) hooks, outermost first. Torch exposes only its top."""
    stack: list[Any] = []
    while hooks := _autograd._top_saved_tensors_default_hooks(True):
        stack.insert(0, hooks)
        _autograd._pop_saved_tensors_default_hooks()
    for hooks in stack:
        _autograd._push_saved_tensors_default_hooks(*hooks)
    return stack


# The mode stacks come first, because an active mode intercepts some of the later setters.
_ACCESSORS = (
    _create_stack_accessor(
        overrides._get_current_function_mode_stack, overrides._pop_mode, overrides._push_mode
    ),
    _create_stack_accessor(
        _python_dispatch._get_current_dispatch_mode_stack,
        _python_dispatch._pop_mode,
        _python_dispatch._push_mode,
    ),
    _create_stack_accessor(
        _get_saved_tensor_hooks,
        _autograd._pop_saved_tensors_default_hooks,
        lambda hooks: _autograd._push_saved_tensors_default_hooks(*hooks),
    ),
    _Accessor(lambda: _device.CURRENT_DEVICE, partial(setattr, _device, "CURRENT_DEVICE")),
    _Accessor(torch.get_default_dtype, torch.set_default_dtype),
    _Accessor(torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),
    *(
        _Accessor(
            partial(torch.get_autocast_dtype, device), partial(torch.set_autocast_dtype, device)
        )
        for device in ("cpu", "cuda", "mps", "xpu")
    ),
    _Accessor(torch._C._get_cudnn_enabled, torch._C._set_cudnn_enabled),
    _Accessor(cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
    _Accessor(cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
    _Accessor(cuda.math_sdp_enabled, cuda.enable_math_sdp),
    _Accessor(cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
)


@contextmanager
def preserve_torch_state() -> Iterator[None]:
    """Restore the torch state on exit, even if the block leaves contexts open or closes others."""
    values = [accessor.get_value() for accessor in _ACCESSORS]
    grad_enabled = torch.is_grad_enabled()
    try:
        # On exit this guard restores inference mode, grad mode and the dispatch keys, which
        # determine where autocast is enabled. On entry it overwrites grad mode.
        with torch.inference_mode(torch.is_inference_mode_enabled()):
            torch.set_grad_enabled(grad_enabled)
            yield
    finally:
        for accessor, value in zip(_ACCESSORS, values, strict=True):
            if accessor.get_value() != value:
                accessor.set_value(value)
        torch.clear_autocast_cache()  # The block may have changed a weight with a cached cast.
