"""The names of classes, from the model's config or from the data."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from prunus.tasks.task import Task

_WRAPPER_DEPTH = 4  # a DataLoader of a Subset of a Subset of a dataset


def has_descriptive_names(names: Iterable[str]) -> bool:
    """Return whether any of `names` differs from its index and from transformers' placeholder."""
    return any(name not in (str(index), f"LABEL_{index}") for index, name in enumerate(names))


def assign_class_names(task: Task, datasets: Iterable[Any]) -> None:
    """Name the classes of `task` after the first of `datasets` that has names, unless it has."""
    if not has_descriptive_names((task.class_names or {}).values()):
        candidates = filter(has_descriptive_names, map(_read_class_names, datasets))
        task.class_names = dict(enumerate(next(candidates, ()))) or task.class_names


def _read_class_names(data: Any) -> list[str]:
    """Return torchvision's `classes`, or the names of the only `ClassLabel` among `features`."""
    for _ in range(_WRAPPER_DEPTH):
        names = getattr(data, "classes", None)
        if isinstance(features := getattr(data, "features", None), Mapping):
            columns = [each.names for each in features.values() if hasattr(each, "names")]
            names = columns[0] if len(columns) == 1 else None
        if isinstance(names, Sequence) and names:
            return list(map(str, names))
        data = getattr(data, "dataset", None)
    return []
