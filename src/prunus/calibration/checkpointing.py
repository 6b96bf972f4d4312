"""Bypass activation checkpointing in the forward passes that are differentiated."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from unittest.mock import patch

from torch.utils import checkpoint


@contextmanager
def disable_checkpointing() -> Iterator[None]:
    """Make `torch.utils.checkpoint` call its function once and store the activations.

    A recomputation in the backward pass would run without the function modes and hooks of the
    forward pass, and the reentrant variant also rejects `backward(inputs=...)`. Models import
    `checkpoint` by name, so this patches what each variant calls instead.
    """
    with (
        patch.object(
            checkpoint.CheckpointFunction,
            "apply",
            lambda function, _preserve_rng_state, *args: function(*args),
        ),
        patch.object(checkpoint, "_checkpoint_hook", nullcontext),
    ):
        yield
