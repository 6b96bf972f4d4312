"""Resolve --data values (files, globs, directories and dataset names) to tables."""

import glob
from collections.abc import Collection, Sequence
from pathlib import Path

from prunus.errors import PrunusError, wrap_errors
from prunus.sources import delimited, records
from prunus.sources.table import Row, Table, build_table, get_format_suffix

_RECORD_READERS = {
    ".parquet": records.read_parquet,
    ".jsonl": records.read_json_lines,
    ".ndjson": records.read_json_lines,
    ".json": records.read_json,
    ".txt": records.read_text,
}
_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", *_RECORD_READERS)
_NON_MEDIA_SUFFIXES = (*_TABLE_SUFFIXES, ".md", ".db", ".ini", ".xml")
_DATASET_PATTERNS = (*records.SAVED_DATASET_FILES, "*.parquet", "data/*.parquet")


def open_tables(specs: Sequence[str], modality: str, expected: Collection[str]) -> list[Table]:
    """Return the tables that `specs` name. `expected` are the column names that mark a header."""
    tables, media_paths = [], []
    for spec in (match for pattern in specs for match in _expand_glob(pattern)):
        path = Path(spec)
        if modality in ("image", "audio") and _is_media_file(path):
            media_paths.append(path)
            continue
        with wrap_errors(f"Cannot read {spec}"):
            tables.append(_open_table(spec, modality, expected))
    if media_paths:
        is_labelled = len({path.parent for path in media_paths}) > 1
        rows: list[Row] = [
            {modality: str(path)} | ({"label": path.parent.name} if is_labelled else {})
            for path in media_paths
        ]
        tables.append(build_table(f"{len(rows)} {modality} files", rows, Path()))
    return tables


def is_dataset_directory(path: Path) -> bool:
    """Return whether the directory `path` holds a saved or Parquet Hugging Face dataset."""
    return any(any(path.glob(pattern)) for pattern in _DATASET_PATTERNS)


def _expand_glob(pattern: str) -> list[str]:
    """Return the sorted matches of `pattern`, or `pattern` alone if it is not a glob."""
    expanded = str(Path(pattern).expanduser()) if pattern.startswith("~") else pattern
    if glob.escape(expanded) == expanded or Path(_split_selector(expanded)[0]).exists():
        return [expanded]
    # Path.glob rejects absolute patterns and matches hidden files.
    if matches := sorted(glob.glob(expanded, recursive=True)):  # noqa: PTH207
        return matches
    raise PrunusError(f"No file matches the pattern {pattern}.")


def _split_selector(spec: str) -> tuple[str, str]:
    """Return the source in `spec`, and the split or sheet name after its "@"."""
    source, separator, selector = spec.rpartition("@")
    return (source, selector) if separator and not Path(spec).exists() else (spec, "")


def _open_table(spec: str, modality: str, expected: Collection[str]) -> Table:
    source, selector = _split_selector(spec)
    path = Path(source)
    if path.is_file():
        return _read_file(path, expected, selector)
    if not path.exists():
        if source.startswith((".", "/")) or (path.suffix and not selector):
            raise PrunusError("no such file or directory")
        return records.read_dataset(source, selector)

    directory = path / selector
    if metadata_paths := _find_metadata(directory, "metadata.*"):
        if len(metadata_paths) > 1:
            raise PrunusError(f"pass one of {', '.join(map(str, metadata_paths))} as --data")
        return _read_file(metadata_paths[0], expected)
    if modality not in ("image", "audio") or is_dataset_directory(path) or not directory.is_dir():
        return records.read_dataset(source, selector)
    if nested := _find_metadata(directory, "*/metadata.*"):
        names = ", ".join(str(metadata_path.parent) for metadata_path in nested)
        raise PrunusError(f"its subdirectories have their own metadata. Pass {names} as --data")
    return _read_media_directory(directory, modality)


def _find_metadata(directory: Path, pattern: str) -> list[Path]:
    suffixes = set(_TABLE_SUFFIXES) - {".txt", ".json"}
    return sorted(path for path in directory.glob(pattern) if get_format_suffix(path) in suffixes)


def _read_file(path: Path, expected: Collection[str], sheet_name: str = "") -> Table:
    suffix = get_format_suffix(path)
    if suffix == ".xlsx":
        return delimited.read_workbook(path, expected, sheet_name)
    if sheet_name:
        raise PrunusError(f"@{sheet_name} requires a workbook or a dataset")
    if suffix in (".csv", ".tsv"):
        return delimited.read_delimited(path, expected)
    if suffix not in _RECORD_READERS:
        raise PrunusError(f"the suffix must be one of {', '.join(_TABLE_SUFFIXES)}; got {suffix!r}")
    return _RECORD_READERS[suffix](path)


def _is_media_file(path: Path) -> bool:
    return path.is_file() and get_format_suffix(path) not in _NON_MEDIA_SUFFIXES


def _read_media_directory(directory: Path, column: str) -> Table:
    """Return the media files under `directory`, labelled by their top-level subdirectory."""
    rows: list[Row] = []
    for path in sorted(directory.glob("*")) + sorted(directory.glob("*/**/*")):
        parts = path.relative_to(directory).parts
        if _is_media_file(path) and not any(part.startswith((".", "__MACOSX")) for part in parts):
            rows.append({column: str(Path(*parts))} | ({"label": parts[0]} if parts[1:] else {}))
    return build_table(str(directory), rows, directory)
