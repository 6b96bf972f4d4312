"""Copy and restore a model's tensors, within a run or when resuming it."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from torch import Tensor, nn

from prunus.execution.journal import run_step

T = TypeVar("T")
StateDict = dict[str, Tensor]


def get_tensors(model: nn.Module) -> StateDict:
    """Return the detached parameters and buffers of `model` by name."""
    return {name: t.detach() for name, t in [*model.named_parameters(), *model.named_buffers()]}


def copy_state(model: nn.Module) -> StateDict:
    """Return copies of the parameters and buffers of `model` by name."""
    return {name: tensor.clone() for name, tensor in get_tensors(model).items()}


def restore_state(model: nn.Module, state: StateDict) -> None:
    """Copy the tensors in `state` into `model`."""
    for name, tensor in get_tensors(model).items():
        # A buffer that a forward pass resized is a cache, with no learned values.
        if name in state and tensor.shape == state[name].shape:
            tensor.data.copy_(state[name])


def compute_midpoint_state(model: nn.Module, state: StateDict) -> StateDict:
    """Return the mean of each floating-point tensor of `model` and its entry in `state`."""
    return {
        name: tensor.lerp(state[name], 0.5)
        for name, tensor in get_tensors(model).items()
        if tensor.is_floating_point() and name in state and tensor.shape == state[name].shape
    }


def run_model_update(
    name: str, model: nn.Module, update: Callable[[], T], kinds: Sequence[type] = ()
) -> T:
    """Return `update()`, which changes the tensors of `model`, as the resumable step `name`.

    `kinds` lists the dataclasses that the returned value may contain.
    """
    value, state = run_step(name, lambda: (update(), get_tensors(model)), kinds)
    restore_state(model, state)
    return value
