"""Keep the effective values of normalized weights unchanged by pruning."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from prunus.structure.edits import get_named_tensors
from prunus.structure.trace import Trace


def restore_normalized_weights(
    original: nn.Module,
    pruned: nn.Module,
    traces: Sequence[Trace],
    kept: dict[str, dict[int, list[int]]],
) -> None:
    """Rescale the weight norms and spectral norms of `pruned` to match those of `original`.

    `kept` holds the remaining indices along each pruned axis, by tensor name.
    """
    before, after = get_named_tensors(original), get_named_tensors(pruned)
    steps = (step for trace in traces for step in trace.steps if step.site.op == "_weight_norm")
    for v, g, dim in {(step.args[0].state, step.args[1].state, step.args[2]) for step in steps}:
        if v in kept and g in after:
            # w = g v / |v|, so g must shrink by the same factor as |v|.
            norms = torch.norm_except_dim(before[v], 2, dim)
            if dim in kept[v]:
                norms = norms.index_select(dim, torch.tensor(kept[v][dim], device=norms.device))
            after[g].data = after[g] * torch.norm_except_dim(after[v], 2, dim) / norms
    for name, module in pruned.named_modules():
        pairs = zip(
            _find_spectral_norms(original.get_submodule(name)),
            _find_spectral_norms(module),
            strict=False,  # a dropped module has none
        )
        for (full_matrix, full_u, full_v), (matrix, u, v) in pairs:
            if matrix.shape != full_matrix.shape:
                # w = W / (uᵀ W v), so u is chosen to leave that divisor unchanged.
                sigma = full_u.float() @ full_matrix.float() @ full_v.float()
                direction = matrix.float() @ v.float()
                u.data = (direction * sigma / direction.square().sum()).to(u.dtype)
        for hook in module._forward_pre_hooks.values():  # these cache the weight as an attribute
            if isinstance(hook, SpectralNorm):
                setattr(module, hook.name, hook.compute_weight(module, do_power_iteration=False))
            elif isinstance(hook, WeightNorm):
                setattr(module, hook.name, hook.compute_weight(module))


def _find_spectral_norms(module: nn.Module) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield the weight matrix W and the vectors u and v of each spectral norm of `module`."""
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, SpectralNorm):
            weight, u, v = (getattr(module, f"{hook.name}_{end}") for end in ("orig", "u", "v"))
            yield hook.reshape_weight_to_matrix(weight), u, v
    if isinstance(module, ParametrizationList) and isinstance(norm := module[0], _SpectralNorm):  # noqa: SIM102
        if module.original.ndim > 1:
            yield norm._reshape_weight_to_matrix(module.original), norm._u, norm._v
