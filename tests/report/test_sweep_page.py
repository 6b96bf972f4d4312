import itertools
import math
import re
from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st
from results import build_sample_report

from prunus.report import chart
from prunus.report.schema import Answer
from prunus.report.summary import format_summary
from prunus.report.sweep import format_sweep_summary, render_sweep_page


def build_point(macs, score=90.0, **fields):
    after = replace(build_sample_report().after, score=score, latency_ms=8 * macs)
    return build_sample_report(after=after, settings={"macs": macs}, **fields)


def test_page_plots_and_links_each_point():
    reports = {"a #1": build_point(0.25), "<b>": build_point(0.5), "nan": build_point(1, math.nan)}
    reference = build_point(0.75, precision="int8")
    page = render_sweep_page("macs", reports, reference, "int8")
    links = re.findall('href="./(.*?)/report.html"', page)
    assert links == ["int8", "a%20%231", "%3Cb%3E", "nan"]
    markers = re.findall(r'<circle class="(\w+)" cx="(.*?)"', page)
    assert [kind for kind, _ in markers] == 2 * ["original", "reference", "result", "result"]
    positions = [float(x) - chart.LEFT for _, x in markers[:4]]
    assert [x / positions[0] for x in positions] == [1, 0.75, 0.25, 0.5]
    summary = format_sweep_summary("macs", reports, reference)
    assert re.search(r"macs=0.25 +90.00 +2 ms +4.00x +80 kB +-1.00 .* Met", summary)
    assert "unpruned int8" in summary and "not finite" in summary


def test_predicted_latency_is_labelled_everywhere():
    report = build_point(0.5, predicted_for="a server")
    assert render_sweep_page("macs", {"a": report}).count("predicted latency") >= 2
    assert "predicted latency" in format_sweep_summary("macs", {"a": report})
    assert "predicted for a server" in format_summary(report)


def test_summary_shows_generation_figures_and_escapes_answers():
    sample = build_sample_report()
    answers = [Answer("/a/b \x1b[2J", "yes", "no")]
    report = build_sample_report(
        before=replace(sample.before, first_token_ms=3, tokens_per_second=10),
        after=replace(sample.after, first_token_ms=1, tokens_per_second=25),
        scoring=replace(sample.scoring, kl_divergence=0.125, answers=answers),
        new_tokens=32,
    )
    summary = format_summary(report)
    for expected in ("3.00x faster", "2.50x faster", "32 new tokens", "0.125 on", "after: no"):
        assert expected in summary
    assert "\x1b" not in summary
    assert report.to_dict()["scoring"]["answers"][0]["prompt"] == answers[0].prompt


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.tuples(st.floats(1e-3, 10), st.floats(80, 90)), min_size=1, max_size=12))
def test_chart_labels_neither_overlap_nor_leave_the_chart(values):
    markers = [chart.Marker("result", x, y, "0.25") for x, y in values]
    boxes = [box for box, _ in chart.lay_out_chart(markers, "x", "y").labels]
    assert boxes or len(values) > 1
    assert not any(a.overlaps_box(b) for a, b in itertools.combinations(boxes, 2))
    assert all(box.top >= 0 and box.right <= chart.WIDTH for box in boxes)
