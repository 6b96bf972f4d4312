"""Readers for the formats that have a header row: CSV, TSV and Excel workbooks."""

import csv
import logging
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice, tee
from pathlib import Path
from statistics import median_high

from prunus.errors import PrunusError, import_optional
from prunus.sources.table import (
    Row,
    Table,
    build_streamed_table,
    get_format_suffix,
    normalize_name,
    open_file,
    parse_number,
    read_lines,
)

logger = logging.getLogger(__name__)

# The 1-based line number of a record, and its cells without the trailing empty ones.
Record = tuple[int, list[str]]

_PREVIEW_RECORD_COUNT = 100
_MAX_CELL_LENGTH = 2**27


class QuotingError(PrunusError):
    """The quotes in a delimited file do not follow RFC 4180."""


def read_delimited(path: Path, expected_columns: Collection[str]) -> Table:
    """Return the table in a CSV or TSV file. `expected_columns` are normalized input names."""
    csv.field_size_limit(_MAX_CELL_LENGTH)
    delimiters = "\t,;|" if get_format_suffix(path) == ".tsv" else ",;\t|"
    previews = {delimiter: _read_preview(path, delimiter) for delimiter in delimiters}
    delimiter = max(previews, key=lambda key: _rank_preview(previews[key], expected_columns))
    preview = previews[delimiter]
    header = _select_header(path, preview, expected_columns)

    def build(quoted: bool) -> Table:
        def iterate_rows() -> Iterator[Row]:
            return _iterate_rows(_parse_lines(path, delimiter, quoted, header, preview), header)

        return build_streamed_table(path, iterate_rows, header[1])

    try:
        return build(quoted=True)
    except QuotingError:
        if delimiter != "\t" or len(header[1]) == 1:
            raise
    # The TSV standard has no quoting, though spreadsheets and pandas write it.
    logger.info("%s: quotes are unbalanced, so they are read as literal characters", path)
    return build(quoted=False)


def read_workbook(path: Path, expected_columns: Collection[str], sheet_name: str = "") -> Table:
    """Return the table on the sheet `sheet_name`, or on the only visible sheet with content."""
    sheets = {}
    with open_file(path, "rb") as file:
        workbook = import_optional("openpyxl", "data").load_workbook(
            file, read_only=True, data_only=True
        )
        for sheet in workbook.worksheets:
            if sheet.title == sheet_name if sheet_name else sheet.sheet_state == "visible":
                sheet.reset_dimensions()  # Some writers store a range that omits rows.
                cells = (["" if v is None else str(v) for v in row] for row in sheet.values)
                if records := list(_drop_blanks(enumerate(cells, 1))):
                    sheets[sheet.title] = records
    if len(sheets) != 1:
        raise PrunusError(
            f"expected one sheet with content, found {len(sheets)}. Select one of "
            f"{', '.join(workbook.sheetnames)} as {path}@SHEET"
        )
    [records] = sheets.values()
    header = _select_header(path, records[:_PREVIEW_RECORD_COUNT], expected_columns)
    return build_streamed_table(path, partial(_iterate_rows, records, header), header[1])


def _drop_blanks(records: Iterable[Record]) -> Iterator[Record]:
    """Yield the non-empty `records`, with cells stripped and trailing empty cells removed."""
    for line_number, raw_cells in records:
        cells = [cell.strip() for cell in raw_cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield line_number, cells


def _read_preview(path: Path, delimiter: str) -> list[Record]:
    reader = csv.reader(read_lines(path), delimiter=delimiter, skipinitialspace=True)
    records = _drop_blanks((reader.line_num, cells) for cells in reader)
    return list(islice(records, _PREVIEW_RECORD_COUNT))


def _rank_preview(preview: list[Record], expected: Collection[str]) -> tuple[bool, int]:
    """Return a sort key that is largest for the `preview` parsed with the file's delimiter."""
    if not preview:
        return False, 0
    _, cells = _find_header_candidates(preview, expected)[0]
    consistent_count = sum(len(other) == len(cells) > 1 for _, other in preview)
    return _has_expected_column(cells, expected), consistent_count


def _has_expected_column(cells: list[str], expected: Collection[str]) -> bool:
    return any(normalize_name(cell) in expected for cell in cells)


def _find_header_candidates(preview: list[Record], expected: Collection[str]) -> list[Record]:
    """Return the records of `preview` that can be the header.

    Title rows are narrower than the table, so no record after the first one of full width is a
    candidate, whatever its cells contain.
    """
    width = median_high(len(cells) for _, cells in preview)
    index = next(i for i, (_, cells) in enumerate(preview) if len(cells) >= width)
    matches = [r for r in preview[: index + 1] if _has_expected_column(r[1], expected)]
    return [record for record in matches if len(record[1]) > 1] or matches or [preview[index]]


def _select_header(path: Path, preview: list[Record], expected: Collection[str]) -> Record:
    """Return the header record, or raise if it is missing or ambiguous."""
    if not preview:
        raise PrunusError("the file is empty")
    header, *others = _find_header_candidates(preview, expected)
    line_number, cells = header
    # In a table of one column, the first line is the header and later matches are data.
    if others and len(cells) > 1:
        raise PrunusError(
            f"lines {line_number} and {others[0][0]} could both be the header. "
            "Delete the lines above the header"
        )
    if _is_data_row(cells, [row for n, row in preview if n > line_number], expected):
        raise PrunusError(f"line {line_number} is a data row. Add a header with column names")
    if header != preview[0]:
        logger.info("%s: the header is line %d; the lines above it are skipped", path, line_number)
    return header


def _is_data_row(cells: list[str], later_rows: list[list[str]], expected: Collection[str]) -> bool:
    """Return whether `cells` are all numbers, or recur in `later_rows` and are not all names."""
    values = {entry for row in later_rows if row != cells for entry in enumerate(row)}
    numeric = {i for i, cell in enumerate(cells) if parse_number(cell) is not None}
    recurring = {i for i, cell in enumerate(cells) if cell and (i, cell) in values}
    matching = {i for i, cell in enumerate(cells) if normalize_name(cell) in expected}
    if len(numeric) == sum(map(bool, cells)):
        return True
    return bool(matching and recurring and (numeric | recurring) - matching)


def _parse_lines(
    path: Path, delimiter: str, quoted: bool, header: Record, preview: list[Record]
) -> Iterator[Record]:
    """Yield the records after `header`. If `quoted` is false, quotes are literal characters."""
    header_line, columns = header
    lines, raw_lines = tee(islice(read_lines(path), header_line, None))
    reader = csv.reader(
        lines,
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    known_values = {cell for _, cells in preview for cell in cells}
    line_number = header_line + 1
    try:
        for cells in reader:
            source = list(islice(raw_lines, header_line + reader.line_num + 1 - line_number))
            if len(source) > 1 and _are_rows(source, delimiter, len(columns), known_values):
                raise csv.Error(f"a quoted cell spans {len(source)} lines that each form a row")
            yield from _drop_blanks([(line_number, cells)])
            line_number += len(source)
    except csv.Error as error:
        raise QuotingError(f"line {line_number}: {error}. Check the quotes") from error


def _are_rows(lines: Sequence[str], delimiter: str, width: int, known_values: set[str]) -> bool:
    """Return whether the `lines` of one record are rows that two stray quotes have merged."""
    rows = [line.rstrip("\r\n").split(delimiter) for line in lines if line.strip()]
    if any(len(cells) != width for cells in rows):
        return False
    # Prose contains commas, so other delimiters than tab also need a column of ids or labels.
    return delimiter == "\t" or any(
        all(cell in known_values or parse_number(cell) is not None for cell in column)
        for column in zip(*rows, strict=True)
    )


def _iterate_rows(records: Iterable[Record], header: Record) -> Iterator[Row]:
    """Yield the `records` below `header` as rows, omitting empty cells."""
    header_line, columns = header
    for line_number, cells in records:
        # Concatenated files repeat the header. With one column, an equal line is data.
        if line_number <= header_line or (cells == columns and len(columns) > 1):
            continue
        if len(cells) > len(columns):
            raise PrunusError(
                f"line {line_number} has {len(cells)} cells, but the header on line {header_line} "
                f"names {len(columns)} columns. Quote each cell that contains the delimiter"
            )
        yield {column: cell for column, cell in zip(columns, cells, strict=False) if cell}
