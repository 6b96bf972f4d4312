"""Inference of the task from the model, its outputs and the labels."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

from torch import Tensor, nn

from prunus.data.batch import Batch
from prunus.data.outputs import collect_float_tensors, run_model_checked
from prunus.errors import PrunusError
from prunus.tasks.custom import CustomTask
from prunus.tasks.libraries import get_config_value
from prunus.tasks.registry import TASK_SPECS, get_declared_task_name, get_task_spec
from prunus.tasks.spec import TaskEvidence
from prunus.tasks.task import Task

logger = logging.getLogger(__name__)


def infer_task(
    model: nn.Module,
    batches: Iterable[Batch],
    *,
    task: str | Task | None = None,
    loss: Callable[[Any, Any], Tensor] | None = None,
    metric: Any = None,
    processor: Any = None,
) -> Task:
    """Return the task of `model` on the re-iterable `batches`.

    `task` overrides inference, `loss` and `metric` override the task's own, and `processor`
    decodes token ids to text.
    """
    is_customized = loss is not None or metric is not None
    if not isinstance(task, Task):
        evidence = _collect_evidence(model, batches, processor)
        try:
            task = _build_task(evidence, task)
        except PrunusError:
            # With a custom loss or metric, the labels may have any meaning.
            if task is not None or not is_customized:
                raise
            task = Task()
        task.class_names = task.class_names or get_config_value(model, "id2label")
    task = CustomTask(task, loss, metric) if is_customized else task
    logger.info("The task is %s, and the metric is %s.", task.name, task.metric_name)
    return task


def infer_task_pair(
    model: nn.Module, train: Iterable[Batch], validation: Iterable[Batch], **options: Any
) -> tuple[Task, Task]:
    """Return consistent tasks for `train` and `validation`. `options` are those of `infer_task`.

    Labels of the same form are read together. If only one split has labels, they also identify
    the task of the other.
    """
    splits = train, validation
    forms = [_describe_label_form(next(iter(batches)).target) for batches in splits]
    if forms[0] == forms[1]:
        task = infer_task(model, _ChainedBatches(splits), **options)
        return task, task
    tasks = [infer_task(model, batches, **options) for batches in splits]
    if None in forms and not isinstance(options.get("task"), Task):
        index = forms.index(None)
        tasks[index] = tasks[1 - index].copy_without_labels() or tasks[index]
    return tasks[0], tasks[1]


@dataclass(frozen=True)
class _ChainedBatches:
    """A re-iterable concatenation of `splits`."""

    splits: tuple[Iterable[Batch], ...]

    def __iter__(self) -> Iterator[Batch]:
        return chain(*self.splits)


def _describe_label_form(target: Any) -> object:
    """Return a value that is equal for targets of the same form, and None without a target."""
    if isinstance(target, Tensor):
        return sum(size > 1 for size in target.shape[1:])
    return None if target is None else type(target)


def _collect_evidence(model: nn.Module, batches: Iterable[Batch], processor: Any) -> TaskEvidence:
    first_batch = next(iter(batches))
    output = run_model_checked(model, first_batch)
    if not collect_float_tensors(output):
        raise PrunusError("The model returns no floating-point tensor, so it cannot be scored.")
    tokenizer = getattr(processor, "tokenizer", processor)
    return TaskEvidence(model, batches, first_batch, output, tokenizer)


def _build_task(evidence: TaskEvidence, requested_name: str | None) -> Task:
    """Return the task `requested_name`, else the declared task, else the first one detected."""
    name = get_declared_task_name(evidence.model) if requested_name is None else requested_name
    task = None if name is None else get_task_spec(name).build_task(evidence)
    if task is None and requested_name is None:
        task = next(filter(None, (spec.detect_task(evidence) for spec in TASK_SPECS)), None)
        if task is None and (name is None or not evidence.has_labels):
            task = Task()
    if task is None:
        target = evidence.first_batch.target
        labels = "no labels" if target is None else f"labels of type {type(target).__name__}"
        if isinstance(target, Tensor):
            labels = f"{target.dtype} labels of shape {list(target.shape)}"
        raise PrunusError(
            f"The task {name} does not fit an output of shape {list(evidence.values.shape)} "
            f"and {labels}."
        )
    return task
