"""Model construction on the meta device, with limits on module count and allocation."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_modules
from torch.overrides import TorchFunctionMode

from prunus.errors import PrunusError

_MAX_MODULES = 50_000
_BASE_ELEMENT_LIMIT = 2**28
# Uninitialized pages are not resident, and the unpruned model may be much larger than the saved.
_EMPTY_DISCOUNT = 16
_TENSOR_FACTORIES = {
    *(torch.empty, torch.zeros, torch.ones, torch.full, torch.eye),
    *(torch.rand, torch.randn, torch.arange, torch.linspace),
}


class _AllocationLimit(TorchFunctionMode):
    def __init__(self, max_elements: float, discount: int) -> None:
        super().__init__()
        self.remaining_elements, self.discount = max_elements, discount

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _TENSOR_FACTORIES and str(kwargs.get("device")) != "meta":
            element_count = func(*args, **{**kwargs, "device": "meta"}).numel()
            self.remaining_elements -= (
                element_count / self.discount if func is torch.empty else element_count
            )
            if self.remaining_elements < 0:
                raise PrunusError("it requests tensors much larger than the saved weights")
        return func(*args, **kwargs)


@contextmanager
def limit_construction(saved_bytes: float, *, meta: bool = True) -> Iterator[None]:
    """Limit the allocations of constructors in the block to a multiple of `saved_bytes`.

    With `meta`, parameters move to the meta device and buffers do not. The caller's random state
    is preserved.
    """
    thread_id, module_count = threading.get_ident(), 0

    def move_to_meta(_: nn.Module, __: str, parameter: nn.Parameter) -> Any:
        if not meta or threading.get_ident() != thread_id or parameter.is_meta:
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    def count_module(*_: Any) -> None:
        nonlocal module_count
        module_count += threading.get_ident() == thread_id
        if module_count > _MAX_MODULES and threading.get_ident() == thread_id:
            raise PrunusError(f"it requests more than {_MAX_MODULES:,} modules")

    with (
        torch.random.fork_rng(devices=[]),
        torch_modules.register_module_parameter_registration_hook(move_to_meta),
        torch_modules.register_module_module_registration_hook(count_module),
        _AllocationLimit(_BASE_ELEMENT_LIMIT + 4 * saved_bytes, _EMPTY_DISCOUNT if meta else 1),
    ):
        yield
