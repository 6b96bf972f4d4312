"""The status line, which names the running stages and the time left.

It is written to standard error by rank 0, unless the level of the `prunus` logger is above WARNING.
A terminal or a notebook shows one line that is redrawn; any other stream receives plain lines.
"""

import logging
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Self, TextIO

from tqdm import tqdm

from prunus.execution.ranks import is_main_process


@dataclass(frozen=True)
class _IntervalConfig:
    """In seconds."""

    redraw: float = 1.0
    min_log: float = 5.0  # between plain lines, if the stage has changed
    max_log: float = 30.0


_INTERVALS = _IntervalConfig()


class Stage:
    """A stage called `label`, which has completed `n` of `total` items.

    It is running within a `with` block, or during iteration over its `items`.
    """

    def __init__(self, items: Iterable[Any], label: str, total: int | None) -> None:
        self._items, self.label, self.total = items, label, total
        self.n, self._start = 0, time.monotonic()

    def __enter__(self) -> Self:
        self._start = time.monotonic()
        _STATUS.add_stage(self)
        return self

    def __exit__(self, *_: object) -> None:
        _STATUS.remove_stage(self)

    def __iter__(self) -> Iterator[Any]:
        with self:
            for item in self._items:
                yield item
                self.update()

    def update(self, count: int = 1) -> None:
        """Add `count` completed items."""
        self.n += count

    def format_progress(self, now: float) -> str:
        """Return the label, the completed fraction, and the time left at the mean rate."""
        if not self.n:
            return self.label
        if not self.total:
            return f"{self.label} ({self.n:,})"
        fraction = min(self.n / self.total, 1)
        remaining = tqdm.format_interval((now - self._start) * (1 / fraction - 1))
        return f"{self.label} {fraction:.0%}, {remaining} left"


class _Status:
    """The running stages, outermost first, and the thread that displays them.

    A thread keeps the times current during a long call, such as an export.
    """

    def __init__(self) -> None:
        self.stages: list[Stage] = []
        self.deadline: float | None = None
        self._display: tuple[threading.Thread, threading.Event] | None = None
        self._lock = threading.RLock()

    def add_stage(self, stage: Stage) -> None:
        with self._lock:
            self.stages = [*self.stages, stage]
            is_quiet = logging.getLogger("prunus").getEffectiveLevel() > logging.WARNING
            if self._display is None and sys.stderr and is_main_process() and not is_quiet:
                stop = threading.Event()
                thread = threading.Thread(target=self._run_display, args=(stop,), daemon=True)
                self._display = thread, stop
                thread.start()

    def remove_stage(self, stage: Stage) -> None:
        """Remove `stage`, and the inner stages that an exception left unfinished."""
        with self._lock:
            if stage in self.stages:
                self.stages = self.stages[: self.stages.index(stage)]
            if self.stages:
                return
            display, self._display, self.deadline = self._display, None, None
        if display:
            display[1].set()
            display[0].join()

    def _format_line(self, start: float) -> str:
        now, deadline = time.monotonic(), self.deadline
        times = f"{tqdm.format_interval(now - start)} elapsed"
        if deadline is not None and deadline > now:
            times += f", {tqdm.format_interval(deadline - now)} of budget left"
        stages = (self.stages[1:] or self.stages)[-2:]  # so that the line fits in 80 columns
        return f"[{times}] " + ": ".join(stage.format_progress(now) for stage in stages)

    def _run_display(self, stop: threading.Event) -> None:
        stream, start = sys.stderr, time.monotonic()
        with suppress(OSError, ValueError):  # A closed stream must not affect the job.
            # A notebook interprets carriage returns, although its stream is no terminal.
            if stream.isatty() or type(stream).__module__.startswith("ipykernel"):
                self._redraw_line(stream, stop, start)
            else:
                self._write_lines(stream, stop, start)

    def _redraw_line(self, stream: TextIO, stop: threading.Event, start: float) -> None:
        if stop.wait(_INTERVALS.redraw):
            return
        line = self._format_line(start)
        with tqdm(desc=line, file=stream, bar_format="{desc}", leave=False) as bar:
            while not stop.wait(_INTERVALS.redraw):
                bar.set_description_str(self._format_line(start))

    def _write_lines(self, stream: TextIO, stop: threading.Event, start: float) -> None:
        previous_time, previous_labels = start, list[str]()
        while not stop.wait(_INTERVALS.redraw):
            labels = [stage.label for stage in self.stages]
            interval = _INTERVALS.max_log if labels == previous_labels else _INTERVALS.min_log
            if labels and time.monotonic() - previous_time >= interval:
                stream.write(f"prunus: {self._format_line(start)}\n")
                stream.flush()
                previous_time, previous_labels = time.monotonic(), labels


_STATUS = _Status()


def create_progress_bar(items: Iterable[Any] | None, label: str, total: int | None = None) -> Stage:
    """Return a stage called `label` that iterates over `items` and counts up to `total`."""
    if total is None and isinstance(items, Sized):
        with suppress(TypeError):  # as raised by a DataLoader of an IterableDataset
            total = len(items)
    return Stage(() if items is None else items, label, total)


@contextmanager
def track_stage(label: str) -> Iterator[None]:
    """Show `label` in the status line during the block, or the decorated function."""
    with create_progress_bar(None, label):
        yield


def set_remaining_seconds(seconds: float | None) -> None:
    """Count down from `seconds` of the time budget until the outermost stage ends."""
    is_shown = seconds is not None and _STATUS.stages
    _STATUS.deadline = time.monotonic() + (seconds or 0) if is_shown else None
