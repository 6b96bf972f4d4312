"""The trace of one forward pass: shapes and calls, without tensor data."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import nn

from prunus.data.batch import Batch
from prunus.execution.seeding import use_seed
from prunus.structure.calls import CallSite
from prunus.structure.groups import Indices
from prunus.structure.sizes import Term

# One label for each position along an axis, or None for an axis of fixed length.
Axis: TypeAlias = Indices | None
Axes: TypeAlias = tuple[Axis, ...]

# Operations whose result is a discontinuous function of their input.
SELECTION_OPS = frozenset({"topk", "sort", "argsort", "argmax", "argmin", "torchvision::nms"})


class PinCause(NamedTuple):
    """The `reason` for a pin, and the source line `where` it arises, if there is one."""

    reason: str
    where: str = ""


@dataclass(eq=False)
class TracedTensor:
    """The metadata of a tensor in a trace."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    state: str | None = None  # its name, if it is a parameter or buffer
    view_of: str | None = None  # the parameter whose storage it shares, if any
    dynamic: bool = False  # depends on the model's inputs
    depends_on_state: bool = False  # depends on a parameter or buffer
    depends_on_selection: bool = False  # depends on one of SELECTION_OPS
    is_expert_weight: bool = False  # selected from stacked weights by a data-dependent index
    axes: Axes = ()

    def __post_init__(self) -> None:
        self.axes = (None,) * len(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)


@dataclass(eq=False)
class TraceStep:
    """One torch call, with each tensor replaced by its `TracedTensor`."""

    site: CallSite
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: list[TracedTensor]
    outputs: list[TracedTensor]
    module: str
    where: str
    in_place: bool = False
    measured_macs: int = 0  # counted at the dispatcher, in the example's trace only


@dataclass(eq=False)
class ModuleCall:
    """One call of a module, which ran the steps in the index range [`start`, `stop`)."""

    name: str
    caller: str | None
    start: int
    inputs: list[TracedTensor]
    has_immutable_arguments: bool  # no mutable argument, such as a cache
    stop: int = 0
    outputs: list[TracedTensor] = field(default_factory=list)
    # None for a bare tensor, n for a tuple of a tensor and n - 1 Nones, 0 for anything else.
    arity: int | None = 0
    # For a tuple of a tensor and of Nones or arguments, each argument's index or keyword.
    forwarded: tuple[int | str | None, ...] = ()


@dataclass(frozen=True)
class RunConfig:
    """The inputs and mode of one forward pass.

    The first tensor-valued condition at the source line `inverted_branch` is inverted.
    """

    batch: Batch
    training: bool = False
    inverted_branch: str | None = None

    def clone_inputs(self) -> Batch:
        """Return a copy of the batch, since some models modify their inputs."""
        return self.batch.map_tensors(torch.clone)

    @contextmanager
    def make_deterministic(self, model: nn.Module) -> Iterator[None]:
        """Set the mode of `model` and seed the generators, restoring their state on exit."""
        numpy_state = np.random.get_state()
        model.train(self.training)
        try:
            with use_seed(0), torch.no_grad():
                np.random.seed(0)
                yield
        finally:
            np.random.set_state(numpy_state)
            model.eval()


@dataclass(eq=False)
class Trace:
    """The steps, module calls and size assumptions of one forward pass."""

    run: RunConfig
    steps: list[TraceStep] = field(default_factory=list)
    calls: list[ModuleCall] = field(default_factory=list)
    outputs: list[TracedTensor] = field(default_factory=list)
    assumptions: list[tuple[Term, Term, PinCause]] = field(default_factory=list)
    branches: list[str] = field(default_factory=list)  # lines with a tensor condition
    writes_to_inputs: bool = False

    def find_live_values(self) -> set[TracedTensor]:
        """Return the values that reach an output, an in-place update or a Python object."""
        live = set(self.outputs)
        for step in reversed(self.steps):
            if step.in_place or not step.outputs or not live.isdisjoint(step.outputs):
                live.update(step.inputs, step.outputs if step.in_place else ())
        return live


def get_default_trace(traces: Sequence[Trace]) -> Trace:
    """Return the evaluation-mode trace of a data batch in `traces`, or else the example's."""
    return next(
        (trace for trace in traces[1:2] if not (trace.run.training or trace.run.inverted_branch)),
        traces[0],
    )
