"""Iterative pruning: prune a fraction, recover, and repeat until the goals hold."""

import itertools
import math
from collections.abc import Callable

from prunus.context.record import MAX_DROP_OBSTACLE
from prunus.execution.journal import sync_clock
from prunus.search.training_schedule import TrainingSchedule
from prunus.structure.pruning import CompressedModel

_LAST_ROUND_WEIGHT = 5  # the last round trains as long as this many of the others
_DEFAULT_REMAINING_ROUNDS = 8


def prune_in_rounds(
    schedule: TrainingSchedule,
    compressed: CompressedModel,
    prune_once: Callable[[CompressedModel, bool], CompressedModel | None],
    compute_excess: Callable[[CompressedModel], float],
    *,
    max_rounds: int | None = None,
    fraction: float = 1.0,
    on_miss: Callable[[], None] = lambda: None,
) -> CompressedModel:
    """Return `compressed` after pruning and training until `compute_excess` is at most 1.

    `prune_once(compressed, to_goal)` returns a smaller copy, or None if it can remove nothing.
    `to_goal` asks it to reach the goal in one round, because time is short. `on_miss` runs when
    a round's pruning misses the goal, before its training. A round that exceeds `max_drop` is
    reverted. The rounds use `fraction` of the remaining training.
    """
    context = schedule.context
    record, evaluator = context.record, context.evaluator
    excess, pruning_seconds, was_last = compute_excess(compressed), 0.0, False
    for round_number in itertools.count(1):
        if excess <= 1:
            break
        to_goal = context.time_budget.sync_expires_within(3 * pruning_seconds)
        if to_goal and (math.isinf(excess) or was_last):
            cause = "time_budget ended the rounds of pruning"
            record.add_note(f"{cause}.", cause)
            break
        was_last = context.time_budget.sync_expires_within()
        start = sync_clock()
        pruned = prune_once(compressed, to_goal)
        pruning_seconds = sync_clock() - start
        if pruned is None:
            cause = "nothing more could be removed within the method's settings"
            record.add_note(f"{cause.capitalize()}.", cause)
            if round_number > 1:
                schedule.run_round(compressed, fraction)
            break
        new_excess = compute_excess(pruned)
        remaining = _estimate_remaining_rounds(excess, new_excess)
        if max_rounds:
            remaining = min(remaining, max_rounds - round_number)
        if remaining:
            on_miss()
        schedule.run_round(pruned, fraction / (remaining + _LAST_ROUND_WEIGHT if remaining else 1))
        exceeds_max_drop = evaluator.exceeds_max_drop(pruned.model)
        if exceeds_max_drop and remaining and schedule.enabled:
            schedule.run_round(pruned, fraction / 2)
            exceeds_max_drop = evaluator.exceeds_max_drop(pruned.model)
        if exceeds_max_drop:
            note = f"Round {round_number} exceeded max_drop and was reverted."
            record.add_note(note, MAX_DROP_OBSTACLE)
            break
        compressed, excess = pruned, new_excess
        if not remaining:
            if 1 < excess < math.inf:
                cause = f"the method stopped at its limit of {max_rounds} round(s)"
                record.add_note(f"{cause.capitalize()}.", cause)
            break
    return compressed


def _estimate_remaining_rounds(excess_before: float, excess_after: float) -> int:
    """Return the number of further rounds, if each reduces the excess by the same factor."""
    if excess_after <= 1:
        return 0
    if not excess_after < excess_before < math.inf:
        return _DEFAULT_REMAINING_ROUNDS
    return math.ceil(math.log(excess_after) / math.log(excess_before / excess_after))
