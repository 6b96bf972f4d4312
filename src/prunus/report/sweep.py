"""The table and the charts that compare the results of a sweep."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from prunus.report.chart import Chart, Marker, lay_out_chart
from prunus.report.formatting import (
    escape_control_characters,
    format_count,
    format_milliseconds,
    format_score,
    format_table,
)
from prunus.report.page import render_template
from prunus.report.schema import ModelMeasurements, Report
from prunus.report.summary import format_latency_name, format_outcome, format_score_changes


@dataclass(frozen=True)
class _Row:
    """A model of the sweep. `kind` is that of its marker, and `report` is None for the original."""

    kind: str
    label: str
    measurements: ModelMeasurements
    report: Report | None = None
    directory: str | None = None

    def format_cells(self) -> list[str]:
        report, measured = self.report, self.measurements
        return [
            format_score(measured.score),
            format_milliseconds(measured.latency_ms),
            f"{report.before.latency_ms / measured.latency_ms:.2f}x" if report else "",
            format_count(measured.bytes, "B"),
            "{} ({} to {})".format(*format_score_changes(report)) if report else "",
        ]

    def format_outcome(self) -> str:
        if self.kind != "result" or not self.report:
            return ""
        return "Met" if self.report.met else format_outcome(self.report)


def render_sweep_page(
    goal: str,
    reports: Mapping[str, Report],
    reference: Report | None = None,
    reference_directory: str | None = None,
) -> str:
    """Return the page for a sweep over `goal`, with a link to each subdirectory in `reports`.

    `reference` is the report of the unpruned int8 model, saved in `reference_directory` if at all.
    """
    reports = {directory: report.shorten_paths() for directory, report in reports.items()}
    first = next(iter(reports.values()))
    rows = _build_rows(goal, reports, reference, reference_directory)
    charts = [
        _build_chart(rows, first, f"{format_latency_name(first)} (ms)", "latency_ms", 1),
        _build_chart(rows, first, "size (MB)", "bytes", 1e-6),
    ]
    return render_template(
        "sweep.html", report=first, goal=goal, rows=rows, titles=_list_titles(first), charts=charts
    )


def format_sweep_summary(
    goal: str, reports: Mapping[str, Report], reference: Report | None = None
) -> str:
    """Return the table of `render_sweep_page` as plain text."""
    titles = _list_titles(next(iter(reports.values())))
    rows = _build_rows(goal, reports, reference, None)
    cells = [[row.label, *row.format_cells(), row.format_outcome()] for row in rows]
    lines = format_table([["", *titles, ""], *cells], f"<{'>' * len(titles)}<")
    return escape_control_characters("\n".join(lines))


def _list_titles(report: Report) -> list[str]:
    return [report.scoring.metric, format_latency_name(report), "speedup", "size", "change (95%)"]


def _build_rows(
    goal: str, reports: Mapping[str, Report], reference: Report | None, directory: str | None
) -> list[_Row]:
    rows = [_Row("original", "original", next(iter(reports.values())).before)]
    if reference:
        label = f"unpruned {reference.precision}"
        rows.append(_Row("reference", label, reference.after, reference, directory))
    for name, report in reports.items():
        label = f"{goal}={_format_goal_value(goal, report.settings.get(goal, name))}"
        rows.append(_Row("result", label, report.after, report, name))
    return rows


def _format_goal_value(goal: str, value: Any) -> str:
    if isinstance(value, list | tuple):
        return ":".join(map(str, value))
    if isinstance(value, int | float):
        return format_count(value, "B") if goal == "size" else f"{value:g}"
    return str(value)


def _build_chart(
    rows: list[_Row], report: Report, x_label: str, field: str, scale: float
) -> Chart | None:
    markers = [
        Marker(
            row.kind,
            scale * getattr(row.measurements, field),
            row.measurements.score,
            row.label.rpartition("=")[2],
            row.report.score_interval if row.report else None,
        )
        for row in rows
    ]
    return lay_out_chart(markers, x_label, report.scoring.metric, connects_results=True)
