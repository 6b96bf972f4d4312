"""The registry entry of a task, and the evidence from which tasks are inferred."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from prunus.data.batch import Batch, take_samples
from prunus.data.outputs import get_main_output, run_model_checked
from prunus.execution.progress import create_progress_bar
from prunus.tasks.labels import LabelSummary
from prunus.tasks.task import Task

_MIN_PROBE_SAMPLES = 16


@dataclass
class TaskEvidence:
    """A model, its re-iterable batches, and its output on the first batch."""

    model: nn.Module
    batches: Iterable[Batch]
    first_batch: Batch
    output: Any
    tokenizer: Any = None

    def __post_init__(self) -> None:
        self._summary = LabelSummary()
        self._unread_batches = (b for b in self.batches if isinstance(b.target, Tensor))

    @property
    def has_labels(self) -> bool:
        """Whether the first batch has a target."""
        return self.first_batch.target is not None

    @cached_property
    def values(self) -> Tensor:
        """The logits of `output`, or its first floating-point tensor."""
        return get_main_output(self.output)

    @cached_property
    def probes(self) -> list[tuple[Tensor, Any]]:
        """The main output and the target of the leading batches and of those with extreme labels.

        The latter keep the range of the outputs independent of the order of the samples.
        """
        batches = take_samples(self.batches, _MIN_PROBE_SAMPLES)
        batches += self.summarize_labels().extreme_batches.values() if self.has_labels else []
        return [
            (get_main_output(run_model_checked(self.model, batch)), batch.target)
            for batch in batches
        ]

    def summarize_labels(
        self, is_conclusive: Callable[[LabelSummary], bool] = lambda _: False
    ) -> LabelSummary:
        """Return the summary of all labels, reading each batch at most once.

        Reading stops early once `is_conclusive` says that no further label can change the task.
        """
        if not is_conclusive(self._summary):
            for batch in create_progress_bar(iter(self._read_next_batch, None), "Reading labels"):
                self._summary.add_batch(batch)
                if is_conclusive(self._summary):
                    break
        return self._summary

    def _read_next_batch(self) -> Batch | None:
        return next(self._unread_batches, None)


@dataclass(frozen=True)
class TaskSpec:
    """The names of a task, and the functions that recognize and build it."""

    name: str
    # Returns the task when it is requested or declared, or None if the evidence does not fit it.
    build_task: Callable[[TaskEvidence], Task | None]
    # The names that the Hugging Face Hub uses.
    aliases: tuple[str, ...] = ()
    # Whether the class or config of a model says that it is built for this task.
    is_declared_by: Callable[[nn.Module], bool] = lambda _: False
    # Returns the task if the outputs and labels alone identify it, else None.
    detect_task: Callable[[TaskEvidence], Task | None] = lambda _: None
