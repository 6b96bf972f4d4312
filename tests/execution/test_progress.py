import io
import logging
import sys
import threading
from types import SimpleNamespace

import pytest
import torch

from prunus.context.time_budget import TimeBudget
from prunus.data.batch import Batch
from prunus.execution import progress
from prunus.execution.progress import create_progress_bar, track_stage


class LogStream(io.StringIO):
    def __init__(self):
        super().__init__()
        self.changed = threading.Condition()

    def write(self, text):
        with self.changed:
            super().write(text)
            self.changed.notify_all()

    def wait_for_text(self, text):
        with self.changed:
            assert self.changed.wait_for(lambda: text in self.getvalue(), 30), self.getvalue()


class TerminalStream(LogStream):
    def isatty(self):
        return True


class NotebookStream(LogStream):
    __module__ = "ipykernel.iostream"


@pytest.fixture
def clock(monkeypatch, caplog):
    """Return the simulated clock of the status line, which is then written continuously."""
    clock = SimpleNamespace(now=0.0)
    caplog.set_level(logging.WARNING, logger="prunus")
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(progress, "_INTERVALS", progress._IntervalConfig(0.001, 0, 0))
    return clock


@pytest.mark.parametrize("stream_class", [LogStream, TerminalStream, NotebookStream])
def test_status_names_stage_and_time_left(clock, monkeypatch, stream_class):
    monkeypatch.setattr(sys, "stderr", stream := stream_class())
    with track_stage("Compressing"):
        TimeBudget(600, torch.nn.Identity(), [Batch((torch.ones(1),))], spent_seconds=60)
        stream.wait_for_text("[00:00 elapsed, 09:00 of budget left] Compressing")
        for index in create_progress_bar(range(4), "Refitting"):
            if index == 1:
                clock.now = 10
                stream.wait_for_text("08:50 of budget left] Refitting 25%, 00:30 left")
    is_log = stream_class is LogStream
    assert ("\r" in stream.getvalue()) != is_log
    assert ("\n" in stream.getvalue()) == is_log
    assert "\x1b" not in stream.getvalue()


@pytest.mark.parametrize(("level", "is_main"), [(logging.ERROR, True), (logging.INFO, False)])
def test_quiet_level_and_other_ranks_start_no_display(clock, caplog, monkeypatch, level, is_main):
    caplog.set_level(level, logger="prunus")
    monkeypatch.setattr(progress, "is_main_process", lambda: is_main)
    threads = set(threading.enumerate())
    with track_stage("Compressing"):
        assert list(create_progress_bar(range(3), "Counting")) == [0, 1, 2]
        assert set(threading.enumerate()) <= threads


def test_exception_ends_the_display(clock):
    threads = set(threading.enumerate())
    with pytest.raises(KeyError), track_stage("Compressing"):
        unfinished = iter(create_progress_bar(range(3), "Counting"))
        next(unfinished)
        assert set(threading.enumerate()) - threads
        raise KeyError
    assert set(threading.enumerate()) <= threads
