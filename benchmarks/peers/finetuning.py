"""The fine-tuning that follows a peer's pruning."""

import copy
import time
from functools import partial
from itertools import chain, product, repeat

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.scoring import (
    compute_label_logits,
    compute_label_loss,
    compute_mean_loss,
    wrap_inputs,
)
from prunus.calibration.autocast import AutocastConfig, has_fast_bfloat16
from prunus.recovery.augment import Augmentation


def compute_divergence(teacher, model, inputs, labels):
    """Return the mean KL divergence of `model` from `teacher` at the labelled positions."""
    with torch.no_grad():
        expected, _ = compute_label_logits(teacher, inputs, labels)
    logits, _ = compute_label_logits(model, inputs, labels)
    actual, expected = logits.log_softmax(-1), expected.log_softmax(-1)
    return F.kl_div(actual, expected, reduction="batchmean", log_target=True)


def _compute_distillation_loss(teacher, model, inputs, labels):
    """Return the label loss plus the cross-entropy with `teacher` at temperature 2."""
    with torch.no_grad():
        targets = (compute_label_logits(teacher, inputs, labels)[0] / 2).softmax(-1)
    logits, labels = compute_label_logits(model, inputs, labels)
    return F.cross_entropy(logits, labels) + 4 * F.cross_entropy(logits / 2, targets)


def select_training(model, teacher, train, holdout, learning_rates, trial_seconds):
    """Return a description and the `finetune_copy` options with the least loss on `holdout`."""
    losses = {
        "fine-tuned": compute_label_loss,
        "distilled": partial(_compute_distillation_loss, teacher),
    }
    trials = [
        (f"{name} at {rate:g}", {"learning_rate": rate, "compute_loss": losses[name]})
        for name, rate in product(losses, learning_rates)
    ]
    return min(
        trials,
        key=lambda t: compute_mean_loss(
            finetune_copy(model, train, trial_seconds, **t[1]), holdout
        ),
    )


def finetune_copy(model, batches, seconds, learning_rate, compute_loss=compute_label_loss):
    """Return a copy of `model` trained with AdamW for `seconds`, with warmup and linear decay.

    It uses the same autocast, memory layout and augmentation (shift and flip) as prunus.
    """
    model = copy.deepcopy(model).train()
    embeddings = {m.weight for m in model.modules() if isinstance(m, nn.Embedding)}
    for embedding in embeddings:
        embedding.requires_grad_(False)
    optimizer = torch.optim.AdamW(
        [p for p in model.parameters() if p not in embeddings], fused=True
    )
    autocast = AutocastConfig(True, "cpu" if has_fast_bfloat16(torch.device("cpu")) else None)
    start = time.monotonic()
    for inputs, labels in chain.from_iterable(repeat(batches)):
        progress = (time.monotonic() - start) / seconds
        if progress >= 1:
            break
        if isinstance(inputs, torch.Tensor):
            augmented, _ = Augmentation(shift=True, mirror=True)(wrap_inputs(inputs))
            (inputs,) = autocast.copy_batch(augmented).args
        optimizer.param_groups[0]["lr"] = learning_rate * min(0.1 + 10 * progress, 1 - progress)
        optimizer.zero_grad()
        with autocast.autocast_forward():
            loss = compute_loss(model, inputs, labels)
        loss.backward()
        optimizer.step()
    return model.eval()
