"""The row-indexed table that every data file is read into, and the parsing of its cells."""

import ast
import bz2
import gzip
import json
import lzma
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from prunus.errors import PrunusError

Row = dict[str, Any]

_DECOMPRESSORS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_STRING_LITERAL = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")(\s+(?=['"]))?""")
_BOOLEANS = {"false": 0.0, "true": 1.0}


@dataclass
class Table:
    """A data source whose `read_rows` yields the rows at the given ascending indices."""

    name: str
    columns: list[str]
    row_count: int
    read_rows: Callable[[Sequence[int]], Iterator[Row]]
    base_directory: Path = Path()  # Relative paths in cells are resolved against it.
    class_names: dict[str, list[str]] = field(default_factory=dict)  # Keyed by column.


def build_table(name: str, rows: Sequence[Row], base_directory: Path) -> Table:
    """Return a table of the in-memory `rows`."""
    return Table(
        name, list_keys(rows), len(rows), lambda indices: (rows[i] for i in indices), base_directory
    )


def build_streamed_table(
    path: Path, iterate_rows: Callable[[], Iterator[Row]], columns: list[str]
) -> Table:
    """Return a table that calls `iterate_rows` on each read, so that no row stays in memory."""

    def read_rows(indices: Sequence[int]) -> Iterator[Row]:
        rows, position = iterate_rows(), 0
        for index in indices:
            yield next(islice(rows, index - position, None))
            position = index + 1

    return Table(str(path), columns, sum(1 for _ in iterate_rows()), read_rows, path.parent)


def list_keys(rows: Iterable[Row]) -> list[str]:
    """Return the union of the keys of `rows`, in order of first occurrence."""
    return list(dict.fromkeys(key for row in rows for key in row))


def get_format_suffix(path: Path) -> str:
    """Return the lowercase suffix of `path`, disregarding a compression suffix."""
    is_compressed = path.suffix.lower() in _DECOMPRESSORS
    return (Path(path.stem) if is_compressed else path).suffix.lower()


def open_file(path: Path, mode: str, **options: Any) -> Any:
    """Return the open file at `path`, decompressed according to its suffix."""
    return _DECOMPRESSORS.get(path.suffix.lower(), open)(path, mode, **options)


def read_lines(path: Path) -> Iterator[str]:
    """Yield the lines of the UTF-8 file at `path`, with their line terminators."""
    try:
        with open_file(path, "rt", encoding="utf-8-sig", newline="") as file:
            yield from file
    except UnicodeDecodeError as error:
        raise PrunusError("the encoding is not UTF-8. Save the file as UTF-8") from error


def normalize_name(name: Any) -> str:
    """Return the column or class `name` with uniform Unicode form, case and word separators."""
    text = unicodedata.normalize("NFKC", str(name))
    return "_".join(text.casefold().replace("-", " ").replace("_", " ").split())


def parse_number(cell: Any) -> float | None:
    """Return the finite number in `cell`, or None. False and True are 0 and 1."""
    text = str(cell).strip().lower().replace("\N{MINUS SIGN}", "-")
    try:
        number = _BOOLEANS[text] if text in _BOOLEANS else float(text)
    except ValueError:
        return None
    # float() also accepts "1_2", which is an identifier in a data file.
    return number if math.isfinite(number) and "_" not in text else None


def require_number(cell: Any, description: str) -> float:
    """Return the finite number in `cell`, or raise an error that starts with `description`."""
    if (number := parse_number(cell)) is None:
        raise PrunusError(
            f"{description} must be a finite number with a decimal point and no unit or "
            f"thousands separator; got {cell!r:.60}"
        )
    return number


def _parse_python_literal(text: str) -> Any:
    """NumPy prints a list of strings without commas, which Python would read as one string."""
    return ast.literal_eval(
        _STRING_LITERAL.sub(lambda match: match[1] + "," * bool(match[2]), text)
    )


def parse_nested(cell: Any) -> Any:
    """Return the list or dict that `cell` holds as JSON or as a Python literal, or else `cell`."""
    if isinstance(cell, str) and cell[:1] + cell[-1:] in ("[]", "{}"):
        for parse in (json.loads, _parse_python_literal):
            with suppress(ValueError, SyntaxError, TypeError):
                if isinstance(value := parse(cell), list | dict):
                    return value
    return cell
