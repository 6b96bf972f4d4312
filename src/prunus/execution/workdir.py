"""The directory that interrupted jobs resume from. Each job identity has its own subdirectory."""

import json
import logging
import shutil
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from prunus.errors import PrunusError, PrunusWarning, summarize_error
from prunus.execution import ranks
from prunus.execution.digest import compute_digest
from prunus.execution.journal import has_saved_steps, record_steps

logger = logging.getLogger(__name__)

_JOB_PREFIX = "prunus-job-"
_IDENTITY_FILE = "job.json"
_LOCK_FILE = "lock"


@contextmanager
def open_workdir(
    workdir: str | Path | None, build_identity: Callable[[], Mapping[str, Any]]
) -> Iterator[None]:
    """Record the steps of the block in `workdir`, and replay those of an identical earlier job.

    `build_identity` returns, by name, everything that the job's result depends on. It must be
    equal on all ranks.
    """
    identity = {}
    if workdir is not None or ranks.get_world_size() > 1:
        identity = {name: compute_digest(value) for name, value in build_identity().items()}
    for other_identity in ranks.gather_values(identity):
        if differences := _format_differences(identity, other_identity):
            raise PrunusError(
                f"The processes of this job differ in their {differences}. Pass each the same "
                "model, settings and complete data, without a DistributedSampler."
            )
    directory = None if workdir is None else Path(workdir, _JOB_PREFIX + compute_digest(identity))
    with ExitStack() as stack:
        if directory is not None:
            stack.callback(_remove_empty_job, directory, keep_workdir=directory.parent.exists())
            ranks.run_on_rank_zero(lambda: _lock_job_directory(directory, identity, stack))
        with record_steps(directory):
            yield


def _lock_job_directory(directory: Path, identity: dict[str, str], stack: ExitStack) -> None:
    """Create and lock `directory` until `stack` exits. Warn if only other jobs are beside it."""
    workdir = directory.parent
    try:
        other_jobs = list(workdir.glob(f"{_JOB_PREFIX}*/{_IDENTITY_FILE}"))
        is_resumed = directory.exists()
        directory.mkdir(parents=True, exist_ok=True)
        stack.enter_context(FileLock(directory / _LOCK_FILE, timeout=0))
        (directory / _IDENTITY_FILE).write_text(json.dumps(identity))
    except Timeout as error:
        raise PrunusError(f"The same job is already running in {workdir}.") from error
    except OSError as error:
        raise PrunusError(f"Cannot use the workdir {workdir}: {summarize_error(error)}") from error
    if is_resumed:
        logger.info("Resuming the job in %s.", workdir)
    elif other_jobs:
        with suppress(OSError, ValueError, TypeError):  # The other identity file is corrupt.
            latest = max(other_jobs, key=lambda path: path.stat().st_mtime)
            differences = _format_differences(identity, dict(json.loads(latest.read_bytes())))
            message = f"Restarting: the job in {workdir} differs in its {differences}."
            warnings.warn(message, PrunusWarning, stacklevel=2)


def _remove_empty_job(directory: Path, keep_workdir: bool) -> None:
    """Remove the directory of a job that ended before its first step, such as on bad input."""
    if not ranks.get_rank() and not has_saved_steps(directory):
        _remove_unlocked_job(directory)
        if not keep_workdir:
            with suppress(OSError):
                directory.parent.rmdir()


def _remove_unlocked_job(directory: Path) -> None:
    with suppress(OSError), FileLock(directory / _LOCK_FILE, timeout=0):
        shutil.rmtree(directory, ignore_errors=True)


def _format_differences(identity: Mapping[str, str], other: Mapping[str, str]) -> str:
    return " and ".join(name for name in identity if identity[name] != other.get(name))


def clear_workdir(workdir: Path) -> None:
    """Remove the jobs in `workdir` that are not running, then `workdir` itself if it is empty."""
    for directory in workdir.glob(f"{_JOB_PREFIX}*"):
        _remove_unlocked_job(directory)
    with suppress(OSError):
        workdir.rmdir()
