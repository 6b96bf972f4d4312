"""What a job records for its report."""

import logging
from dataclasses import dataclass, field
from typing import Any

from prunus.structure.groups import Pin

logger = logging.getLogger(__name__)

MAX_DROP_OBSTACLE = "further pruning would have exceeded max_drop"
TIME_BUDGET_OBSTACLE = "time_budget ended the search"


@dataclass(eq=False)
class RunRecord:
    """The only mutable output of a method besides its model."""

    notes: list[str] = field(default_factory=list)
    history: list[dict[str, Any]] = field(default_factory=list)  # fields of the report's rounds
    pins: tuple[Pin, ...] | None = None  # those of the first analysis
    screened_modules: list[dict[str, Any]] = field(default_factory=list)  # hotspot's table
    obstacle: str | None = None  # why the method stopped before the goals, if it knows
    target_score: float | None = None  # a method's `target`, which is checked like a goal

    def add_note(self, note: str, obstacle: str | None = None) -> None:
        """Log `note` and keep it for the report, with the `obstacle` that it describes."""
        logger.debug(note)
        self.notes.append(note)
        self.obstacle = obstacle or self.obstacle
