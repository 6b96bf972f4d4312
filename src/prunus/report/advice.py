"""Why a goal was missed, and a step that helps.

A method records one reason why it stopped. That reason is given only for the goals that it can
have affected, and the rest is inferred from the measurements.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from typing import NamedTuple

from torch import nn

from prunus.config.goals import Goals
from prunus.context.record import MAX_DROP_OBSTACLE, TIME_BUDGET_OBSTACLE
from prunus.measure.size import find_parametrized_weights
from prunus.report.formatting import format_score
from prunus.report.inspection import group_pins_by_reason
from prunus.report.schema import HistoryEntry, Report
from prunus.search.max_drop import REJECTED_CANDIDATE_OBSTACLE
from prunus.structure.groups import Pin
from prunus.tasks.task import Task
from prunus.transforms.pattern import find_incompatible_weights

ROUNDING_TOLERANCE = 1e-9
_COUNTED_GOALS = ("macs", "params", "sparsity")  # Each entry of the history has these.
_MEASURED_GOALS = ("size", "speedup")  # These are met by a search that time_budget can end.
_METHOD_STEPS = ("relax the method's settings", 'use method="auto"')
_OUTPUT_PIN = "it is an output of the model"


class Advice(NamedTuple):
    """The `obstacle`, as a clause, and the `step` that addresses it, as a sentence."""

    obstacle: str
    step: str


@dataclass(frozen=True)
class Advisor:
    """Explains the missed `goals` of `report`. `recorded` is why the method stopped, if it said."""

    goals: Goals
    report: Report
    task: Task
    model: nn.Module
    keep: Sequence[str]
    recorded: str = ""

    def explain_goal(self, name: str) -> Advice:
        """Return the advice for the missed goal `name`, which may also be a method's "target"."""
        if name in ("max_drop", "target"):
            return self._explain_score(name)
        return (
            self._explain_weights(name)
            or self._explain_stop(name)
            or self._explain_deployment(name)
            or self._explain_limit(name)
        )

    def _explain_weights(self, name: str) -> Advice | None:
        """Return the advice if some weights cannot take the zeros that the goal `name` needs."""
        parametrized = ", ".join(find_parametrized_weights(self.model, self.keep))
        # Under sparsity the other weights make up for these, unless the method stopped early.
        if parametrized and (name == "pattern" or (name == "sparsity" and not self.recorded)):
            return Advice(
                f"the parametrized weights {parametrized} stay dense",
                "Remove the parametrization, or list those modules in keep.",
            )
        if name == "pattern" and not self.recorded and (pattern := self.goals.pattern):
            names = find_incompatible_weights(self.model, pattern, self.keep)
            obstacle = f"the input count of {', '.join(names)} is not a multiple of {pattern[1]}"
            return Advice(obstacle, "Use sparsity, or another pattern.") if names else None
        return None

    def _explain_stop(self, name: str) -> Advice | None:
        """Return the advice if the recorded reason is what kept the method from the goal `name`."""
        recorded, alternative = self.recorded, self._suggest_value(name)
        if recorded in (MAX_DROP_OBSTACLE, REJECTED_CANDIDATE_OBSTACLE):
            return self._explain_rejection(name)
        has_search = any(getattr(self.goals, goal) for goal in _MEASURED_GOALS)
        if recorded == TIME_BUDGET_OBSTACLE and has_search and name not in _MEASURED_GOALS:
            return None
        if recorded.startswith("time_budget"):
            return Advice(recorded, _join_steps("raise time_budget", alternative))
        if not recorded or recorded.startswith("nothing more"):  # A pin may be the cause.
            return None
        return Advice(recorded, _join_steps(*_METHOD_STEPS, alternative))

    def _explain_rejection(self, name: str) -> Advice | None:
        """Return the advice for a candidate that `max_drop` rejected, unless it missed `name`."""
        report, max_drop = self.report, self.goals.max_drop
        scored = [entry for entry in report.history if entry.score is not None]
        reaching = [entry for entry in scored if self._meets_count(name, entry)]
        is_goal_level = self.recorded == REJECTED_CANDIDATE_OBSTACLE
        if is_goal_level and name in _COUNTED_GOALS and not reaching:
            return self._explain_smallest_candidate(name, scored)
        if is_goal_level and name not in _COUNTED_GOALS:
            # The search starts with the candidate for the goals, and may score it repeatedly.
            costs = [(entry.macs, entry.params, round(entry.sparsity, 3)) for entry in scored]
            reaching = [e for e, cost in zip(scored, costs, strict=True) if cost == costs[0]]
        training = "allow more training with time_budget or steps"
        if report.settings.get("recover") in ("none", "refit"):
            training = 'train with recover="distill"'
        alternative = self._suggest_value(name)
        if not reaching or max_drop is None:
            return Advice(MAX_DROP_OBSTACLE, _join_steps("raise max_drop", training, alternative))
        baseline = report.before.score
        drop = min(self.task.compute_drop(baseline, baseline + e.score_change) for e in reaching)
        lost = f"the candidate for this goal lost {format_score(drop)}, which exceeded max_drop"
        if drop > max_drop:
            step = f"raise max_drop above {_round_value(drop, ROUND_CEILING)}"
            return Advice(lost, _join_steps(step, training, alternative))
        margin = f"the sampling error of {report.scoring.selection_rows or 0:,} samples"
        if report.precision.startswith("int"):
            margin += " and for quantization"
        return Advice(
            f"{lost} only with the margin for {margin}",
            _join_steps(self._suggest_samples(), "raise max_drop"),
        )

    def _explain_smallest_candidate(self, name: str, scored: list[HistoryEntry]) -> Advice | None:
        """Return the advice if no value of `max_drop` meets `name`, but a higher one helps."""
        if name == "sparsity" or not scored:
            return None
        smallest = min(getattr(entry, name) for entry in scored)
        if smallest >= getattr(self.report.after, name):
            return None
        limit, fraction = self._explain_limit(name), smallest / getattr(self.report.before, name)
        obstacle = f"at {fraction:.1%} {limit.obstacle}; that candidate also exceeded max_drop"
        return Advice(obstacle, f"{limit.step} A higher max_drop reaches {fraction:.1%} at best.")

    def _explain_deployment(self, name: str) -> Advice | None:
        """Return the advice if the final timing or file is what missed the goal `name`."""
        report, before, after = self.report, self.report.before, self.report.after
        if name == "speedup" and before.latency_high_ms and after.latency_low_ms:
            is_changed = before.latency_ms != after.latency_ms
            best_speedup = before.latency_high_ms / after.latency_low_ms
            if is_changed and best_speedup >= (self.goals.speedup or 0):
                step = "Rerun on an idle machine, or ask for a higher speedup as a margin."
                return Advice("the shortfall is within the noise of the final timing", step)
        if name == "size" and self.goals.sparse and report.runtime != "torch":
            return Advice(
                f"{report.runtime} files store zero weights like any others",
                _join_steps('use runtime="torch"', *self._suggest_precision(name)),
            )
        return None

    def _explain_limit(self, name: str) -> Advice:
        """Return the advice for a goal beyond what the method can remove."""
        report, steps = self.report, list[str]()
        obstacle = "the method can remove no more"
        if name == "speedup":
            obstacle = "the remaining latency does not shrink with the widths that can be pruned"
        pins = [pin for pin in report.pins if pin.reason != _OUTPUT_PIN]
        if pins and name not in ("sparsity", "pattern"):
            obstacle += f"; {(description := _describe_largest_pin(pins))}"
            is_kept = "`keep`" in description
            steps.append("shorten keep" if is_kept else "see the pinned widths in prunus.inspect")
        if report.settings.get("uniform"):
            steps.append("allow uneven layers with uniform=False")
        if not str(report.settings.get("method", "auto")).lower().startswith("auto"):
            steps += _METHOD_STEPS
        if name == "speedup" and report.runtime == "torch":
            steps.append('try runtime="auto"')
        steps += [*self._suggest_precision(name), self._suggest_value(name)]
        return Advice(obstacle, _join_steps(*steps))

    def _explain_score(self, name: str) -> Advice:
        report, scoring = self.report, self.report.scoring
        score = f"the score on {scoring.source}"
        if not report.has_finite_scores:
            return Advice(f"{score} is not finite", "Check the data and outputs for NaN or inf.")
        if name == "target":
            step = (
                "Allow more training with time_budget or steps, or relax the target or the goals."
            )
            return Advice(f"{score} is worse than the method's target", step)
        before, after = report.before, report.after
        is_pruned = (after.macs, after.params) != (before.macs, before.params) or self.goals.sparse
        # With "auto", quantization has passed on the selection split, like any candidate.
        is_requested = report.settings.get("requested_precision") != "auto"
        if not is_pruned and report.precision.startswith("int") and is_requested:
            step = _join_steps('use precision="auto" or "original"', "raise max_drop")
            return Advice(f"nothing was pruned, and {report.precision} alone exceeds it", step)
        if (scoring.implied_drop or 0) > max(self.task.compute_drop(before.score, after.score), 0):
            score = "the perplexity that the KL divergence implies"
        source = scoring.selection_source or "the holdout split"
        steps = [self._suggest_samples(), "lower max_drop to leave a margin"]
        if scoring.is_scored_on_selection:
            return Advice(f"{score} is worse than the search estimated", _join_steps(*steps))
        steps.insert(0, f"check that {source} resembles {scoring.source}")
        if scoring.rows < (scoring.selection_rows or 0):
            steps.insert(0, f"score more than {scoring.rows:,} samples")
        return Advice(f"{score} is worse than {source} predicted", _join_steps(*steps))

    def _meets_count(self, name: str, entry: HistoryEntry) -> bool:
        if name not in _COUNTED_GOALS:
            return False
        limit = getattr(self.goals, name)
        if name == "sparsity":
            return entry.sparsity >= limit - ROUNDING_TOLERANCE
        return getattr(entry, name) <= limit * getattr(self.report.before, name)

    def _suggest_samples(self) -> str:
        scoring = self.report.scoring
        if scoring.is_scored_on_selection and (scoring.selection_rows or 0) < scoring.rows:
            return f"raise time_budget, so that the search scores all {scoring.rows:,} samples"
        return "pass more samples as val"

    def _suggest_precision(self, name: str) -> list[str]:
        precision = self.report.precision
        if name == "size" and precision != "int4":
            return [f'use precision="{"int4" if precision == "int8" else "int8"}"']
        is_untried = self.report.settings.get("requested_precision") != "auto"
        return ['try precision="auto"'] if name == "speedup" and is_untried else []

    def _suggest_value(self, name: str) -> str:
        """Return the step of asking for what was reached, if that is a valid goal."""
        before, after = self.report.before, self.report.after
        if name == "size":
            return f"ask for size={_round_value(after.bytes, ROUND_CEILING)}"
        if name in ("macs", "params"):
            fraction = getattr(after, name) / (getattr(before, name) or 1)
            return f"ask for {name}={_round_value(fraction, ROUND_CEILING)}" * (0 < fraction < 0.99)
        speedup = before.latency_ms / after.latency_ms
        value, minimum = (speedup, 1.01) if name == "speedup" else (after.sparsity, 0.01)
        is_valid = name != "pattern" and value > minimum
        return f"ask for {name}={_round_value(value, ROUND_FLOOR)}" * is_valid


def _round_value(value: float, rounding: str) -> str:
    """Return `value` with three significant digits, rounded in the direction `rounding`."""
    return f"{Context(3, rounding).create_decimal(f'{value:.12g}').normalize():f}"


def _join_steps(*steps: str) -> str:
    """Return the nonempty `steps` as one sentence of alternatives."""
    *others, last = [step for step in steps if step] or ["relax this goal"]
    sentence = f"{', '.join(others)}, or {last}." if others else f"{last}."
    return sentence[0].upper() + sentence[1:]


def _describe_largest_pin(pins: Sequence[Pin]) -> str:
    """Return a clause with the reason that pins the most outputs among `pins`."""
    groups = group_pins_by_reason(pins)
    reason = max(groups, key=lambda reason: sum(pin.size for pin in groups[reason]))
    return f"{groups[reason][0].module or 'the model'} cannot be pruned: {reason}"
