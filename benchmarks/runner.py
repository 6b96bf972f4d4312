"""Runs and times the sides of a case, and stores their results."""

import json
import multiprocessing
import random
import resource
import shutil
import subprocess
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from statistics import median

import torch
from torch.utils._pytree import tree_map

from benchmarks.case import Run
from prunus.measure.machine import describe_hardware, get_installed_versions

REPOSITORY = Path(__file__).parents[1]
BATCH_SIZES = (1, 16)
_MIN_TIMING_ROUNDS = 3
_WARM_CALL_SECONDS = 0.5  # a longer call does not depend on the state of the CPU caches


def read_commit():
    """Return the checked-out commit, with "+" if src/ has uncommitted changes."""

    def run_git(*arguments):
        return subprocess.check_output(["git", *arguments], cwd=REPOSITORY, text=True).strip()

    is_modified = bool(run_git("status", "--porcelain", "src"))
    return run_git("rev-parse", "--short", "HEAD") + "+" * is_modified


def load_results(results_directory, name, case):
    """Return the stored results of the case `name` by side, without the unmeasured sides."""
    paths = {side: results_directory / name / f"{side}.json" for side in case.sides}
    return {side: json.loads(path.read_text()) for side, path in paths.items() if path.exists()}


def call_model(model, inputs):
    return model(**inputs) if isinstance(inputs, dict) else model(inputs)


@torch.no_grad()
def measure_median_ms(calls, seconds):
    """Return the median latency of each of `calls`, interleaved for at least `seconds`.

    It shares no code with prunus's own measurement, so that it can check the reports.
    """
    times, end = [[] for _ in calls], time.monotonic() + seconds
    pairs, generator = list(zip(calls, times, strict=True)), random.Random(0)
    while len(times[0]) < _MIN_TIMING_ROUNDS or time.monotonic() < end:
        # PyTorch's threads spin after its call, which would always slow the same successor.
        for call, samples in generator.sample(pairs, len(pairs)):
            for _ in range(2):
                start = time.perf_counter()
                call()
                if (elapsed := time.perf_counter() - start) > _WARM_CALL_SECONDS:
                    break
            samples.append(1000 * elapsed)
    return list(map(median, times))


def run_in_subprocess(function, *arguments):
    """Return whether `function` succeeded in a new process, which isolates its peak memory."""
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    process.join()
    return process.exitcode == 0


@dataclass(frozen=True)
class Runner:
    data: Path | None
    results_directory: Path
    files_directory: Path
    commit: str
    threads: int
    smoke: bool
    budget: float | None

    def run_side(self, name, case, side):
        """Run `side` of the case `name`. Its result and files are replaced after each row."""
        torch.set_num_threads(self.threads)
        torch.manual_seed(0)
        directory = self.files_directory / name / side
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(parents=True)
        start, rows = time.monotonic(), []
        for row in case.sides[side](Run(self.data, directory, self.smoke, self.budget)):
            print(name, side, json.dumps(row), flush=True)
            rows.append(row)
            result = self._describe_environment() | {
                "seconds": round(time.monotonic() - start, 1),
                "peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
                "versions": get_installed_versions(),
                "rows": rows,
            }
            self._write_result(name, side, result)

    def time_case(self, name, case, batch_sizes):
        """Time the cached files of every side of the case `name`, interleaved."""
        torch.set_num_threads(self.threads)
        results = load_results(self.results_directory, name, case)
        directory = self.files_directory / name
        timed = [
            (side, row)
            for side, result in results.items()
            for row in result["rows"]
            if "file" in row and (directory / side / row["file"]).exists()
        ]
        if not timed:
            raise SystemExit(f"{name} has no files in {directory}. Run its sides first.")
        models = [case.load_model(directory / side / row["file"]) for side, row in timed]
        example = case.load_example(Run(self.data, directory, self.smoke))
        timing = self._describe_environment()
        for _, row in timed:
            for key in ("speedup", *(f"ms_{size}" for size in BATCH_SIZES)):
                row.pop(key, None)
        for size in batch_sizes:
            inputs = tree_map(partial(torch.repeat_interleave, repeats=size, dim=0), example)
            calls = [partial(call_model, model, inputs) for model in models]
            times = measure_median_ms(calls, 0 if self.smoke else 6)
            for (_, row), elapsed in zip(timed, times, strict=True):
                row[f"ms_{size}"] = elapsed
        original_ms = next((row.get("ms_1") for side, row in timed if side == "original"), None)
        for side, row in timed:
            if original_ms:
                row["speedup"] = original_ms / row["ms_1"]
            self._write_result(name, side, results[side] | {"timing": timing})

    def _describe_environment(self):
        hardware = describe_hardware()
        return {
            "commit": self.commit,
            "date": datetime.now(UTC).isoformat(timespec="seconds"),
            "cpu": f"{hardware['processor']}, {hardware['instructions']}",
            "threads": self.threads,
        } | {key: hardware[key] for key in hardware.keys() & {"gpu"}}

    def _write_result(self, name, side, result):
        path = self.results_directory / name / f"{side}.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(result, indent=1) + "\n")
