"""What a suite defines, and what its sides receive."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from platformdirs import user_cache_path

CACHE_DIRECTORY = user_cache_path("prunus-benchmarks")
_SMOKE_SECONDS = 2


@dataclass(frozen=True)
class Run:
    """The settings of one side's process. `directory` is empty, and holds its models and files."""

    data: Path | None
    directory: Path
    smoke: bool = False
    budget: float | None = None

    def select_scale(self, full, smoke):
        return smoke if self.smoke else full

    def get_budget(self, default_seconds):
        """Return the time budget in seconds, which --budget and --smoke override."""
        return self.budget or self.select_scale(default_seconds, _SMOKE_SECONDS)

    def load_or_compute(self, key, compute):
        """Return `compute()`, which is cached under `key` for every side and case."""
        path = CACHE_DIRECTORY / self.select_scale("originals", "smoke/originals") / f"{key}.pt"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            # The rename is atomic, for sides that run concurrently.
            torch.save(compute(), temporary := path.with_suffix(f".{os.getpid()}"))
            temporary.replace(path)
        return torch.load(path, weights_only=True)


@dataclass(frozen=True)
class Case:
    """A comparison whose `sides` run separately. Each returns or yields rows: dicts for JSON.

    A row has a "name". If it also has a "file", relative to `Run.directory`, the `time` command
    calls `load_model(path)` on `load_example(run)`, a tensor or a dict of tensors with one sample,
    and adds "ms_1", "ms_16", and "speedup" over the side named "original".
    """

    title: str
    sides: Mapping[str, Callable[[Run], Iterable[dict[str, Any]]]]
    load_example: Callable[[Run], Any] | None = None
    load_model: Callable[[Path], Callable] | None = None
