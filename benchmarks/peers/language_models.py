"""Two ways to prune a Llama-style model to a fraction of its parameters, in uniform shapes."""

import copy
import math
from itertools import islice

import torch
import torch.nn.functional as F
import torch_pruning as tp
from torch import nn

from benchmarks.peers.pruning import copy_with_gradients
from benchmarks.scoring import compute_logits

_RANKING_BATCH_COUNT = 16


def _count_excess(model, params, unit):
    """Return how many multiples of the module `unit` exceed the fraction `params` of `model`."""
    return (1 - params) * model.num_parameters() / sum(p.numel() for p in unit.parameters())


def prune_feed_forward(workload, params):
    """Return the model with every feed-forward layer narrowed by Torch-Pruning's Taylor scores."""
    model = copy_with_gradients(workload, _RANKING_BATCH_COUNT)
    blocks = nn.ModuleList(layer.mlp for layer in model.model.layers)
    inner = {layer for block in blocks for layer in (block.gate_proj, block.up_proj)}
    layers = (m for m in model.modules() if isinstance(m, nn.Linear | nn.Embedding))
    tp.pruner.BasePruner(
        model,
        workload.example,
        forward_fn=compute_logits,
        importance=tp.importance.GroupTaylorImportance(),
        pruning_ratio=_count_excess(model, params, blocks),
        ignored_layers=[layer for layer in layers if layer not in inner],
    ).step()
    model.zero_grad()
    model.config.intermediate_size = blocks[0].up_proj.out_features
    return model


@torch.no_grad()
def drop_layers(workload, params):
    """Return the model without the blocks whose output is most similar to their input."""
    model = copy.deepcopy(workload.model)
    blocks = model.model.layers
    similarities = dict.fromkeys(blocks, 0.0)

    def add_similarity(block, args, output):
        cosines = F.cosine_similarity(args[0], output, dim=-1)
        similarities[block] += cosines[inputs["attention_mask"].bool()].sum().item()

    hooks = [block.register_forward_hook(add_similarity) for block in blocks]
    for inputs, _ in islice(workload.train, _RANKING_BATCH_COUNT):
        model.model(**inputs)
    for hook in hooks:
        hook.remove()
    count = math.ceil(_count_excess(model, params, blocks[0]))
    dropped = sorted(similarities, key=similarities.get)[-count:]
    model.model.layers = nn.ModuleList(block for block in blocks if block not in dropped)
    model.config.num_hidden_layers = len(model.model.layers)
    for index, block in enumerate(model.model.layers):
        block.self_attn.layer_idx = index
    return model
