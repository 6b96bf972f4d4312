import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from results import Tagger, build_sample_report
from torch import nn

import prunus
from prunus.config.goals import Goals
from prunus.context.record import MAX_DROP_OBSTACLE, TIME_BUDGET_OBSTACLE
from prunus.errors import PrunusWarning
from prunus.report.goal_checks import check_goals
from prunus.report.schema import HistoryEntry
from prunus.search.max_drop import REJECTED_CANDIDATE_OBSTACLE
from prunus.structure.groups import Pin
from prunus.tasks.task import Task

SAMPLE = build_sample_report()  # half of each cost, and a drop of 0.5
PINS = [
    Pin("a", 6, "custom op", ""),
    Pin("head", 100, "it is an output of the model", ""),
    Pin("b", 6, "custom op", ""),
    Pin("c", 8, "another op", ""),
]
ROUND_TIMEOUT = "time_budget ended the rounds of pruning"


def explain_first_goal(goals, obstacle="", model=None, target=None, **fields):
    """Return the obstacle and the advice of the first missed goal, as one string."""
    for name in fields.keys() & {"before", "after", "scoring"}:
        fields[name] = replace(getattr(SAMPLE, name), **fields[name])
    task, report = Task(), replace(SAMPLE, **fields)
    task.higher_is_better = True
    results = check_goals(
        Goals(**goals), report, task, model or Tagger(), (), obstacle=obstacle, target=target
    )
    assert all(bool(goal.obstacle) == bool(goal.advice) != goal.met for goal in results)
    return next(f"{goal.obstacle}. {goal.advice}" for goal in results if not goal.met)


def build_rejection(macs, drop, **fields):
    """Return the arguments for a search whose first candidate had `macs` and lost `drop`."""
    history = [HistoryEntry(1, macs, score=91 - drop, score_change=-drop)]
    return {"obstacle": REJECTED_CANDIDATE_OBSTACLE, "history": history, **fields}


def build_parametrized_model():
    return nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)))


ON_VAL = {"selection_source": "val", "selection_rows": 872}
CASES = {
    "pinned": ({"macs": 0.1}, {"pins": PINS}, ["a cannot be pruned: custom op", "macs=0.5"]),
    "kept": ({"params": 0.1}, {"pins": [Pin("a", 6, "`keep` names a", "")]}, ["Shorten keep"]),
    "uniform": ({"params": 0.1}, {"settings": {"uniform": True}}, ["uniform=False"]),
    "method": ({"macs": 0.1}, {"settings": {"method": "hotspot"}}, ['method="auto"']),
    "exhausted": (
        {"macs": 0.1},
        {"obstacle": "nothing more was left", "pins": PINS},
        ["custom op"],
    ),
    "round limit": ({"macs": 0.1}, {"obstacle": "a limit"}, ["a limit", "method's settings"]),
    "round timeout": ({"macs": 0.1, "speedup": 3}, {"obstacle": ROUND_TIMEOUT}, ["Raise time_"]),
    "search timeout": ({"speedup": 3}, {"obstacle": TIME_BUDGET_OBSTACLE}, ["Raise time_budget"]),
    "timeout of another goal": (
        {"macs": 0.1, "speedup": 3},
        {"obstacle": TIME_BUDGET_OBSTACLE},
        ["can remove no more"],
    ),
    "reverted round": (
        {"sparsity": 0.9, "max_drop": 1},
        {"obstacle": MAX_DROP_OBSTACLE, "settings": {"recover": "refit"}},
        ["exceeded max_drop", 'recover="distill"'],
    ),
    "rejected candidate": (
        {"macs": 0.1, "max_drop": 1},
        build_rejection(200_000, 3.25),
        ["lost 3.25", "max_drop above 3.25"],
    ),
    "rejected for speedup": (
        {"speedup": 3, "max_drop": 1},
        build_rejection(200_000, 3.25),
        ["lost 3.25", "speedup=2"],
    ),
    "rejected and unreachable": (
        {"macs": 0.1, "max_drop": 1},
        build_rejection(900_000, 3.25, pins=PINS),
        ["at 45.0% the method can remove no more", "custom op", "reaches 45.0% at best"],
    ),
    "rejected for another goal": (
        {"macs": 0.1, "max_drop": 1},
        build_rejection(1_000_000, 3.25, pins=PINS),
        ["custom op"],
    ),
    "rejected for the margin": (
        {"macs": 0.1, "max_drop": 1},
        build_rejection(200_000, 0.5, scoring=ON_VAL),
        ["sampling error of 872 samples", "more samples as val"],
    ),
    "float file": ({"size": 1000}, {}, ['precision="int8"', "size=80000"]),
    "int8 file": ({"size": 1000}, {"precision": "int8"}, ['precision="int4"']),
    "zeros in a file": ({"size": 1000, "sparsity": 0.5}, {"runtime": "openvino"}, ["zero weights"]),
    "overhead": ({"speedup": 3}, {}, ["does not shrink", 'runtime="auto"', "speedup=2"]),
    "timing noise": (
        {"speedup": 2.1},
        {"before": {"latency_high_ms": 8.4}, "after": {"latency_low_ms": 3.9}},
        ["noise", "idle machine"],
    ),
    "parametrized sparsity": (
        {"sparsity": 0.5},
        {"model": build_parametrized_model()},
        ["stay dense", "Remove the parametrization"],
    ),
    "parametrized pattern": (
        {"pattern": "2:4", "max_drop": 1},
        {"model": build_parametrized_model(), "obstacle": MAX_DROP_OBSTACLE},
        ["stay dense"],
    ),
    "indivisible": (
        {"pattern": "2:4"},
        {"model": nn.Sequential(nn.Linear(6, 8))},
        ["multiple of 4"],
    ),
    "test differs": (
        {"max_drop": 0.1},
        {"scoring": ON_VAL | {"source": "test"}},
        ["on test is worse than val predicted", "val resembles test"],
    ),
    "search scored a subset": (
        {"max_drop": 0.1},
        {"scoring": ON_VAL | {"selection_rows": 100}},
        ["than the search estimated", "Raise time_budget"],
    ),
    "divergence": ({"max_drop": 1}, {"scoring": {"implied_drop": 2}}, ["KL divergence"]),
    "quantization": (
        {"max_drop": 0.1},
        {"precision": "int4", "after": {"macs": 2_000_000, "params": 40_000}},
        ["int4 alone", 'precision="auto"'],
    ),
    "automatic quantization on a small test": (
        {"max_drop": 0.1},
        {
            "precision": "int8",
            "after": {"macs": 2_000_000, "params": 40_000},
            "settings": {"requested_precision": "auto"},
            "scoring": ON_VAL | {"source": "test", "rows": 4},
        },
        ["on test is worse than val predicted", "Score more than 4 samples"],
    ),
    "not finite": ({"max_drop": 1}, {"after": {"score": math.nan}}, ["not finite", "NaN"]),
    "target": ({}, {"target": 95}, ["method's target", "more training"]),
}


@pytest.mark.parametrize(("goals", "arguments", "expected"), CASES.values(), ids=CASES)
def test_advice_names_obstacle_and_step(goals, arguments, expected):
    text = explain_first_goal(goals, **arguments)
    assert all(part in text for part in expected), text


@pytest.mark.parametrize(
    ("case", "unrelated"),
    [
        ("rejected for another goal", "max_drop"),
        ("parametrized pattern", "max_drop"),
        ("timeout of another goal", "time_budget"),
    ],
)
def test_recorded_reason_is_not_blamed_for_an_unrelated_goal(case, unrelated):
    goals, arguments, _ = CASES[case]
    assert unrelated not in explain_first_goal(goals, **arguments)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.integers(10_000, 1_900_000))
def test_suggested_value_is_met_by_the_result(macs):
    text = explain_first_goal({"macs": 0.001}, after={"macs": macs})
    suggested = float(text.rpartition("macs=")[2].rstrip("."))
    assert macs / 2_000_000 <= suggested <= 1.01 * macs / 2_000_000


def test_job_blames_keep_although_max_drop_rejected_a_candidate():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(16, 16) if i % 2 == 0 else nn.ReLU() for i in range(5)))
    options = {"macs": 0.1, "max_drop": 0, "keep": "0", "recover": "none"}
    with pytest.warns(PrunusWarning, match="`keep` names 0.*Shorten keep"):
        result = prunus.compress(model, torch.randn(200, 16), **options)
    assert "Raise max_drop" not in result.report.goals[0].advice
