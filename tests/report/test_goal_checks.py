import math
from dataclasses import replace

import pytest
from results import Tagger, build_sample_report

from prunus.config.goals import Goals
from prunus.report.goal_checks import check_goals
from prunus.report.summary import format_failure_warning, format_outcome
from prunus.tasks.task import Task


def check_scores(goals, before=91.0, after=90.5, higher_is_better=True, **options):
    """Return the sample report with these scores and with `goals` checked."""
    report, task = build_sample_report(), Task()
    task.higher_is_better = higher_is_better
    report = replace(
        report,
        before=replace(report.before, score=before),
        after=replace(report.after, score=after),
        scoring=replace(report.scoring, higher_is_better=higher_is_better),
    )
    return replace(report, goals=check_goals(goals, report, task, Tagger(), (), **options))


@pytest.mark.parametrize(
    ("name", "met_value", "missed_value"),
    [
        ("macs", 0.5, 0.499),
        ("params", 0.5, 0.499),
        ("size", 80_000, 79_999),
        ("speedup", 2, 2.01),
        ("max_drop", 0.5, 0.49),
    ],
)
def test_goal_is_met_exactly_up_to_its_limit(name, met_value, missed_value):
    assert check_scores(Goals(**{name: met_value})).met
    assert not check_scores(Goals(**{name: missed_value})).met


def test_collapsed_result_is_not_met():
    assert not build_sample_report(collapsed=True).met


@pytest.mark.parametrize("goals", [Goals(macs=0.5), Goals(max_drop=1)])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("stage", ["before", "after"])
def test_non_finite_score_is_never_met(goals, stage, value):
    report = check_scores(goals, **{stage: value})
    assert not report.met
    assert report.goals[0].met == (goals.max_drop is None)
    assert "not finite" in format_outcome(report)
    assert "not finite" in format_failure_warning(report)


@pytest.mark.parametrize(
    ("higher_is_better", "target", "expected"),
    [(True, 90.5, True), (True, 90.6, False), (False, 90.5, True), (False, 90.4, False)],
)
def test_method_target_is_checked_as_goal(higher_is_better, target, expected):
    report = check_scores(Goals(macs=0.5), higher_is_better=higher_is_better, target=target)
    assert [(goal.name, goal.met) for goal in report.goals] == [
        ("macs", True),
        ("target", expected),
    ]
