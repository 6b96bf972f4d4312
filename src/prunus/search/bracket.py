"""Root finding for the highest compression level within `max_drop`, from few costly trials.

The drop grows roughly as a power of the level, so each trial predicts the next level.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class _BracketConfig:
    default_exponent: float = 2.0
    max_growth: float = 2.2  # of the level, before any trial has failed
    tolerance: float = 0.02
    target_drop_ratio: float = 0.85


_CONFIG = _BracketConfig()


class Trial(NamedTuple):
    level: float
    drop_ratio: float  # the drop divided by the allowed drop


@dataclass
class Bracket:
    """The highest trial that passed and the lowest that failed."""

    passed: Trial = Trial(0.0, 0.0)  # noqa: RUF009
    failed: Trial | None = None

    def add_trial(self, level: float, drop_ratio: float) -> None:
        """Record that the candidate at `level` had `drop_ratio` times the allowed drop."""
        if drop_ratio <= 1:
            self.passed = max(self.passed, Trial(level, drop_ratio))
        else:
            self.failed = Trial(level, drop_ratio)

    def propose_level(self) -> float | None:
        """Return the level to try next, or None once the bracket has converged."""
        low, low_ratio = self.passed
        high, high_ratio = self.failed or (1.0, math.nan)
        if low == 1 or (self.failed and high - low < _CONFIG.tolerance):
            return None
        exponent = _CONFIG.default_exponent
        if self.failed is None:
            growth = (_CONFIG.target_drop_ratio / max(low_ratio, 1e-9)) ** (1 / exponent)
            return min(1.0, max(low * min(growth, _CONFIG.max_growth), low + 2 * _CONFIG.tolerance))
        if low > 0 and low_ratio > 0.1 and math.isfinite(high_ratio):
            exponent = math.log(high_ratio / low_ratio) / math.log(high / low)
        estimate = high * (_CONFIG.target_drop_ratio / high_ratio) ** (1 / exponent)
        return min(max(estimate, low + 0.25 * (high - low)), high - 0.25 * (high - low))
