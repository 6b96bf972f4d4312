"""Task inference with the tokenizer or processor that belongs to the model."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from prunus.data.batch import Batch
from prunus.serialization.source_metadata import get_processor
from prunus.tasks.infer import infer_task, infer_task_pair
from prunus.tasks.task import Task


def resolve_task(
    model: nn.Module, batches: Iterable[Batch], task: Any, loss: Any, metric: Any
) -> Task:
    """Return the task of `model` on `batches`. `task`, `loss` and `metric` override inference."""
    processor = get_processor(model)
    return infer_task(model, batches, task=task, loss=loss, metric=metric, processor=processor)


def resolve_tasks(
    model: nn.Module,
    train: Iterable[Batch],
    validation: Iterable[Batch],
    task: Any,
    loss: Any,
    metric: Any,
) -> tuple[Task, Task]:
    """Return the tasks of `model` on `train` and on `validation`, from the labels of both.

    `task`, `loss` and `metric` override inference.
    """
    return infer_task_pair(
        model,
        train,
        validation,
        task=task,
        loss=loss,
        metric=metric,
        processor=get_processor(model),
    )
