"""Torch-Pruning, ranking from labelled data, with BatchNorm recalibration."""

import copy
import warnings
from itertools import islice

import torch
import torch_pruning as tp
from torch import nn

from benchmarks.scoring import compute_label_loss, compute_logits, compute_macs_fraction

_GRADIENT_BATCHES = 16
_NORM_BATCHES = 32
_PROJECTIONS = ("q_lin", "k_lin", "v_lin", "q_proj", "k_proj", "v_proj")
# Torch-Pruning scores best if it prunes the blocks' inner layers and not the residual stream.
_INNER_LAYER_SUFFIXES = (*_PROJECTIONS, "lin1", "fc1", ".conv1", ".conv2")
IMPORTANCES = {
    "Taylor": tp.importance.GroupTaylorImportance,
    "magnitude": tp.importance.GroupMagnitudeImportance,
}


def copy_with_gradients(workload, batches=_GRADIENT_BATCHES):
    """Return a copy of the model of `workload`, with gradients summed over `batches` batches."""
    model = copy.deepcopy(workload.model)
    for batch in islice(workload.train, batches):
        compute_label_loss(model, *batch).backward()
    return model


def prune_to_macs(workload, model, macs, importance="Taylor", scope="global", round_to=None):
    """Return a copy of `model`, from `copy_with_gradients`, pruned to `macs`, or else None."""
    # Torch-Pruning takes a channel ratio, so bisect for the ratio that meets `macs`.
    low, high, best = 0.0, 0.95, None
    for _ in range(8):
        pruned, ratio = copy.deepcopy(model), (low + high) / 2
        for parameter, source in zip(pruned.parameters(), model.parameters(), strict=True):
            parameter.grad = source.grad
        _prune_model(workload, pruned, ratio, IMPORTANCES[importance], scope, round_to)
        pruned.zero_grad()
        if compute_macs_fraction(pruned, workload) <= macs:
            high, best = ratio, pruned
        else:
            low = ratio
    if best is not None and any(isinstance(module, nn.BatchNorm2d) for module in best.modules()):
        batches = (inputs for inputs, _ in islice(workload.train, _NORM_BATCHES))
        torch.optim.swa_utils.update_bn(batches, best)
    return best and best.eval()


def _find_inner_layers(model):
    modules = dict(model.named_modules())
    # The last convolution of a block produces the residual stream.
    residual_producers = {f"{n}.conv2" for n, m in modules.items() if not hasattr(m, "conv3")}
    return {
        n: m
        for n, m in modules.items()
        if n.endswith(_INNER_LAYER_SUFFIXES) and n not in residual_producers
    }


def _prune_model(workload, model, ratio, importance, scope, round_to):
    inner = _find_inner_layers(model)
    layers = (m for m in model.modules() if isinstance(m, nn.Linear | nn.Conv2d | nn.Embedding))
    heads = {}
    for name, layer in inner.items():
        if name.endswith(_PROJECTIONS):
            heads[layer] = model.config.num_attention_heads
    options = {"isomorphic": True, "global_pruning": True} if scope == "global" else {}
    if heads:
        options |= {"num_heads": heads, "prune_num_heads": True, "prune_head_dims": False}
        options["head_pruning_ratio"] = ratio
    with warnings.catch_warnings(action="ignore"):
        tp.pruner.BasePruner(
            model,
            workload.example,
            forward_fn=compute_logits,
            importance=importance(),
            pruning_ratio=ratio,
            ignored_layers=[layer for layer in layers if layer not in inner.values()],
            round_to=round_to,
            **options,
        ).step()
