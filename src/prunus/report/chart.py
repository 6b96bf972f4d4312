"""Layout of a chart of score against cost, which templates/chart.html renders."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from prunus.report.formatting import format_score
from prunus.report.schema import Report

# At this width, text is legible on a phone, and two charts fit side by side on a desktop.
WIDTH, HEIGHT = 420, 280
LEFT, RIGHT, TOP, BOTTOM = 62, 402, 24, 236
_CHARACTER_WIDTH, _LINE_HEIGHT, _RADIUS = 7, 12, 5


@dataclass(frozen=True)
class Marker:
    """A model's cost `x` and score `y`, with the score's confidence `interval`.

    `kind` is "original", "reference", "candidate" or "result".
    """

    kind: str
    x: float
    y: float
    label: str = ""
    interval: tuple[float, float] | None = None


@dataclass(frozen=True)
class ChartPoint:
    """A marker in SVG coordinates."""

    x: float
    y: float
    kind: str
    title: str
    interval: list[float]


class Box(NamedTuple):
    """A rectangle in SVG coordinates."""

    left: float
    top: float
    right: float
    bottom: float

    def overlaps_box(self, other: "Box") -> bool:
        is_beside = self.right <= other.left or other.right <= self.left
        return not (is_beside or self.bottom <= other.top or other.bottom <= self.top)


@dataclass(frozen=True)
class Chart:
    """Ticks, markers, their labels and the `line` through the results, in SVG coordinates."""

    x_label: str
    y_label: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    points: list[ChartPoint]
    labels: list[tuple[Box, Marker]]
    line: list[tuple[float, float]]


def build_chart(report: Report) -> Chart | None:
    """Return the chart for `report`, or None if a score is not finite.

    The cost is latency if the scored candidates were timed, and otherwise MACs or weight density.
    """
    if not report.has_finite_scores:
        return None
    before, after = report.before, report.after
    entries = [entry for entry in report.history if entry.score is not None]
    if not report.predicted_for and (not entries or any(entry.latency_ms for entry in entries)):
        x_label, get_cost = "latency (ms)", lambda entry: entry.latency_ms
        entries = [entry for entry in entries if entry.latency_ms]
    elif min([after.macs, *(entry.macs for entry in entries)]) < before.macs:
        x_label, get_cost = "MACs (% of the original)", lambda entry: 100 * entry.macs / before.macs
    else:
        x_label, get_cost = "nonzero weights (%)", lambda entry: 100 * (1 - entry.sparsity)
    markers = [
        *(Marker("candidate", get_cost(e), before.score + e.score_change) for e in entries),
        Marker("original", get_cost(before), before.score, "original"),
        Marker("result", get_cost(after), after.score, "result", report.score_interval),
    ]
    return lay_out_chart(markers, x_label, report.scoring.metric)


def lay_out_chart(
    markers: Sequence[Marker], x_label: str, y_label: str, connects_results: bool = False
) -> Chart | None:
    """Return the chart of the `markers` whose scores are finite, or None if there are none."""
    markers = [marker for marker in markers if math.isfinite(marker.y)]
    if not markers:
        return None
    x_scale = _LinearScale([0, *(marker.x for marker in markers)], LEFT, RIGHT)
    y_scale = _LinearScale([y for m in markers for y in (m.y, *(m.interval or ()))], BOTTOM, TOP)
    points = [
        ChartPoint(
            x_scale.map_value(marker.x),
            y_scale.map_value(marker.y),
            marker.kind,
            f"{marker.label or marker.kind}: {format_score(marker.y)} at {marker.x:.4g}",
            [y_scale.map_value(y) for y in marker.interval or ()],
        )
        for marker in markers
    ]
    line = sorted((p.x, p.y) for p in points if p.kind == "result" and connects_results)
    labels = _position_labels(markers, points)
    return Chart(x_label, y_label, x_scale.ticks, y_scale.ticks, points, labels, line)


def _position_labels(
    markers: Sequence[Marker], points: Sequence[ChartPoint]
) -> list[tuple[Box, Marker]]:
    """Return a box beside each labelled marker that has room for one. Its title is the fallback."""
    labelled = [pair for pair in zip(markers, points, strict=True) if pair[0].label]
    occupied = [
        Box(p.x - _RADIUS, p.y - _RADIUS, p.x + _RADIUS, p.y + _RADIUS) for _, p in labelled
    ]
    labels = []
    for marker, point in labelled:
        width, gap = _CHARACTER_WIDTH * len(marker.label), _RADIUS + 1
        boxes = (
            Box(left, top, left + width, top + _LINE_HEIGHT)
            for top in (point.y - gap - _LINE_HEIGHT, point.y + gap, point.y - _LINE_HEIGHT / 2)
            for left in (point.x - gap - width, point.x + gap)
        )
        for box in boxes:
            is_inside = box.left >= LEFT and box.right <= WIDTH and box.bottom <= BOTTOM
            center = ((box.left + box.right) / 2, (box.top + box.bottom) / 2)
            distance = math.dist(center, (point.x, point.y))
            is_ambiguous = marker.kind == "result" and any(
                math.dist(center, (other.x, other.y)) < distance
                for _, other in labelled
                if other.kind == "result"
            )
            if is_inside and not is_ambiguous and not any(map(box.overlaps_box, occupied)):
                occupied.append(box)
                labels.append((box, marker))
                break
    return labels


class _LinearScale:
    """Maps a range that covers `values` onto `start` to `end`, with about five round ticks."""

    def __init__(self, values: list[float], start: float, end: float) -> None:
        low, high = min(values), max(values)
        margin = max(0, 1e-2 * abs(high) - (high - low)) / 2  # so that equal values are centered
        low, high = low - margin, high + margin
        min_step = (high - low) / 5 or 1
        unit = 10 ** math.floor(math.log10(min_step))
        step = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor >= min_step)
        first_index = math.floor(low / step)
        last_index = max(math.ceil(high / step), first_index + 1)
        self._low, self._start = first_index * step, start
        self._scale = (end - start) / ((last_index - first_index) * step)
        tick_values = [index * step for index in range(first_index, last_index + 1)]
        self.ticks = [(self.map_value(value), f"{value:.5g}") for value in tick_values]

    def map_value(self, value: float) -> float:
        """Return the SVG coordinate of `value`."""
        return round(self._start + (value - self._low) * self._scale, 1)
