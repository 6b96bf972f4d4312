"""The deadline of a job, and estimates of the work that fits before it."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import nn

from prunus.calibration.autocast import NO_AUTOCAST, AutocastConfig
from prunus.data.batch import Batch, compute_mean_token_count
from prunus.execution import progress, ranks
from prunus.execution.journal import record_observation, sync_clock
from prunus.measure.latency import measure_seconds


class TimeBudget:
    """Tracks `seconds` of wall time, of which `spent_seconds` have passed already.

    Every method reads the clock of rank 0, so all ranks must call them in the same order. Work is
    estimated from `model` on `batches`. A job with fixed `steps` must be reproducible, so its
    budget is not `binding`.
    """

    def __init__(
        self,
        seconds: float,
        model: nn.Module,
        batches: Sequence[Batch],
        *,
        binding: bool = True,
        spent_seconds: float = 0.0,
    ) -> None:
        self.binding, self._seconds, self._model = binding, seconds, model
        self._start = sync_clock() - record_observation("preparing", lambda: spent_seconds)
        self._reserved_seconds = 0.0
        self._show_remaining(spent_seconds)
        # Batches that are grouped by length differ tenfold in cost.
        length = compute_mean_token_count(batches)
        self._typical_batch = min(batches, key=lambda batch: abs(batch.mean_token_count - length))
        self._batch_seconds: dict[AutocastConfig, float] = {}

    def sync_elapsed_seconds(self) -> float:
        """Return the seconds of the budget that have been used."""
        elapsed = sync_clock() - self._start
        self._show_remaining(elapsed)
        return elapsed

    def _show_remaining(self, elapsed: float) -> None:
        progress.set_remaining_seconds(self._seconds - elapsed if self.binding else None)

    def sync_remaining_seconds(self) -> float:
        """Return the seconds until the deadline, less those that are reserved."""
        return max(0.0, self._seconds - self._reserved_seconds - self.sync_elapsed_seconds())

    def sync_expires_within(self, seconds: float = 0.0) -> bool:
        """Return whether the budget is binding and has no more than `seconds` left."""
        return self.binding and self.sync_remaining_seconds() <= seconds

    def reserve_seconds(self, seconds: float) -> None:
        """Reserve `seconds` for the final export, replacing the previous reservation."""
        self._reserved_seconds = seconds

    @contextmanager
    def pause_clock(self) -> Iterator[None]:
        """Exclude the duration of the block from the budget."""
        start = sync_clock()
        progress.set_remaining_seconds(None)
        yield
        elapsed = start - self._start
        self._start += sync_clock() - start
        self._show_remaining(elapsed)

    @torch.no_grad()
    def estimate_sample_count(
        self, time_fraction: float, autocast: AutocastConfig = NO_AUTOCAST
    ) -> float:
        """Return how many samples the model runs in `time_fraction` of the remaining time."""
        if not self.binding:
            return math.inf
        if autocast not in self._batch_seconds:
            run_batch = partial(autocast.run_model, self._model, self._typical_batch)
            self._batch_seconds[autocast] = record_observation(
                "pass", partial(measure_seconds, run_batch)
            )
        sample_seconds = (
            self._batch_seconds[autocast] / self._typical_batch.size / ranks.get_world_size()
        )
        return time_fraction * self.sync_remaining_seconds() / max(sample_seconds, 1e-9)
