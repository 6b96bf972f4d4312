"""Periodic checkpoints, from which an interrupted training run resumes exactly."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import nn

from prunus.execution.journal import open_checkpoint
from prunus.recovery.state import get_tensors, restore_state
from prunus.recovery.updates import Updater

CHECKPOINT_INTERVAL_SECONDS = 45.0


class Checkpointable(Protocol):
    """An object whose state is saved in training checkpoints."""

    @property
    def checkpoint_attributes(self) -> Sequence[str]:
        """The names of the attributes to save: numbers, tensors, and lists or dicts of them."""


@dataclass
class CheckSchedule:
    """The position in a training run at which the next periodic check is `due`."""

    due: float = 0.0
    checkpoint_attributes = ("due",)


@contextmanager
def resume_and_checkpoint(
    model: nn.Module, updater: Updater, checkpointables: Sequence[Checkpointable]
) -> Iterator[Callable[[bool], None]]:
    """Restore `model`, `updater` and `checkpointables` from the last checkpoint, if there is one.

    Yields a function to call after each step, with whether the run has finished.
    """
    with open_checkpoint("training") as (entry, is_nested):
        if entry and (saved := entry.read_value()):
            weights, optimizer_state, random_state, attributes = saved[0]
            restore_state(model, weights)
            if optimizer_state:
                updater.load_state_dict(optimizer_state)
            torch.set_rng_state(random_state)
            for owner, values in zip(checkpointables, attributes, strict=True):
                vars(owner).update(values)
        last_save_time = time.monotonic()

        def save_if_due(finished: bool) -> None:
            nonlocal last_save_time
            interval_elapsed = time.monotonic() - last_save_time >= CHECKPOINT_INTERVAL_SECONDS
            # The enclosing journal step saves the result of a finished nested run.
            if entry and (not is_nested if finished else interval_elapsed):
                optimizer_state = None if finished else updater.state_dict()
                attributes = [
                    {name: getattr(owner, name) for name in owner.checkpoint_attributes}
                    for owner in checkpointables
                ]
                random_state = torch.get_rng_state()
                entry.write_value((get_tensors(model), optimizer_state, random_state, attributes))
                last_save_time = time.monotonic()

        yield save_if_due
