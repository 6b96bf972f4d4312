import json
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from results import TOKEN_IDS, Tagger, build_edited_tagger, build_sample_report
from torch import nn

from prunus.data.batch import Batch
from prunus.pipeline.result import Result
from prunus.report import chart
from prunus.report.formatting import shorten_absolute_paths
from prunus.report.inspection import build_inspection
from prunus.report.schema import (
    ClassScore,
    GoalResult,
    HistoryEntry,
    LayerComparison,
    ScreenedModule,
    SpeedupFactors,
)
from prunus.report.summary import build_comparison_rows
from prunus.structure.groups import Pin


def build_report_containing(text, label):
    """Return a report with a class `label`, and `text` in every other user-defined string."""
    scoring = build_sample_report().scoring
    return build_sample_report(
        model=text,
        scoring=replace(scoring, metric=text, worst_classes=[ClassScore(label, 9, 8, 7)]),
        goals=[GoalResult(text, text, text, False, text)],
        runtime="openvino",
        gain=SpeedupFactors(1.5, 2, 2),
        history=[HistoryEntry(1, 1, 0, 90.0, 0, 5.0)],
        layers=[LayerComparison(text, 8, 0, 1, 0)],
        pins=[Pin(text, 1, text, text)],
        dropped=[text],
        screened_modules=[ScreenedModule(text, 0.25, 123.0, "not slow")],
        notes=[text],
        settings={"method": f"Hotspot(times={Path(text)!r})", "keep": [text], "path": Path(text)},
    )


def test_summary_shows_measurements_and_obstacle():
    missed_goal = GoalResult("speedup", "3x", "2.0x", False, "The rest is pinned.")
    result = Result(Tagger(), {}, build_sample_report(goals=[missed_goal]))
    assert not result.met
    for expected in ("-0.50 (95%: -1.25 to +0.25", "2.00x faster", "Not met: speedup", "is pinned"):
        assert expected in str(result)
        assert expected in result._repr_html_()


def test_summary_shows_lost_classes_and_secondary_scores():
    details = {"lost_classes": ["fraud"], "secondary_scores": {"exact match": (70.0, 62.5)}}
    scoring = replace(build_sample_report().scoring, **details)
    result = Result(Tagger(), {}, build_sample_report(scoring=scoring, collapsed=True))
    for expected in ("half of their score: fraud", "exact match", "-7.50"):
        assert expected in str(result)
        assert expected in result._repr_html_()


@pytest.mark.parametrize(("size", "expected"), [(80_000, "50.0% kept"), (200_000, "25.0% larger")])
def test_size_change_has_correct_direction(size, expected):
    report = build_sample_report(after=replace(build_sample_report().after, bytes=size))
    assert {row[0]: row[-1] for row in build_comparison_rows(report)}["size"] == expected


def test_untrusted_strings_are_escaped(tmp_path):
    text = "<script>\x1b[2J"
    result = Result(build_edited_tagger(), {}, build_report_containing(text, text))
    result.save(tmp_path / "out")
    page = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;" in page
    assert "6.00x" in page and "not slow" in page
    assert not any(part in page + result._repr_html_() for part in ("<script", "src=", 'href="h'))
    assert "\x1b" not in str(result)


def test_saved_report_keeps_class_labels_but_no_absolute_path(tmp_path):
    report = build_report_containing("/home/private user/net.py", "/m/09x0r")
    scoring = replace(report.scoring, lost_classes=["/m/05zppz"])
    Result(Tagger(), {}, replace(report, scoring=scoring, collapsed=True)).save(tmp_path / "out")
    for file_name in ("report.json", "report.html"):
        content = (tmp_path / "out" / file_name).read_text(encoding="utf-8")
        assert "net.py" in content
        assert "private" not in content
        assert "/m/09x0r" in content and "/m/05zppz" in content


@pytest.mark.parametrize("source", ["val", "test"])
def test_report_names_the_selecting_and_the_scored_samples(source):
    details = {"source": source, "selection_source": "val", "selection_rows": 1000}
    scoring = replace(build_sample_report().scoring, **details)
    result = Result(Tagger(), {}, build_sample_report(scoring=scoring))
    for text in (str(result), result._repr_html_()):
        assert f"Selected on val (1,000 samples), scored on {source} (872 samples)." in text
        assert ("Pass test" in text) == (source == "val")
    assert details.items() <= result.report.to_dict()["scoring"].items()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/models/bert/", "bert/"),
        ("/src/net.py:build", "net.py:build"),
        ("Read /a/x.csv and /b/y.csv (/c/net.py:3).", "Read x.csv and y.csv (net.py:3)."),
        ("Rewind(initial=PosixPath('/a (1)/b/w.pt'))", "Rewind(initial=PosixPath('w.pt'))"),
        (r"C:\Users\A B\w.pt or 'D:\\a\\w.pt' or C:/a/w.pt", "w.pt or 'w.pt' or w.pt"),
        (r"\\server\share\w.pt, file:///a/w.pt", "w.pt, w.pt"),
    ],
)
def test_absolute_paths_are_shortened(text, expected):
    assert shorten_absolute_paths(text) == expected


@pytest.mark.parametrize(
    "text", ["timm/resnet18", "./out/model.onnx", "https://example.org/a/b", "1 / 2", "*/head"]
)
def test_other_slashes_are_preserved(text):
    assert shorten_absolute_paths(text) == text


def test_report_json_is_strict(tmp_path):
    after = replace(build_sample_report().after, score=float("nan"))
    report = build_sample_report(after=after, settings={"loss": nn.MSELoss()})
    Result(Tagger(), {}, report).save(tmp_path / "out")
    saved = json.loads((tmp_path / "out/report.json").read_text(), parse_constant=pytest.fail)
    assert saved["after"]["score"] is None
    assert saved["settings"] == {"loss": "MSELoss"}
    assert {"score", "latency_ms", "macs", "params", "bytes"} <= saved["before"].keys()
    assert saved["met"] is False


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.tuples(st.floats(-1e9, 1e9), st.floats(1e-4, 1e5)), max_size=5))
def test_chart_points_are_within_bounds(candidates):
    history = [HistoryEntry(1, 1, 0, 99.0, 0, ms, change) for change, ms in candidates]
    points = chart.build_chart(build_sample_report(history=history)).points
    assert len(points) == len(candidates) + 2
    for point in points:
        assert chart.LEFT <= point.x <= chart.RIGHT and chart.TOP <= point.y <= chart.BOTTOM


def test_inspection_lists_costs_and_pins():
    pins = [Pin("head", 10, "an output of the model", "net.py:3")]
    inspection = build_inspection(
        Tagger().eval(), Batch((TOKEN_IDS,), size=2), widths=[], pins=pins, module_macs={"up": 2560}
    )
    cost = json.loads(json.dumps(inspection.to_dict()))["modules"][0]
    assert (cost["name"], cost["macs"], cost["bytes"]) == ("up", 2560, 4 * 288)
    assert "an output of the model (net.py:3)" in str(inspection)
