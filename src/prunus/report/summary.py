"""The text summary of a report."""

from pathlib import Path
from typing import Any

from prunus.report.formatting import (
    escape_control_characters,
    format_count,
    format_milliseconds,
    format_percentage,
    format_score,
    format_table,
)
from prunus.report.schema import GoalResult, Report, ScoreDetails
from prunus.serialization.manifest import REPORT_HTML_FILE
from prunus.structure.wrappers import FirstTokenBlock, MergeTokens, ResizeInput

_MIN_DISPLAYED_SPARSITY = 0.01
_MIN_TWO_DECIMAL_SCORE = 10
_MAX_PRINTED_ANSWERS, _MAX_TEXT_LENGTH = 1, 88


def format_outcome(report: Report) -> str:
    """Return whether `report` is met and, if not, the missed goals and any invalid score."""
    if report.met:
        return "Every goal was met."
    missed_names = ", ".join(goal.name for goal in report.goals if not goal.met)
    headline = f"Not met: {missed_names}." if missed_names else "Not met."
    return " ".join([headline, *_describe_score_failure(report)])


def format_failure_warning(report: Report) -> str:
    """Return the warning message for a `report` that is not met."""
    missed_goals = [
        f"{goal.name} should be {goal.asked} but is {goal.reached}. {format_advice(goal)}"
        for goal in report.goals
        if not goal.met
    ]
    return " ".join(["A goal was not met.", *missed_goals, *_describe_score_failure(report)])


def format_advice(goal: GoalResult) -> str:
    """Return the obstacle and the advice of the missed `goal` as sentences."""
    return f"Obstacle: {goal.obstacle}. {goal.advice}".rstrip()


def _describe_score_failure(report: Report) -> list[str]:
    metric, before, after = report.scoring.metric, report.before.score, report.after.score
    change = f"{metric} went from {before:.4g} to {after:.4g}"
    if not report.has_finite_scores:
        return [f"The score is not finite: {change}. Check the data and outputs for NaN or inf."]
    if lost_classes := ", ".join(report.scoring.lost_classes):
        change += f", and these classes lost over half of their score: {lost_classes}"
    if report.scoring.collapse_cause:
        change += f", and {report.scoring.collapse_cause}"
    step = "Relax the goals, set max_drop, or allow more training with time_budget or steps."
    if (report.after.macs, report.after.sparsity) == (report.before.macs, report.before.sparsity):
        step = "Use a higher precision." if report.precision.startswith("int") else step
    elif "max_drop" in report.settings:
        step = "Lower max_drop, or allow more training with time_budget or steps."
    return [f"The model collapsed: {change}. {step}"] if report.collapsed else []


def format_sample_sources(scoring: ScoreDetails) -> str:
    """Return a sentence that says which samples selected the model, and which scored it."""
    scored = f"{scoring.source} ({scoring.rows:,} samples)"
    if scoring.selection_source is None:
        return f"Scored on {scored}."
    selected = f"{scoring.selection_source} ({scoring.selection_rows:,} samples)"
    sentence = f"Selected on {selected}, scored on {scored}."
    if scoring.is_scored_on_selection:
        return f"{sentence} Pass test for a score that is independent of the selection."
    return sentence


def describe_edits(report: Report) -> list[str]:
    """Return a sentence for each kind of edit in `report.edits`."""

    def select_edits(tag: str) -> list[dict[str, Any]]:
        return [edit for edit in report.edits if edit["edit"] == tag]

    sentences = [
        "Resolution: the model resizes its input from {}x{} to {}x{}.".format(
            *edit["original"], *edit["size"]
        )
        for edit in select_edits(ResizeInput.edit)
    ]
    if merges := select_edits(MergeTokens.edit):
        before = max(edit["length"] for edit in merges)
        after = min(edit["length"] - edit["count"] for edit in merges)
        blocks = merges[0]["module"] if len(merges) == 1 else f"{len(merges)} blocks"
        sentences.append(
            f"Token merging: {before} tokens become {after}, by merging before {blocks}."
        )
    if blocks := ", ".join(edit["module"] for edit in select_edits(FirstTokenBlock.edit)):
        sentences.append(
            f"Dead computation: {blocks} returns only the first token, since the output reads no "
            "other. So does the backbone, if it is called alone."
        )
    return sentences


def describe_measurements(report: Report) -> list[str]:
    """Return sentences on the KL divergence, and on a latency that is not one measured call."""
    scoring, sentences = report.scoring, []
    divergences = [
        f"{value:.3g} on {text}"
        for value, text in (
            (scoring.kl_divergence, "the scored text"),
            (scoring.answer_kl_divergence, "the original's answers"),
        )
        if value is not None
    ]
    if divergences:
        sentences.append(
            f"KL divergence from the original, in nats per token: {', '.join(divergences)}."
        )
    is_improved = not scoring.higher_is_better and report.after.score < report.before.score
    if scoring.kl_divergence is not None and is_improved:
        sentences.append("A lower perplexity shows adaptation to this text, not a better model.")
    if report.new_tokens:
        prompt = f"{report.prompt_tokens} prompt tokens and " if report.prompt_tokens else ""
        sentences.append(f"Latency is that of generate: {prompt}{report.new_tokens} new tokens.")
    if report.predicted_for:
        sentences.append(f"Latency and speedup are predicted for {report.predicted_for}.")
    return sentences


def format_latency_name(report: Report) -> str:
    """Return "latency", or "predicted latency" if it comes from a latency table."""
    return "predicted latency" if report.predicted_for else "latency"


def format_score_changes(report: Report) -> list[str]:
    """Return the change of the score in `report`, and the two ends of its interval."""
    values = (report.after.score - report.before.score, report.scoring.low, report.scoring.high)
    is_large = abs(report.before.score) >= _MIN_TWO_DECIMAL_SCORE
    return [f"{value:+.2f}" if is_large else format_score(value, "+") for value in values]


def build_comparison_rows(report: Report) -> list[tuple[str, str, str, str]]:
    """Return (name, before, after, change) for each measurement in `report`."""
    before, after, scoring = report.before, report.after, report.scoring
    change, low, high = format_score_changes(report)
    rows = [
        (
            scoring.metric,
            format_score(before.score),
            format_score(after.score),
            f"{change} (95%: {low} to {high}, {scoring.rows:,} samples)",
        ),
        *(
            (metric, format_score(old), format_score(new), format_score(new - old, "+"))
            for metric, (old, new) in scoring.secondary_scores.items()
        ),
        (
            format_latency_name(report),
            format_milliseconds(before.latency_ms),
            format_milliseconds(after.latency_ms),
            _format_speedup(before.latency_ms / after.latency_ms),
        ),
    ]
    if before.first_token_ms and after.first_token_ms:
        old, new = before.first_token_ms, after.first_token_ms
        speedup = _format_speedup(old / new)
        rows.append(("first token", format_milliseconds(old), format_milliseconds(new), speedup))
    if before.tokens_per_second and after.tokens_per_second:
        old, new = before.tokens_per_second, after.tokens_per_second
        rows.append(("tokens/s", f"{old:,.1f}", f"{new:,.1f}", _format_speedup(new / old)))
    for name, count_before, count_after, unit in (
        ("MACs", before.macs, after.macs, ""),
        ("parameters", before.params, after.params, ""),
        ("size", before.bytes, after.bytes, "B"),
    ):
        change = _format_count_change(count_before, count_after)
        rows.append(
            (name, format_count(count_before, unit), format_count(count_after, unit), change)
        )
    if max(before.sparsity, after.sparsity) >= _MIN_DISPLAYED_SPARSITY:
        rows.append(("zero weights", f"{before.sparsity:.1%}", f"{after.sparsity:.1%}", ""))
    return rows


def _format_speedup(speedup: float) -> str:
    if speedup == 1:
        return "unchanged"
    return f"{speedup:.2f}x faster" if speedup > 1 else f"{1 / speedup:.2f}x slower"


def _format_count_change(before: int, after: int) -> str:
    if after > before:
        return f"{format_percentage(after - before, before)} larger"
    return f"{format_percentage(after, before)} kept"


def _shorten_text(text: str, keeps_end: bool) -> str:
    """Return `text` on one line, without its start if `keeps_end` and otherwise without its end."""
    line = " ".join(text.split())
    if len(line) <= _MAX_TEXT_LENGTH:
        return line
    return f"...{line[-_MAX_TEXT_LENGTH:]}" if keeps_end else f"{line[:_MAX_TEXT_LENGTH]}..."


def format_summary(report: Report, directory: str | None = None, usage: str | None = None) -> str:
    """Return the table, goals and notes of `report`, and the `usage` of its saved `directory`."""
    lines = format_table([("", "before", "after", ""), *build_comparison_rows(report)], "<>><")
    lines += [*describe_measurements(report), *describe_edits(report)]
    if report.scoring.selection_source is not None:
        lines.append(format_sample_sources(report.scoring))
    if (report.runtime, report.precision) != ("torch", "original"):
        lines.append(f"Measured in {report.runtime}, at {report.precision} precision.")
        if gain := report.gain:
            lines.append(
                f"Against eager PyTorch: {gain.runtime:.2f}x from the runtime, "
                f"{gain.pruning:.2f}x from pruning, {gain.precision:.2f}x from precision."
            )
    for answer in report.scoring.answers[:_MAX_PRINTED_ANSWERS]:
        lines.append("")
        for name, text in vars(answer).items():
            lines.append(f"{name:>6}: {_shorten_text(text, keeps_end=name == 'prompt')}")
    lines += ["", format_outcome(report)]
    for goal in report.goals:
        line = f"  {goal.name}: asked {goal.asked}, reached {goal.reached}."
        lines.append(line if goal.met else f"{line}\n    {format_advice(goal)}")
    lines += [f"Note: {note}" for note in report.notes]
    if directory is not None:
        page = Path(directory, REPORT_HTML_FILE)
        lines += ["", f"Saved to {directory}. The full report is {page}", "", usage or ""]
    return escape_control_characters("\n".join(lines))
