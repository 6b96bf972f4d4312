"""How often max_drop fails on fresh samples.

Each run trains an MLP to memorize a seeded synthetic task, selects on a small `val`, and scores on
a `test` that has the size of a typical validation set. A run fails if its drop on `test` exceeds
max_drop by more than one standard error. A much larger fresh sample gives the true drop.
"""

import warnings
from statistics import fmean

import torch
from torch import nn

import prunus
from benchmarks.case import Case

MAX_DROP = 1.0
_FEATURE_COUNT, _TRAIN_COUNT, _TEST_COUNT, _POPULATION_COUNT = 24, 3000, 1000, 100_000
_VAL_COUNTS, _CLASS_COUNTS = (400, 1500), (2, 5, 10)


def build_mlp(width, class_count):
    layers = [nn.Linear(_FEATURE_COUNT, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(width, class_count))


def measure_run(seed):
    """Return the drop on `test`, its standard error, the true drop and the MACs kept."""
    torch.manual_seed(seed)
    class_count = _CLASS_COUNTS[seed % len(_CLASS_COUNTS)]
    generator = build_mlp(16, class_count).requires_grad_(False)
    logits = generator(torch.randn(4096, _FEATURE_COUNT))

    def draw_samples(count):
        inputs = torch.randn(count, _FEATURE_COUNT)
        scores = (generator(inputs) - logits.mean(0)) / logits.std(0)
        return inputs, (scores + 0.2 * torch.randn_like(scores)).argmax(1)

    (inputs, labels), model = draw_samples(_TRAIN_COUNT), build_mlp(128, class_count)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for indices in torch.randint(_TRAIN_COUNT, (800, 128)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs[indices]), labels[indices]).backward()
        optimizer.step()
    result = prunus.compress(
        model.eval(),
        list(zip(inputs.split(128), labels.split(128), strict=True)),
        val=[draw_samples(_VAL_COUNTS[seed % len(_VAL_COUNTS)])],
        test=[draw_samples(_TEST_COUNT)],
        macs=0.01,  # unreachable within max_drop, so the search runs without depending on timings
        max_drop=MAX_DROP,
        steps=200,
        seed=seed,
    )
    report, population = result.report, [draw_samples(_POPULATION_COUNT)]
    before, after = (prunus.evaluate(each, population)["score"] for each in (model, result.model))
    standard_error = (report.scoring.high - report.scoring.low) / (2 * 1.96)
    test_drop = report.before.score - report.after.score
    return test_drop, standard_error, before - after, report.after.macs / report.before.macs


def run_prunus(run):
    with warnings.catch_warnings(action="ignore"):
        runs = [measure_run(seed) for seed in range(run.select_scale(30, 1))]
    drops, errors, true_drops, macs = zip(*runs, strict=True)
    yield {
        "name": "prunus",
        "run_count": len(runs),
        "failure_count": sum(d > MAX_DROP + e for d, e in zip(drops, errors, strict=True)),
        "true_failure_count": sum(drop > MAX_DROP for drop in true_drops),
        "mean_drop": fmean(true_drops),
        "max_drop": max(true_drops),
        "unpruned_count": macs.count(1),
        "macs": fmean(macs),
    }


CASES = {"mlp": Case("MLP, synthetic tasks", {"prunus": run_prunus})}
COLUMNS = {
    "Failed on `test`": "{failure_count} of {run_count}",
    "True drop over 1": "{true_failure_count} of {run_count}",
    "True drop: mean, worst": "{mean_drop:.2f}, {max_drop:.2f}",
    "Left unpruned": "{unpruned_count} of {run_count}",
    "Mean MACs kept": "{macs:.2f}",
}
