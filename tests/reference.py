"""A reference for pruned models, built from `kept` without prunus's structure analysis."""

import torch
from torch import nn

from prunus.structure.edits import copy_model
from prunus.structure.wrappers import MergeTokens, ResizeInput, get_wrappers, set_wrappers

# The reference computes the statistics of these norms over the kept channels.
CHANNEL_NORMS = ("LayerNorm", "RMSNorm", "GroupNorm", "GlobalResponseNorm", "EvoNorm", "GRN")


def build_zeroed_reference(model, pruned_model, kept):
    """Return a copy of `model` with the weights that `kept` omits set to zero.

    It resizes its input and merges tokens where `pruned_model` does, as those edits are inexact.
    """
    reference = copy_model(model)
    tensors = dict(reference.named_parameters(remove_duplicate=False))
    tensors |= dict(reference.named_buffers(remove_duplicate=False))
    with torch.no_grad():
        for name, axes in kept.items():
            tensor = tensors[name]
            if name.endswith(("original1", "weight_v")):
                _zero_normalized_weight(tensor, tensors[_get_gain_name(name)], axes)
            elif not name.endswith(("original0", "weight_g")) and _is_weight(tensor):
                for dim, indices in axes.items():
                    tensor.index_fill_(dim, _complement_indices(indices, tensor.shape[dim]), 0)
    pruned_modules = dict(pruned_model.named_modules())
    for name, module in reference.named_modules():
        wrappers = get_wrappers(pruned_modules.get(name))
        if inexact := tuple(w for w in wrappers if isinstance(w, ResizeInput | MergeTokens)):
            set_wrappers(module, inexact)
        is_norm = any(word in c.__name__ for c in type(module).__mro__ for word in CHANNEL_NORMS)
        kept_axes = [
            kept.get(f"{name}.{parameter_name}")
            for parameter_name, _ in module.named_parameters(recurse=False)
        ]
        if is_norm and name in pruned_modules and any(kept_axes):
            (indices,) = next(filter(None, kept_axes)).values()
            module.forward = _restrict_norm(
                pruned_modules[name], indices, next(module.parameters()).numel()
            )
            module.register_forward_hook(lambda *_: None)  # disables fused fast paths
        if "StdConv" in type(module).__name__ and 1 in (axes := kept.get(f"{name}.weight", {})):
            module.forward = _restrict_standardized_conv(module, axes[1])
    return reference


def _is_weight(tensor):
    """Return False for buffer vectors, which may be variances and must stay nonzero."""
    return tensor.ndim > 1 or (isinstance(tensor, nn.Parameter) and tensor.is_floating_point())


def _complement_indices(indices, length):
    return torch.tensor(sorted(set(range(length)) - set(indices)), dtype=torch.long)


def _get_gain_name(name):
    return name.replace("original1", "original0").replace("weight_v", "weight_g")


def _zero_normalized_weight(v, g, axes):
    """Zero the pruned inputs of g v / |v|, preserving its other entries."""
    dim = next((d for d, n in enumerate(g.shape) if n > 1), 0)
    before = torch.norm_except_dim(v, 2, dim)
    for other, indices in axes.items():
        if other != dim:
            v.index_fill_(other, _complement_indices(indices, v.shape[other]), 0)
    g.mul_(torch.norm_except_dim(v, 2, dim) / before)


def _restrict_standardized_conv(conv, indices):
    """Return a `forward` that standardizes the filters of `conv` over the inputs at `indices`."""
    pruned_conv = copy_model(conv)
    pruned_conv.weight.data = pruned_conv.weight.data[:, indices]
    per_group = conv.weight.shape[1]
    inputs = [group * per_group + index for group in range(conv.groups) for index in indices]
    return lambda x: pruned_conv(x[:, inputs])


def _restrict_norm(norm, indices, width):
    index = torch.tensor(indices)

    def forward(x):
        # Where two axes have the norm's width, the one that it accepts is the channel axis.
        for dim in (d for d in (-1, 1) if x.shape[d] == width):
            try:
                y = norm(x.index_select(dim, index))
            except RuntimeError:
                continue
            return torch.zeros_like(x).index_copy(dim, index, y)
        raise AssertionError(f"{type(norm).__name__} fits no axis of {x.shape}")

    return forward
