"""Bipartite matching of tokens, after Bolya et al. 2023, "Token Merging: Your ViT But Faster".

Every source is merged, so no sort is needed, and all regions lose a similar share of attention.
The distance is Euclidean: a cosine merges the few tokens of high norm, which hold global state.

Both functions take part in the `__torch_function__` protocol, so an interceptor sees each as one
call. A second forward pass can then reuse the result of `match_tokens`, and keep its rows aligned.
"""

from contextlib import nullcontext

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

MATCH_TOKENS_OP = "prunus::match_tokens"


def match_tokens(x: Tensor, protected: int) -> Tensor:
    """Return, for each source s in `x`, the index of the target t that minimizes ‖s − t‖².

    `x` has the shape (batch, tokens, channels). After its first `protected` tokens, targets and
    sources alternate.
    """
    if has_torch_function((x,)):
        return handle_torch_function(match_tokens, (x,), x, protected)
    targets, sources = _split_tokens(x.detach().float(), protected)
    is_autocast = torch.is_autocast_enabled(x.device.type)
    # The squared norms can overflow float16.
    with torch.autocast(x.device.type, enabled=False) if is_autocast else nullcontext():
        return (sources @ targets.mT - 0.5 * (targets * targets).sum(-1)[:, None]).argmax(-1)


def merge_tokens(x: Tensor, protected: int, matches: Tensor) -> Tensor:
    """Return the `protected` tokens of `x`, and the mean of each target and its `matches`."""
    if has_torch_function((x,)):
        return handle_torch_function(merge_tokens, (x,), x, protected, matches)
    targets, sources = _split_tokens(x, protected)
    # Unlike scatter_add, a product is deterministic on every device.
    positions = torch.arange(targets.shape[1], device=x.device)
    assignment = (positions[:, None] == matches[:, None]).to(x.dtype)
    means = (targets + assignment @ sources) / (1 + assignment.sum(-1, keepdim=True))
    return torch.cat([x[:, :protected], means.to(x.dtype)], 1)


def _split_tokens(x: Tensor, protected: int) -> tuple[Tensor, Tensor]:
    return x[:, protected::2], x[:, protected + 1 :: 2]
