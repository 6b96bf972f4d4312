"""Checks of the goals against the final measurements."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import nn

from prunus.config.goals import Goals
from prunus.report.advice import ROUNDING_TOLERANCE, Advisor
from prunus.report.formatting import format_count, format_score
from prunus.report.schema import GoalResult, Report
from prunus.tasks.task import Task
from prunus.transforms.pattern import satisfies_pattern


def check_goals(
    goals: Goals,
    report: Report,
    task: Task,
    model: nn.Module,
    keep: Sequence[str],
    *,
    obstacle: str = "",
    target: float | None = None,
) -> list[GoalResult]:
    """Return the outcome of each of `goals` for the measurements in `report`.

    `task` defines the drop in score. `model` and `keep` select the weights that must have the N:M
    pattern. `obstacle` is the reason why compression stopped, if the caller knows it. `target` is
    a score that the method was configured to reach, and is checked as an additional goal.
    """
    results = [
        *_check_structural_goals(goals, report),
        *_check_sparsity_goals(goals, report, model, keep),
        *_check_score_goals(goals, report, task, target),
    ]
    advisor = Advisor(goals, report, task, model, keep, obstacle)
    for index, result in enumerate(results):
        if not result.met:
            advice = advisor.explain_goal(result.name)
            results[index] = replace(result, obstacle=advice.obstacle, advice=advice.step)
    return results


def _check_structural_goals(goals: Goals, report: Report) -> Iterator[GoalResult]:
    before, after = report.before, report.after
    for name, max_fraction, count_before, count_after in (
        ("macs", goals.macs, before.macs, after.macs),
        ("params", goals.params, before.params, after.params),
    ):
        if max_fraction is not None:
            reached = f"{count_after / (count_before or 1):.1%}"
            is_met = count_after <= max_fraction * count_before
            yield GoalResult(name, f"at most {max_fraction:.1%}", reached, is_met)
    if goals.size is not None:
        limit, reached = format_count(goals.size, "B"), format_count(after.bytes, "B")
        yield GoalResult("size", f"at most {limit}", reached, after.bytes <= goals.size)
    if goals.speedup is not None:
        speedup = before.latency_ms / after.latency_ms
        reached = f"{speedup:.2f}x{' (predicted)' if report.predicted_for else ''}"
        yield GoalResult(
            "speedup", f"at least {goals.speedup:g}x", reached, speedup >= goals.speedup
        )


def _check_sparsity_goals(
    goals: Goals, report: Report, model: nn.Module, keep: Sequence[str]
) -> Iterator[GoalResult]:
    if goals.sparsity is not None:
        asked, reached = f"at least {goals.sparsity:.1%}", f"{report.after.sparsity:.1%}"
        is_met = report.after.sparsity >= goals.sparsity - ROUNDING_TOLERANCE
        yield GoalResult("sparsity", asked, reached, is_met)
    if goals.pattern is not None:
        asked = "{}:{}".format(*goals.pattern)
        is_met = satisfies_pattern(model, goals.pattern, keep)
        yield GoalResult("pattern", asked, asked if is_met else "not in every layer", is_met)


def _check_score_goals(
    goals: Goals, report: Report, task: Task, target: float | None
) -> Iterator[GoalResult]:
    score, scoring, is_finite = report.after.score, report.scoring, report.has_finite_scores
    if goals.max_drop is not None:
        drop = task.compute_drop(report.before.score, score)
        if scoring.implied_drop is not None:
            drop = max(drop, scoring.implied_drop)
        is_met = is_finite and drop <= goals.max_drop + ROUNDING_TOLERANCE
        yield GoalResult("max_drop", f"at most {goals.max_drop:g}", format_score(drop), is_met)
    if target is not None:
        is_met = is_finite and task.compute_drop(target, score) <= ROUNDING_TOLERANCE
        asked = f"{'at least' if scoring.higher_is_better else 'at most'} {target:g}"
        yield GoalResult("target", asked, format_score(score), is_met)
