"""The cost and accuracy of `sweep_tradeoff`, against one job for each of its points."""

import time

import prunus
from benchmarks.case import Case
from benchmarks.suites.refit import build_refit_arguments, score_model
from benchmarks.tables import is_comparable_pair
from benchmarks.workloads import load_distilbert

MACS = (0.7, 0.5, 0.35, 0.25)
_TRAIN_COUNT = 2048


def _measure_jobs(run, name, compress_all):
    workload = load_distilbert(run, _TRAIN_COUNT)
    arguments = build_refit_arguments(workload)
    start = time.perf_counter()
    results = list(compress_all(arguments))
    seconds = time.perf_counter() - start
    scores = [score_model(run, workload, result.model) for result in results]
    yield {"name": name, "seconds": seconds, "points": scores}


def run_sweep(run):
    return _measure_jobs(
        run, "`sweep_tradeoff`", lambda shared: prunus.sweep_tradeoff(**shared, macs=list(MACS))
    )


def run_jobs(run):
    return _measure_jobs(
        run, "Four jobs", lambda shared: (prunus.compress(**shared, macs=macs) for macs in MACS)
    )


def format_summary(results):
    sides = results["distilbert"]
    if not is_comparable_pair(sides):
        return ""
    sweep, jobs = (sides[name]["rows"][0]["seconds"] for name in ("sweep", "jobs"))
    return f"The sweep takes {sweep / jobs:.2f} of the time of the four jobs."


CASES = {"distilbert": Case("DistilBERT, 2,048 sentences", {"sweep": run_sweep, "jobs": run_jobs})}
COLUMNS = {
    **{f"Accuracy at {m}": f"{{points[{i}][accuracy]:.2f}}" for i, m in enumerate(MACS)},
    "Seconds": "{seconds:.0f}",
    "Peak GB": "{peak_gb:.1f}",
}
