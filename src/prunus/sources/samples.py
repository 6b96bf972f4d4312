"""Batches over the concatenated rows of one or more tables."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from prunus.data.batch import Batch
from prunus.data.loaders import IndexedSource
from prunus.errors import PrunusError, wrap_errors
from prunus.sources.encoders import Cells, Encoder, Sample
from prunus.sources.table import Row, Table, normalize_name


@dataclass(frozen=True)
class TableView:
    """A table with its selected columns and its label parser."""

    table: Table
    input_columns: list[str]
    label_columns: list[str]
    parse_label: Callable[[Any], Any] = float
    allows_empty_label: bool = False

    def encode_row(self, encoder: Encoder, index: int, row: Row) -> Sample:
        """Return `row` as a sample. Errors name the table and the row at `index`."""
        with wrap_errors(f"{self.table.name}, row {index + 1}"):
            inputs = {column: row.get(column) for column in self.input_columns}
            for column, cell in inputs.items():
                if cell is None or (isinstance(cell, float) and math.isnan(cell)):
                    if normalize_name(column) not in encoder.optional_names:
                        raise PrunusError(f"column {column!r} is empty")
                    inputs[column] = ""
            label = self.get_label(row)
            if label == "" and not self.allows_empty_label:
                raise PrunusError(
                    f"the label column {self.label_columns[0]!r} is empty. "
                    "Fill it, or pass --no-labels"
                )
            cells = Cells(inputs, label, self.parse_label, self.table.base_directory)
            return encoder.encode_row(cells)

    def get_label(self, row: Row) -> Any:
        """Return the label cell of `row`, a list for several label columns, or None for none."""
        cells = ["" if row.get(column) is None else row[column] for column in self.label_columns]
        return cells[0] if len(cells) == 1 else cells or None


@dataclass
class TableSamples(IndexedSource):
    """The rows of `views` in order, decoded only when they are requested."""

    views: list[TableView]
    encoder: Encoder
    classes: Sequence[str] = ()  # the names of the class ids

    @property
    def sample_count(self) -> int:
        return sum(view.table.row_count for view in self.views)

    def load_batches(self, indices: Sequence[int]) -> Iterator[Batch]:
        ascending = sorted(indices)
        entries = self._read_rows(ascending)
        if ascending != list(indices):
            # Restore the requested order, or a file sorted by class gives single-class batches.
            by_index = dict(zip(ascending, entries, strict=True))
            entries = (by_index[index] for index in indices)
        samples = (view.encode_row(self.encoder, index, row) for view, index, row in entries)
        while window := list(islice(samples, self.encoder.window_size)):
            yield from self.encoder.build_batches(window)

    def _read_rows(self, indices: list[int]) -> Iterator[tuple[TableView, int, Row]]:
        """Yield the view, the index within it and the row for each of the ascending `indices`."""
        start = 0
        for view in self.views:
            stop = start + view.table.row_count
            selected = indices[bisect_left(indices, start) : bisect_left(indices, stop)]
            local = [index - start for index in selected]
            for index, row in zip(local, view.table.read_rows(local), strict=True):
                yield view, index, row
            start = stop
