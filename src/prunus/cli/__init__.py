"""The `prunus` command."""

import json
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from enum import IntEnum
from typing import Any

from tqdm import tqdm
from tqdm.contrib import DummyTqdmFile

from prunus.cli.parser import parse_arguments
from prunus.errors import PrunusError


class ExitCode(IntEnum):
    """The exit status of the command."""

    SUCCESS = 0
    INVALID_INPUT = 2
    GOAL_NOT_MET = 3
    INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv` (default: `sys.argv`) and return its exit code."""
    arguments = parse_arguments(argv)
    if arguments.log_level > logging.WARNING or not sys.stderr.isatty():
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"  # transformers reads it on import.
    try:
        # Standard output carries only the result, whatever libraries and user code print.
        with (
            _redirect_stdout_to_stderr(),
            warnings.catch_warnings(),
            _log_to_stderr(arguments.log_level),
        ):
            warnings.showwarning = _show_warning
            from prunus.cli.commands import COMMANDS

            output = COMMANDS[arguments.command](arguments)
    except PrunusError as error:
        print(f"prunus: {error}", file=sys.stderr)
        return ExitCode.INVALID_INPUT
    except KeyboardInterrupt:
        advice = " Run the same command again to resume." * ("workdir" in arguments)
        print(f"prunus: interrupted.{advice}", file=sys.stderr)
        return ExitCode.INTERRUPTED
    if output.is_rank_zero:
        print(json.dumps(output.json_object, indent=2) if arguments.json else output.text)
    return ExitCode.SUCCESS if output.goals_met else ExitCode.GOAL_NOT_MET


@contextmanager
def _redirect_stdout_to_stderr() -> Iterator[None]:
    """Redirect both `sys.stdout` and its file descriptor, which compiled libraries write to."""
    saved_descriptor = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved_descriptor, 1)
        os.close(saved_descriptor)


@contextmanager
def _log_to_stderr(level: int) -> Iterator[None]:
    """Write the `prunus` logger's records of at least `level` to standard error in the block."""
    # tqdm writes each record above the status line.
    logger, handler = logging.getLogger("prunus"), logging.StreamHandler(DummyTqdmFile(sys.stderr))
    source = "%(name)s" if level <= logging.DEBUG else "prunus"
    handler.setFormatter(logging.Formatter(f"{source}: %(message)s"))
    previous_level, previous_propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(level)
    logger.propagate = False  # A root handler installed by user code would repeat each record.
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
        logger.propagate = previous_propagate


def _show_warning(message: Any, *_: Any, **__: Any) -> None:
    tqdm.write(f"prunus: warning: {message}", file=sys.stderr)
