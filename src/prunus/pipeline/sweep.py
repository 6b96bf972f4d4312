"""Several results for the values of one goal, from one preparation and calibration."""

import json
import logging
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from prunus.config.goals import Goals
from prunus.errors import PrunusError, wrap_errors
from prunus.execution.progress import track_stage
from prunus.execution.ranks import is_main_process
from prunus.pipeline.result import Result
from prunus.pipeline.runner import JobRunner
from prunus.report.schema import Report
from prunus.report.sweep import format_sweep_summary, render_sweep_page
from prunus.serialization.directory import check_destination
from prunus.serialization.manifest import REPORT_HTML_FILE
from prunus.structure.edits import set_uniform

logger = logging.getLogger(__name__)

_REFERENCE_NAME = "int8"
_MARKER_FILE = "sweep.json"
_MEAN_BUDGET_FRACTION = 0.35  # of the points other than the most compressed one
_MIN_DEPTH = 0.05


class Sweep(list[Result]):
    """The results for the values of `goal`, which are saved in the subdirectories `names`.

    `reference` is the unpruned model in int8, or None if it could not be built.
    """

    def __init__(
        self, results: Iterable[Result], goal: str, names: Sequence[str], reference: Result | None
    ) -> None:
        super().__init__(results)
        self.goal, self.reference = goal, reference
        self._names = dict(zip(self, names, strict=True))  # by result, so the list may be sorted

    @property
    def met(self) -> bool:
        """Whether every result met its goals."""
        return all(result.met for result in self)

    def save(self, path: str | Path, overwrite: bool = False) -> None:
        """Write each result to a subdirectory of `path`, and the page that compares them.

        `overwrite` replaces the results of the same names in an earlier sweep, and keeps the rest.
        """
        if not is_main_process():
            return
        results = {self._names[result]: result for result in self}
        check_sweep_destination(path, results, overwrite)
        if self.reference:
            results[_REFERENCE_NAME] = self.reference
        page = render_sweep_page(*self._get_reports(), reference_directory=_REFERENCE_NAME)
        with wrap_errors(f"Could not save to {path}"):
            Path(path).mkdir(parents=True, exist_ok=True)
            Path(path, _MARKER_FILE).write_text(json.dumps(self.to_dict(), indent=1), "utf-8")
            Path(path, REPORT_HTML_FILE).write_text(page, encoding="utf-8", errors="replace")
        for name, result in results.items():
            result.save(Path(path, name), overwrite)

    def to_dict(self) -> dict[str, Any]:
        """Return the reports as JSON data, by subdirectory."""
        goal, reports, reference = self._get_reports()
        return {
            "met": self.met,
            "goal": goal,
            "points": {name: report.to_dict() for name, report in reports.items()},
            "reference": reference and reference.to_dict(),
        }

    def _get_reports(self) -> tuple[str, dict[str, Report], Report | None]:
        reports = {self._names[result]: result.report for result in self}
        return self.goal, reports, self.reference.report if self.reference else None

    def __repr__(self) -> str:
        return format_sweep_summary(*self._get_reports())


def check_sweep_destination(path: str | Path, names: Iterable[str], overwrite: bool) -> None:
    """Raise a `PrunusError` if the points `names` cannot be saved to `path` with `overwrite`."""
    directory = Path(path)
    if directory.is_dir() and any(directory.iterdir()):
        if not (directory / _MARKER_FILE).is_file():
            raise PrunusError(f"{path} is not a prunus sweep, so it is never replaced.")
        if not overwrite:
            raise PrunusError(f"{path} exists. Replace it with --force or overwrite=True.")
    for name in (*names, _REFERENCE_NAME):
        check_destination(directory / name, overwrite)


def find_swept_goal(arguments: Mapping[str, Any]) -> tuple[str, list[Any]]:
    """Return the name and the values of the one goal in `arguments` that has a list of values."""
    swept = {
        field.name: list(value)
        for field in fields(Goals)
        if isinstance(value := arguments.get(field.name), Collection) and not isinstance(value, str)
    }
    if len(swept) != 1 or not all(swept.values()):
        raise PrunusError(
            "A sweep needs a list of values for exactly one goal, such as macs=[0.7, 0.5]; "
            f"got {swept or 'none'}."
        )
    return swept.popitem()


def name_points(goal: str, points: Sequence[Goals]) -> list[str]:
    """Return a distinct directory name for each of `points`, such as "macs-0.5"."""
    values = [getattr(point, goal) for point in points]
    if None in values or len(set(values)) < len(values):
        raise PrunusError(f"The values of {goal} must be distinct and not None; got {values}.")
    texts = ("{}of{}".format(*v) if isinstance(v, tuple) else f"{v:.15g}" for v in values)
    return [f"{goal}-{text}" for text in texts]


def run_sweep(
    runner: JobRunner, goal: str, points: Sequence[Goals]
) -> tuple[list[Result], Result | None]:
    """Return the result for each of `points`, which differ in `goal`, and the int8 reference.

    The most compressed point runs first, as its own job would: it depends most on the calibration
    that all share, and on training. The others get a budget in proportion to their compression.
    """
    config = runner.config
    original_bytes = runner.contexts.original_bytes
    depths = [_compute_depth(goal, getattr(point, goal), original_bytes) for point in points]
    first, *others = sorted(range(len(points)), key=lambda index: -depths[index])
    fractions = dict.fromkeys([first, *others], 1.0)
    # A named method's rounds, and a job that does not train, have no time to spare.
    if runner.method.is_one_shot and config.trains:
        weights = {index: max(depths[index], _MIN_DEPTH) for index in others}
        if goal == "max_drop":  # A search is as long for any limit.
            weights = dict.fromkeys(others, 1.0)
        total = _MEAN_BUDGET_FRACTION * len(others)
        fractions |= {i: min(total * w / sum(weights.values()), 1) for i, w in weights.items()}
    results = {}
    for index, fraction in fractions.items():
        with track_stage(f"{goal}={getattr(points[index], goal)}"):
            results[index] = runner.run_job(replace(config, goals=points[index]), fraction)
    return [results[index] for index in range(len(points))], _build_reference(runner)


def _compute_depth(goal: str, value: Any, original_bytes: int) -> float:
    """Return the logarithm of the compression factor that `goal` asks for, or `max_drop`."""
    if goal == "max_drop":
        return value
    if goal == "pattern":
        return math.log(value[1] / value[0])
    kept = {"speedup": 1 / value, "size": value / original_bytes, "sparsity": 1 - value}
    return -math.log(kept.get(goal, value))


def _build_reference(runner: JobRunner) -> Result | None:
    config = replace(runner.config, goals=Goals(), precision="int8", recover="none", uniform=False)
    try:
        with track_stage("int8 reference"):
            reference = runner.deploy_model(config)
    except PrunusError as error:
        logger.info("The sweep has no int8 reference: %s", error)
        return None
    set_uniform(reference.model, False)  # transformers has no format for its int8 layers.
    # Without an int8 table, its latency would be of another machine than that of the points.
    is_comparable = runner.contexts.predictor is None or reference.report.predicted_for
    return reference if reference.report.precision == "int8" and is_comparable else None
