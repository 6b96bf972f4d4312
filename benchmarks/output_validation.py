"""Tool-independent validation of a pruned model."""

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from prunus.structure.calls import iter_output_tensors
from tests.reference import build_zeroed_reference


def compute_outputs(model, inputs):
    args, kwargs = inputs
    return [y for y in iter_output_tensors(model(*args, **kwargs)) if y.is_floating_point()]


def count_macs(model, inputs):
    """Return the MACs by torch's counter, which counts attention only with the math backend."""
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        compute_outputs(model, inputs)
    return counter.get_total_flops() // 2


@torch.no_grad()
def compare_outputs(first, second, inputs, tolerance):
    """Return whether `first` and `second` agree on `inputs`, before a detector's box selection."""
    results = []
    for model in (first, second):
        head_outputs = []
        parts = [m for name, m in model.named_modules() if name in ("head", "rpn.head")]
        hooks = [
            m.register_forward_hook(lambda _, x, y, to=head_outputs: to.append(y)) for m in parts
        ]
        outputs = compute_outputs(model, inputs)
        for hook in hooks:
            hook.remove()
        results.append(
            list(iter_output_tensors(head_outputs)) if hasattr(model, "transform") else outputs
        )
    return len(results[0]) == len(results[1]) and all(
        a.shape == b.shape and (a - b).norm() <= tolerance * b.norm()
        for a, b in zip(*results, strict=True)
    )


def matches_reference(model, pruned, kept, inputs):
    """Return whether `pruned` equals `model` with the removed weights zeroed."""
    kept = infer_kept(model, pruned) if kept is None else kept
    return compare_outputs(pruned, build_zeroed_reference(model, pruned, kept), inputs, 1e-3)


def infer_kept(model: nn.Module, pruned: nn.Module):
    """Return each pruned tensor's kept indices, matched by its random, nearly unique values."""
    kept, originals = {}, dict(model.named_parameters(remove_duplicate=False))
    for name, part in pruned.named_parameters(remove_duplicate=False):
        original = originals[name]
        if part.shape != original.shape:
            anchor = torch.unravel_index(part.abs().argmax(), part.shape)  # never a padding row
            matches = (original == part[anchor]).nonzero().tolist()
            found = (_match_indices(original, part, index, anchor) for index in matches)
            kept[name] = next(filter(None, found), {})
    return kept


def _match_indices(original, part, index, anchor):
    axes = {}
    for dim in (d for d in range(original.ndim) if part.shape[d] != original.shape[d]):
        line = original[(*index[:dim], slice(None), *index[dim + 1 :])]
        expected = part[(*anchor[:dim], slice(None), *anchor[dim + 1 :])]
        # Matching in order distinguishes equal values.
        remaining = iter(enumerate(line.tolist()))
        axes[dim] = [next((i for i, v in remaining if v == w), None) for w in expected.tolist()]
        if None in axes[dim]:
            return None
    return axes
