"""Reductions that need no data: a smaller image, and token merging (Bolya et al., 2023)."""

import copy
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn


def build_resized_model(model, size):
    """Return a name, and `model` with its images resized to `size` pixels."""
    resize = nn.Upsample((size, size), mode="bilinear")
    return f"Resized to {size} pixels", nn.Sequential(resize, model).eval()


def merge_tokens(tokens, count):
    """Return `tokens` after averaging the `count` most similar pairs. The first token is kept."""
    sources, targets = tokens[:, 1::2], tokens[:, 2::2]
    similarity, matches = (F.normalize(sources, dim=-1) @ F.normalize(targets, dim=-1).mT).max(-1)
    order = similarity.argsort(-1, descending=True)
    merged, kept = order[:, :count], order[:, count:]
    assignment = F.one_hot(matches.gather(1, merged), targets.shape[1]).mT.to(tokens.dtype)
    sums = targets + assignment @ sources.take_along_dim(merged[..., None], 1)
    averaged = sums / (1 + assignment.sum(-1, keepdim=True))
    return torch.cat([tokens[:, :1], sources.take_along_dim(kept[..., None], 1), averaged], 1)


def _drop_attention_mask(_block, args):
    """Under export, transformers passes a mask that hides nothing and has the unmerged length."""
    return args[0], None


def _merge_block_output(count, _block, _inputs, tokens):
    return merge_tokens(tokens, count)


def build_merged_model(model, count):
    """Return a name, and a copy of the ViT `model` that merges `count` tokens after each block."""
    model = copy.deepcopy(model)
    for block in next(m for m in model.modules() if isinstance(m, nn.ModuleList)):
        block.register_forward_pre_hook(_drop_attention_mask)
        block.register_forward_hook(partial(_merge_block_output, count))
    return f"{count} tokens merged per block", model
