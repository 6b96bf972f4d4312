"""Adapters that prune a model to a fraction of its MACs with each tool, then save and reload it."""

import copy
import re
from functools import partial
from unittest.mock import patch

import torch
import torch_kirigami
import torch_pruning
from torch import nn
from torch_kirigami import pruning as kirigami
from torch_kirigami.pruning import candidates

import prunus
from benchmarks.output_validation import compute_outputs, count_macs

# The peers take a channel ratio and no MACs goal, so several ratios are tried.
CHANNEL_RATIOS = (0.27, 0.45, 0.65)


def run_prunus(spec, model, inputs, goal, directory):
    result = prunus.compress(
        model,
        [spec.make_inputs(2) for _ in range(3)],
        unpack=lambda batch: (*batch, None),
        example=inputs,
        macs=goal,
        recover="none",
    )

    def reload():
        result.save(directory / "out")
        return prunus.load(directory / "out", model=spec.build_model())

    return result.model, result.kept, reload


def run_torch_pruning(spec, model, inputs, goal, directory):
    pruned = _prune_to_goal(goal, model, inputs, partial(_prune_with_torch_pruning, inputs))

    def reload():  # Torch-Pruning documents pickling the whole model
        torch.save(pruned, directory / "out.pt")
        return torch.load(directory / "out.pt", weights_only=False)

    return pruned, None, reload


def run_kirigami(spec, model, inputs, goal, directory):
    pruned = _prune_to_goal(goal, model, inputs, partial(_prune_with_kirigami, inputs))

    def reload():
        kirigami.save_checkpoint(pruned, directory / "out.pt")
        fresh = spec.build_model()
        kirigami.load_checkpoint(fresh, directory / "out.pt")
        return fresh

    return pruned, None, reload


TOOLS = {"prunus": run_prunus, "torch-pruning": run_torch_pruning, "torch-kirigami": run_kirigami}


def _prune_to_goal(goal, model, inputs, prune):
    original_macs = count_macs(model, inputs)
    limit = goal * original_macs
    for ratio in CHANNEL_RATIOS:
        pruned = prune(copy.deepcopy(model), ratio).eval()
        if not limit < count_macs(pruned, inputs) < 0.95 * original_macs:  # met, or unreachable
            break
    return pruned


def _prune_with_torch_pruning(inputs, model, ratio):
    """Prune `model` as Torch-Pruning's README does, given its output layers and head counts."""
    args, kwargs = inputs
    fused = [m for m in model.modules() if hasattr(m, "num_heads") and hasattr(m, "qkv")]
    heads = {m.qkv: m.num_heads for m in fused} or _find_separate_heads(model)
    prunes_heads = bool(heads) and not fused
    torch_pruning.pruner.BasePruner(
        model,
        args or kwargs,
        forward_fn=lambda m, _: compute_outputs(m, inputs),
        importance=torch_pruning.importance.GroupMagnitudeImportance(p=2),
        pruning_ratio=ratio,
        ignored_layers=find_output_layers(model, inputs),
        num_heads=heads,
        prune_num_heads=prunes_heads,
        prune_head_dims=not prunes_heads,
        head_pruning_ratio=ratio if prunes_heads else 0,
    ).step()
    for attention in (m for m in fused if isinstance(m.qkv, nn.Linear)):
        for name, heads in (("head_dim", attention.num_heads), ("attn_dim", 1)):
            if hasattr(attention, name):
                setattr(attention, name, attention.qkv.out_features // (3 * heads))
    return model


def _find_separate_heads(model):
    heads = {}
    for module in model.modules():
        sizes = ("attention_head_size", "head_dim", "key_value_proj_dim")
        size = next((getattr(module, name) for name in sizes if hasattr(module, name)), None)
        for name, layer in module.named_children() if size else ():
            is_projection = re.fullmatch(r"(query|key|value|[qkv])(_proj|_lin)?", name)
            if is_projection and isinstance(layer, nn.Linear):
                heads[layer] = layer.out_features // size
    return heads


def _prune_with_kirigami(inputs, model, ratio):
    """Prune `model` through the manual API. The automatic search takes minutes for ResNet-18."""
    args, kwargs = inputs
    graph = torch_kirigami.DependencyGraph.build(model, args=args, kwargs=kwargs)
    pruner = kirigami.Pruner(model, graph=graph)
    with patch.object(
        candidates, "_candidates", partial(_merge_candidates, candidates._candidates, ratio)
    ):
        discovered = pruner.discover_candidates().candidates
    impacts = [(c.remove[0], graph.propagate(remove=c.remove)) for c in discovered]
    try:
        plan = pruner.plan_remove([removal for removal, impact in impacts if impact.complete])
    except kirigami.PlanningError:  # retry with the removals that have no diagnostics
        plan = pruner.plan_remove(
            [removal for removal, impact in impacts if not impact.diagnostics]
        )
    return pruner.apply(plan)[0]


def _merge_candidates(list_candidates, ratio, domain):
    """Yield one candidate for `domain` that removes the last `ratio` of each quarter of it."""
    singles = list(list_candidates(domain))
    quarter = max(1, len(singles) // 4)
    selected = [
        c for position, c in enumerate(singles) if position % quarter >= quarter * (1 - ratio) - 0.5
    ]
    if 0 < len(selected) < len(singles):
        axis = selected[0].axis
        indices = [
            index
            for c in selected
            for s in c.remove
            for index in s.fully_selected_indices(axis.dim)
        ]
        yield kirigami.Candidate(selected[0].key, (axis.select(indices),), axis)


def find_output_layers(model, inputs):
    """Return the layers of `model` whose outputs reach its outputs through no other layer."""
    layer_by_node = {}
    layers = [m for m in model.modules() if isinstance(m, nn.Linear | nn.modules.conv._ConvNd)]
    hooks = [
        m.register_forward_hook(lambda m, _, y: layer_by_node.update({y.grad_fn: m}))
        for m in layers
    ]
    pending, seen, found = [y.grad_fn for y in compute_outputs(model, inputs)], {None}, []
    for hook in hooks:
        hook.remove()
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            if node in layer_by_node:
                found.append(layer_by_node[node])
            else:
                pending += [earlier for earlier, _ in node.next_functions]
    return found
