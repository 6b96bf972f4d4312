"""Scores and costs of a model, computed in the same way for every side."""

import math
from statistics import fmean

import torch
import torch.nn.functional as F

from benchmarks.runner import call_model
from prunus.data.batch import Batch
from prunus.measure.macs import count_macs

IGNORED_LABEL = -100


def wrap_inputs(inputs):
    return Batch((), inputs) if isinstance(inputs, dict) else Batch((inputs,))


def compute_logits(model, inputs):
    output = call_model(model, inputs)
    return getattr(output, "logits", output)


def compute_label_logits(model, inputs, labels):
    """Return a row of logits for each label, and the labels. 2-D `labels` are next tokens."""
    logits = compute_logits(model, inputs)
    if labels.ndim == 2:
        is_scored = labels[:, 1:] != IGNORED_LABEL
        logits, labels = logits[:, :-1][is_scored], labels[:, 1:][is_scored]
    return logits.float(), labels


def compute_label_loss(model, inputs, labels):
    return F.cross_entropy(*compute_label_logits(model, inputs, labels))


@torch.no_grad()
def compute_mean_loss(model, batches, compute_loss=compute_label_loss):
    loss = fmean(float(compute_loss(model, *batch)) for batch in batches)
    return loss if math.isfinite(loss) else math.inf


def compute_macs_fraction(model, workload):
    example = wrap_inputs(workload.example)
    return count_macs(model, example) / count_macs(workload.model, example)


@torch.no_grad()
def score_classifier(run, workload, model, split):
    """Return the accuracy on `split`, the points lost, and the loss's paired 95% margin."""

    def find_correct(classifier):
        batches = getattr(workload, split)
        return torch.cat([compute_logits(classifier, x).argmax(1) == y for x, y in batches])

    original = run.load_or_compute(f"{workload.name}-{split}", lambda: find_correct(workload.model))
    correct = original if model is workload.model else find_correct(model)
    losses = 100 * (original.double() - correct.double())
    return {
        "accuracy": 100 * correct.double().mean().item(),
        "lost": losses.mean().item(),
        "margin": 1.96 * losses.std().item() / len(losses) ** 0.5,
    }
