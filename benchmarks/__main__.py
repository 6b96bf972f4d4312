"""Run the benchmarks, time their models and generate the docs' tables. See docs/benchmarks.md."""

import argparse
import pkgutil
from pathlib import Path

import torch

from benchmarks import suites
from benchmarks.case import CACHE_DIRECTORY
from benchmarks.runner import (
    BATCH_SIZES,
    REPOSITORY,
    Runner,
    load_results,
    read_commit,
    run_in_subprocess,
)
from benchmarks.tables import format_suite, load_suite, update_page

SUITE_NAMES = [module.name for module in pkgutil.iter_modules(suites.__path__)]
PUBLISHED_RESULTS = REPOSITORY / "benchmarks/results"
_QUICK_BUDGET_SECONDS = 60
_QUICK_SIDES = ("original", "prunus", "int8", "torch-pruning")
_QUICK_CASES = (
    "equal_macs/distilbert-0.25",
    "equal_macs/resnet56-0.5",
    "embeddings/minilm-int8",
    "refit/distilbert-256",
)


def build_parser():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("command", choices=("list", "run", "time", "docs", "quick"))
    parser.add_argument("cases", nargs="*", metavar="CASE", help="SUITE/NAME, or a whole SUITE")
    parser.add_argument("--data", type=Path, help="the benchmark data directory")
    parser.add_argument("--only", nargs="+", metavar="SIDE", help="default: every side")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--budget", type=float, help="seconds, in place of the case's time budget")
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=BATCH_SIZES)
    parser.add_argument("--smoke", action="store_true", help="check the code on a tiny scale")
    parser.add_argument("--results", type=Path, help="default: benchmarks/results")
    parser.add_argument("--commit", help="the commit to record, outside a git checkout")
    return parser


def find_cases(patterns):
    """Return the cases that `patterns` name, by full name. Only their suites are imported."""
    cases = {}
    for pattern in patterns:
        suite, _, name = pattern.partition("/")
        known = load_suite(suite).CASES if suite in SUITE_NAMES else {}
        if not known or (name and name not in known):
            raise SystemExit(f"Unknown case {pattern!r}. `python -m benchmarks list` lists them.")
        cases |= {f"{suite}/{each}": known[each] for each in ([name] if name else known)}
    return cases


def print_cases(cases, results_directory):
    for name, case in cases.items():
        results = load_results(results_directory, name, case)
        sides = (
            f"{side} ({results[side]['commit']})" if side in results else side
            for side in case.sides
        )
        print(f"{name}: {', '.join(sides)}")


def write_docs(results_directory):
    from benchmarks.plot import plot_results  # the other commands do not need matplotlib

    for page in (REPOSITORY / "README.md", *REPOSITORY.glob("docs/*.md")):
        update_page(page, results_directory)
    plot_results(results_directory).savefig(REPOSITORY / "docs/latency.png", dpi=130)


def run_cases(runner, cases, sides):
    """Run `sides` of `cases`, or all of their sides, and return the names of those that failed."""
    if unknown := set(sides or ()) - {side for case in cases.values() for side in case.sides}:
        raise SystemExit(f"--only: unknown side {min(unknown)!r}.")
    return [
        f"{name} {side}"
        for name, case in cases.items()
        for side in case.sides
        if side in (sides or case.sides)
        and not run_in_subprocess(runner.run_side, name, case, side)
    ]


def time_cases(runner, cases, batch_sizes):
    """Time those of `cases` that have models, and return the names of those that failed."""
    return [
        name
        for name, case in cases.items()
        if case.load_model and not run_in_subprocess(runner.time_case, name, case, batch_sizes)
    ]


def main():
    parser = build_parser()
    options = parser.parse_intermixed_args()
    tier = "smoke" if options.smoke else "quick" if options.command == "quick" else "full"
    if options.command == "quick":
        options.cases, options.only = _QUICK_CASES, _QUICK_SIDES
        options.budget = options.budget or (None if options.smoke else _QUICK_BUDGET_SECONDS)
    default_results = PUBLISHED_RESULTS if tier == "full" else CACHE_DIRECTORY / tier / "results"
    results_directory = options.results or default_results
    if options.command == "docs":
        return write_docs(results_directory)
    if options.command == "list":
        return print_cases(find_cases(options.cases or SUITE_NAMES), results_directory)
    if not (cases := find_cases(options.cases)):
        parser.error(f"{options.command} needs a CASE")
    runner = Runner(
        options.data,
        results_directory,
        CACHE_DIRECTORY / tier / "files",
        options.commit or read_commit(),
        options.threads,
        options.smoke,
        options.budget,
    )
    failures = []
    if options.command != "time":
        failures += run_cases(runner, cases, options.only)
    if options.command != "run":
        failures += time_cases(runner, cases, options.batch_sizes)
    for name in cases:
        suite, _, case_name = name.partition("/")
        print(format_suite(results_directory, suite, [case_name]), end="\n\n")
    if failures:
        raise SystemExit(f"Failed: {', '.join(failures)}")
    return None


if __name__ == "__main__":
    main()
