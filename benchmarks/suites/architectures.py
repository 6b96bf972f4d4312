"""One small model of each family, pruned to 60% of its MACs by each tool, and validated."""

import multiprocessing
import resource
import tempfile
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

import torch

from benchmarks.case import Case
from benchmarks.output_validation import (
    compare_outputs,
    compute_outputs,
    count_macs,
    matches_reference,
)
from benchmarks.peers.architecture_adapters import TOOLS
from prunus import api  # noqa: F401 (loaded once, and not again by each child process)
from prunus.errors import summarize_error
from tests.zoo import ZOO

TARGET_MACS, CPU_LIMIT_SECONDS = 0.6, 60
COLUMNS = {
    "Right": "{ok} of {model_count}",
    "Short of the goal": "{short}",
    "Error": "{error}",
    "Timeout": "{timeout}",
    "No reload": "{no reload}",
    "Wrong": "{wrong}",
}


def evaluate_tool(tool, name):
    """Return the outcome of pruning, validating and reloading the model `name` with `tool`."""
    spec = ZOO[name]
    model, inputs, test_inputs = spec.build_model(), spec.make_inputs(1), spec.make_inputs(3)
    with tempfile.TemporaryDirectory() as directory:
        try:
            pruned, kept, reload = TOOLS[tool](spec, model, inputs, TARGET_MACS, Path(directory))
            macs_fraction = round(count_macs(pruned, inputs) / count_macs(model, inputs), 3)
            with torch.no_grad():
                compute_outputs(pruned, test_inputs)
        except Exception as error:
            return {"outcome": "error", "detail": summarize_error(error).partition(":")[0]}
        if not matches_reference(model, pruned, kept, test_inputs):
            return {"outcome": "wrong", "macs": macs_fraction}
        try:
            reloads = compare_outputs(reload().eval(), pruned, test_inputs, 0)
        except Exception:
            reloads = False
    outcome = "short" if macs_fraction > TARGET_MACS else "ok" if reloads else "no reload"
    return {"outcome": outcome, "macs": macs_fraction}


def _run_child(tool, name, seconds, sender):
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    sender.send(evaluate_tool(tool, name))


def evaluate_in_subprocess(tool, name, seconds):
    """Return `evaluate_tool(tool, name)` from a subprocess limited to `seconds` of CPU time."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_run_child, args=(tool, name, seconds, sender))
    child.start()
    child.join()
    if receiver.poll():
        return receiver.recv()
    if child.exitcode > 0:
        raise RuntimeError(f"evaluate_tool raised an exception on {name}.")
    return {"outcome": "timeout", "seconds": seconds}


def build_row(tool, results):
    """Return the count of each outcome in `results`, and the models that did not succeed."""
    counts = Counter(dict.fromkeys(("ok", "short", "error", "timeout", "no reload", "wrong"), 0))
    counts.update(result["outcome"] for result in results.values())
    failures = {
        name: result.get("detail", result["outcome"])
        for name, result in results.items()
        if result["outcome"] != "ok"
    }
    return {"name": tool, "model_count": len(results), **counts, "failures": failures}


def run_tool(library, tool, run):
    names = [name for name in ZOO if name.startswith(f"{library}/")][: run.select_scale(None, 1)]
    results = {name: evaluate_in_subprocess(tool, name, CPU_LIMIT_SECONDS) for name in names}
    yield build_row(tool, results)


CASES = {
    library: Case(library, {tool: partial(run_tool, library, tool) for tool in TOOLS})
    for library in dict.fromkeys(name.partition("/")[0] for name in ZOO)
}
