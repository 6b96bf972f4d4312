"""Count multiply-accumulates (MACs) at the dispatcher, for operations whose rule gives no cost."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from prunus.structure.calls import flatten_tree

# Products that `flop_registry` lacks, and the argument whose last axis each one contracts.
_CONTRACTED_ARGUMENT = {
    **dict.fromkeys(("mv", "dot", "vdot", "_int_mm", "_grouped_mm", "_scaled_grouped_mm"), 0),
    **dict.fromkeys(("_weight_int8pack_mm", "_weight_int4pack_mm_for_cpu"), 0),
    **dict.fromkeys(("_weight_int4pack_mm", "linear_dynamic", "linear_dynamic_fp16"), 0),
    "addmv": 1,
}
_FUSED_ATTENTION = ("_scaled_dot_product_flash_attention_for_cpu", "flex_attention")
_KEYS_AFTER_PYTHON = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.Python)


class MacCounter(TorchDispatchMode):
    """Counts the MACs of every kernel, including those in custom operators and TorchScript."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._macs = 0

    def pop_macs(self) -> int:
        """Return the MACs counted since the previous call."""
        macs, self._macs = self._macs, 0
        return macs

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        packet = getattr(func, "overloadpacket", func)
        name = packet.__name__
        with torch._C.DisableTorchFunction():
            if name in _CONTRACTED_ARGUMENT:
                result = func(*args, **kwargs)
                self._macs += result.numel() * args[_CONTRACTED_ARGUMENT[name]].shape[-1]
            elif name in _FUSED_ATTENTION:
                result = func(*args, **kwargs)
                query, key, value = (tensor.shape for tensor in args[:3])
                self._macs += math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])
            elif name == "addbmm":
                result = func(*args, **kwargs)
                self._macs += args[1].numel() * result.shape[-1]
            elif packet in flop_registry:
                result = func(*args, **kwargs)
                self._macs += flop_registry[packet](*args, **kwargs, out_val=result) // 2
            else:
                result = self._count_nested_kernels(func, args, kwargs)
        return result

    def _count_nested_kernels(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Return the result of `func`, with this mode active inside its implementation."""
        tensors: list[Tensor] = flatten_tree((args, kwargs))
        if isinstance(func, torch._ops.OpOverload) and tensors:
            is_composite = func.has_kernel_for_dispatch_key(
                torch._C.DispatchKey.CompositeImplicitAutograd
            )
            is_subclass = any(
                type(t).__torch_dispatch__ != Tensor.__torch_dispatch__ for t in tensors
            )
            if (is_composite or func.namespace not in ("aten", "prim")) and not is_subclass:
                keys = torch._C._dispatch_keys(tensors[0]) & _KEYS_AFTER_PYTHON
                with self:
                    return func.redispatch(keys, *args, **kwargs)
        return func(*args, **kwargs)
