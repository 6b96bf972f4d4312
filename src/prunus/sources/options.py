"""The options that control how a data file is read."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class DataOptions:
    """The command line's data flags. Each field is named after its flag."""

    task: str | None = None
    input_column: Sequence[str] = ()
    label_column: str | Sequence[str] | None = None
    no_labels: bool = False
    classes: Sequence[str] | None = None
    max_length: int | None = None
    prefix: str = ""
    language: str = "en"
