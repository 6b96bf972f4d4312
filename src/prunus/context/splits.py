"""The samples of a job, divided by purpose."""

from dataclasses import dataclass

from prunus.data.batch import Batch
from prunus.tasks.task import Task


@dataclass(frozen=True, eq=False)
class SelectionSplit:
    """The samples that decide whether a candidate is within `max_drop`."""

    batches: list[Batch]
    task: Task  # differs from the training task if only one of the splits has labels
    source: str  # its description in the report
    is_reported: bool = False  # whether the reported score comes from these samples too


@dataclass(frozen=True, eq=False)
class DataSplits:
    """The batches that a method may read. `test` is never among them."""

    train: list[Batch]  # calibration, refit and training
    holdout: list[Batch]  # monitors training
    example: Batch  # MACs and latency are measured on it
    selection: SelectionSplit | None = None  # given if there is a `max_drop`
