"""The peak memory of a refit to 70% of the MACs, against the size of the data and of the model."""

import warnings
from functools import partial

import prunus
from benchmarks.case import Case
from benchmarks.random_models import LLAMA_1B, build_llama
from benchmarks.tables import is_comparable_pair
from benchmarks.workloads import load_imagenet_resnet


def _refit_model(name, model, train, val_batch):
    with warnings.catch_warnings(action="ignore"):  # random weights score at chance
        result = prunus.compress(
            model, train, val=[val_batch], macs=0.7, recover="refit", time_budget="1h"
        )
    yield {"name": name, "seconds": result.report.seconds}


def run_resnet18(train_count, run):
    workload = load_imagenet_resnet(run, "resnet18.a1_in1k", train_count)
    val_batch = next(iter(workload.validation))
    return _refit_model(f"{train_count:,} photos", workload.model, workload.train, val_batch)


def run_llama(run):
    model, batches = build_llama(run, LLAMA_1B, (18, 4, 64))
    return _refit_model("68 texts of 64 tokens", model, batches[1:], batches[0])


def format_summary(results):
    if not is_comparable_pair(sides := results.get("resnet18", {})):
        return ""
    peaks = [result["peak_gb"] for result in sides.values()]
    return f"Ten times the photos take {peaks[1] / peaks[0]:.2f} times the memory."


CASES = {
    "resnet18": Case("ResNet-18", {f"{n}-photos": partial(run_resnet18, n) for n in (170, 1700)}),
    "llama-1b": Case("Llama, 1.1 billion random bfloat16 weights", {"prunus": run_llama}),
}
COLUMNS = {"Peak GB": "{peak_gb:.2f}", "Seconds": "{seconds:.0f}"}
