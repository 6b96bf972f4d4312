"""Resuming by replay: the result of each expensive or nondeterministic step is saved to disk.

A job is deterministic except for its clock and its timings, which are steps too. A second run
therefore takes the same branches, reads each finished step from disk, and computes the rest.
"""

import io
import logging
import os
import shutil
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch

from prunus.errors import PrunusError, PrunusWarning, summarize_error
from prunus.execution import ranks

logger = logging.getLogger(__name__)

T = TypeVar("T")
_STEPS_DIRECTORY, _OBSERVATION_PREFIX = "steps", "observed-"


@dataclass
class Journal:
    """The directory and the clock of one job."""

    directory: Path
    is_writable: bool = True
    # Added to the system clock, so that the job clock continues from its last saved value.
    clock_offset: float = 0.0

    def read_clock(self) -> float:
        """Return the job clock of this process, in seconds."""
        return time.monotonic() + self.clock_offset


@dataclass(frozen=True)
class JournalEntry:
    """One value, stored at `path` + ".pt". The directory `path` holds its nested steps."""

    journal: Journal
    path: Path
    child_counts: Counter[str] = field(default_factory=Counter)

    def create_child(self, name: str) -> "JournalEntry":
        """Return the entry of the next nested step called `name`."""
        self.child_counts[name] += 1
        return JournalEntry(self.journal, self.path / f"{name}-{self.child_counts[name]}")

    def read_value(self, allowed_classes: Sequence[type] = ()) -> tuple[Any] | None:
        """Return the saved value in a 1-tuple, or None. It may contain `allowed_classes`."""
        file = self.path.with_suffix(".pt")
        if not ranks.run_on_rank_zero(file.exists):
            return None
        try:
            source = (
                file
                if ranks.get_world_size() == 1
                else io.BytesIO(ranks.run_on_rank_zero(file.read_bytes))
            )
            with torch.serialization.safe_globals(list(allowed_classes)):
                saved_time, value = torch.load(source, _map_storage_device, weights_only=True)
        except PrunusError:
            raise
        except Exception as error:
            raise PrunusError(
                f"Cannot resume from {file} ({summarize_error(error)}). "
                f"Delete {self.journal.directory} to start over."
            ) from error
        logger.debug("Replayed the step %s.", self.path.name)
        self.journal.clock_offset = saved_time - time.monotonic()
        return (value,)

    def write_value(self, value: Any) -> None:
        """Save `value` atomically. A failure disables later writes, so the journal has no gap."""
        if not self.journal.is_writable or ranks.get_rank():
            return
        temporary_path = self.path.with_suffix(".partial")
        try:
            temporary_path.parent.mkdir(parents=True, exist_ok=True)
            with temporary_path.open("wb") as file:
                torch.save((self.journal.read_clock(), value), file)
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(self.path.with_suffix(".pt"))
            shutil.rmtree(self.path, ignore_errors=True)
        except (OSError, RuntimeError) as error:  # torch reports a full disk as a RuntimeError.
            self.journal.is_writable = False
            temporary_path.unlink(missing_ok=True)
            message = (
                f"The job continues, but cannot write to its workdir ({summarize_error(error)})."
            )
            warnings.warn(message, PrunusWarning, stacklevel=2)


def _map_storage_device(storage: Any, location: str) -> Any:
    return storage.cuda() if location.startswith("cuda") else storage


_JOURNAL: ContextVar[Journal | None] = ContextVar("journal", default=None)
_SCOPE: ContextVar[JournalEntry | None] = ContextVar("scope", default=None)


@contextmanager
def _enter_scope(scope: JournalEntry | None) -> Iterator[None]:
    token = _SCOPE.set(scope)
    try:
        yield
    finally:
        _SCOPE.reset(token)


@contextmanager
def record_steps(directory: Path | None) -> Iterator[None]:
    """Save the steps of the block in `directory` and replay existing ones. None disables both."""
    journal = None if directory is None else Journal(directory)
    root = JournalEntry(journal, journal.directory / _STEPS_DIRECTORY) if journal else None
    token = _JOURNAL.set(journal)
    try:
        with _enter_scope(root):
            yield
    finally:
        _JOURNAL.reset(token)


def has_saved_steps(directory: Path) -> bool:
    """Return whether the journal in `directory` contains a step other than an observation."""
    paths = directory.glob(f"{_STEPS_DIRECTORY}/*")
    return any(not path.name.startswith(_OBSERVATION_PREFIX) for path in paths)


def run_step(name: str, compute: Callable[[], T], allowed_classes: Sequence[type] = ()) -> T:
    """Return `compute()`, or its saved result from an earlier run of the step `name`.

    `compute` must have no side effect. Its result may contain instances of `allowed_classes`.
    """
    if (scope := _SCOPE.get()) is None:
        return compute()
    entry = scope.create_child(name)
    if saved := entry.read_value(allowed_classes):
        return saved[0]
    with _enter_scope(entry):
        value = compute()
    entry.write_value(value)
    return value


def record_observation(name: str, observe: Callable[[], T]) -> T:
    """Return the nondeterministic `observe()` of rank 0 in the first run. A collective."""

    def observe_on_rank_zero() -> T:
        with _enter_scope(None):
            return ranks.run_on_rank_zero(observe)

    return run_step(_OBSERVATION_PREFIX + name, observe_on_rank_zero)


def sync_clock() -> float:
    """Return the job clock of rank 0 in seconds. It does not advance between runs.

    This is a collective that writes to the journal: every rank must call it in the same order.
    """
    journal = _JOURNAL.get()
    return record_observation("clock", journal.read_clock if journal else time.monotonic)


@contextmanager
def open_checkpoint(name: str) -> Iterator[tuple[JournalEntry | None, bool]]:
    """Yield the entry `name` for a loop that saves its own state, and whether a step encloses it.

    The loop is not replayed, so steps inside the block are not recorded.
    """
    scope = _SCOPE.get()
    is_nested = scope is not None and scope.path.parent != scope.journal.directory
    with _enter_scope(None):
        yield scope and scope.create_child(name), is_nested
