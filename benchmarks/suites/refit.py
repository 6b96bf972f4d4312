"""The accuracy and cost of selection and refit, with no labels and no training."""

import time
from functools import partial

import torch

import prunus
from benchmarks.case import Case
from benchmarks.peers.pruning import copy_with_gradients, prune_to_macs
from benchmarks.scoring import compute_logits, compute_macs_fraction, score_classifier
from benchmarks.workloads import load_distilbert


@torch.no_grad()
def measure_pass_seconds(workload):
    """Return the time of one float32 forward pass over the training batches of `workload`."""
    compute_logits(workload.model, workload.example)
    start = time.perf_counter()
    for inputs, _ in workload.train:
        compute_logits(workload.model, inputs)
    return time.perf_counter() - start


def build_refit_arguments(workload):
    """Return the arguments of an unlabelled refit, whose report is scored on one batch only."""
    return {
        "model": workload.model,
        "data": [inputs for inputs, _ in workload.train],
        "val": workload.validation[:1],
        "example": workload.example,
        "recover": "refit",
        "task": "classification",
    }


def score_model(run, workload, model):
    macs = compute_macs_fraction(model, workload)
    return {"macs": macs} | score_classifier(run, workload, model, "validation")


def run_prunus(train_count, macs, run):
    workload = load_distilbert(run, train_count)
    pass_seconds = measure_pass_seconds(workload)
    result = prunus.compress(**build_refit_arguments(workload), macs=macs)
    seconds = result.report.seconds
    row = {"name": "prunus", "seconds": seconds, "passes": seconds / pass_seconds}
    yield row | score_model(run, workload, result.model)


def run_torch_pruning(train_count, macs, run):
    workload, start = load_distilbert(run, train_count), time.perf_counter()
    pruned = prune_to_macs(workload, copy_with_gradients(workload), macs, scope="local")
    row = {"name": "Torch-Pruning", "seconds": time.perf_counter() - start}
    yield row | score_model(run, workload, pruned)


def _build_case(train_count, macs):
    sides = {"prunus": run_prunus, "torch-pruning": run_torch_pruning}
    return Case(
        f"DistilBERT, {train_count:,} sentences, `macs={macs}`",
        {name: partial(side, train_count, macs) for name, side in sides.items()},
    )


CASES = {
    "distilbert-0.5": _build_case(2048, 0.5),
    "distilbert-0.25": _build_case(2048, 0.25),
    "distilbert-256": _build_case(256, 0.5),
}
COLUMNS = {
    "MACs kept": "{macs:.2f}",
    "Accuracy": "{accuracy:.2f}",
    "Lost": "{lost:.2f}",
    "Seconds": "{seconds:.0f}",
    "Passes": "{passes:.1f}",
    "Peak GB": "{peak_gb:.1f}",
}
