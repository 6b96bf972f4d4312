"""The registry of tasks."""

from torch import nn

from prunus.errors import PrunusError
from prunus.tasks import (
    classifier_inference,
    detection,
    embedding,
    language,
    question_answering,
    regression,
    reranking,
    speech,
)
from prunus.tasks.spec import TaskSpec
from prunus.tasks.task import Task

# The first match wins, so a specific task precedes a more general one.
TASK_SPECS = (
    detection.DETECTION,
    question_answering.QUESTION_ANSWERING,
    speech.SPEECH_RECOGNITION,
    language.SEQ2SEQ,
    language.CAUSAL_LM,
    reranking.RERANKING,
    classifier_inference.SEGMENTATION,
    classifier_inference.MULTI_LABEL_CLASSIFICATION,
    classifier_inference.CLASSIFICATION,
    regression.REGRESSION,
    embedding.EMBEDDING,
    TaskSpec("outputs", lambda _: Task()),
)
TASK_NAMES = tuple(sorted(spec.name for spec in TASK_SPECS))


def get_task_spec(name: str) -> TaskSpec:
    """Return the registry entry with the name or alias `name`, or raise a PrunusError."""
    for spec in TASK_SPECS:
        if name == spec.name or name in spec.aliases:
            return spec
    raise PrunusError(f"There is no task {name!r}. The tasks are: {', '.join(TASK_NAMES)}.")


def resolve_task_name(name: str) -> str:
    """Return the registered name of the task whose name or alias is `name`."""
    return get_task_spec(name).name


def get_declared_task_name(model: nn.Module) -> str | None:
    """Return the name of the task that the class and config of `model` declare, or None."""
    return next((spec.name for spec in TASK_SPECS if spec.is_declared_by(model)), None)
