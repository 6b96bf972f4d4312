"""Readers for Parquet, JSON (records, COCO, SQuAD), JSON Lines, text and Hugging Face datasets."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from prunus.errors import PrunusError, import_optional, summarize_error
from prunus.sources.table import (
    Row,
    Table,
    build_streamed_table,
    build_table,
    list_keys,
    read_lines,
)

SAVED_DATASET_FILES = ("state.json", "dataset_dict.json")
_PARQUET_CHUNK_SIZE = 256


def read_parquet(path: Path) -> Table:
    """Return the table in the Parquet file at `path`. Only requested row groups are read."""
    file = import_optional("pyarrow.parquet", "data").ParquetFile(path)

    def read_rows(indices: Sequence[int]) -> Iterator[Row]:
        requested, start = np.asarray(indices), 0
        for group in range(file.num_row_groups):
            stop = start + file.metadata.row_group(group).num_rows
            if ((requested >= start) & (requested < stop)).any():
                for chunk in file.iter_batches(_PARQUET_CHUNK_SIZE, row_groups=[group]):
                    low, high = np.searchsorted(requested, [start, start + len(chunk)])
                    yield from chunk.take(requested[low:high] - start).to_pylist()
                    start += len(chunk)
            start = stop

    schema = file.schema_arrow
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    class_names = get_class_names(metadata.get("info", {}).get("features", {}))
    row_count = file.metadata.num_rows
    return Table(str(path), schema.names, row_count, read_rows, path.parent, class_names)


def read_json_lines(path: Path) -> Table:
    """Return a table with one row for each JSON object in the JSON Lines file at `path`."""

    def iterate_rows() -> Iterator[Row]:
        for line_number, line in enumerate(read_lines(path), 1):
            if line.strip():
                try:
                    yield {**json.loads(line)}
                except (ValueError, TypeError) as error:
                    cause = f"not a JSON object ({summarize_error(error)})"
                    raise PrunusError(f"line {line_number}: {cause}") from error

    return build_streamed_table(path, iterate_rows, list_keys(iterate_rows()))


def read_text(path: Path) -> Table:
    """Return a table whose column "text" holds the non-blank lines of the file at `path`."""

    def iterate_rows() -> Iterator[Row]:
        return ({"text": line.rstrip("\r\n")} for line in read_lines(path) if line.strip())

    return build_streamed_table(path, iterate_rows, ["text"])


def read_json(path: Path) -> Table:
    """Return the records, COCO annotations or SQuAD questions in the JSON file at `path`."""
    try:
        content = json.loads("".join(read_lines(path)), object_hook=_drop_segmentation)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise
        return read_json_lines(path)  # Dataset.to_json writes JSON Lines under this suffix.
    if isinstance(content, dict) and "images" in content:
        return _convert_coco(path, content)
    records = content.get("data") if isinstance(content, dict) else content
    if not isinstance(records, list) or not all(isinstance(row, dict) for row in records):
        raise PrunusError("expected a list of JSON objects, COCO annotations or SQuAD articles")
    if records and "paragraphs" in records[0] and isinstance(content, dict):
        records = [
            {"context": paragraph["context"], **question}
            for article in records
            for paragraph in article["paragraphs"]
            for question in paragraph["qas"]
        ]
    return build_table(str(path), records, path.parent)


def read_dataset(source: str, split: str) -> Table:
    """Return the `split` of the Hugging Face dataset `source`: a directory or NAME[:CONFIG]."""
    datasets = import_optional("datasets", "data")
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    if any(Path(source, name).is_file() for name in SAVED_DATASET_FILES):
        dataset = datasets.load_from_disk(source)
    else:
        name, _, config = (source, "", "") if Path(source).exists() else source.partition(":")
        dataset = datasets.load_dataset(name, config or None)
    if isinstance(dataset, dict):
        split = split or (next(iter(dataset)) if len(dataset) == 1 else "")
        if split not in dataset:
            raise PrunusError(f"select one of the splits {', '.join(dataset)} as {source}@SPLIT")
        dataset = dataset[split]
    undecoded = dataset.with_format("arrow")

    def read_rows(indices: Sequence[int]) -> Iterator[Row]:
        return (undecoded[index].to_pylist()[0] for index in indices)

    name = f"{source}@{split}" if split else source
    class_names = get_class_names(dataset.features.to_dict())
    return Table(name, dataset.column_names, len(dataset), read_rows, class_names=class_names)


def get_class_names(features: dict[str, Any]) -> dict[str, list[str]]:
    """Return the class names of each ClassLabel column in the Hugging Face `features`."""
    elements = {key: f.get("feature", f) for key, f in features.items() if isinstance(f, dict)}
    return {key: f["names"] for key, f in elements.items() if f.get("_type") == "ClassLabel"}


def _drop_segmentation(annotation: Row) -> Row:
    # Polygons take most of a COCO file's memory and are never used.
    if "bbox" in annotation:
        annotation.pop("segmentation", None)
    return annotation


def _convert_coco(path: Path, content: dict[str, Any]) -> Table:
    """Return a table with one row for each image of the COCO annotations `content`."""
    names = {category["id"]: category["name"] for category in content.get("categories", [])}
    objects = defaultdict(list)
    for annotation in content.get("annotations", []):
        category = names[annotation["category_id"]]
        objects[annotation["image_id"]].append(annotation | {"category": category})
    rows: list[Row] = [
        {"image": image["file_name"]} | ({"objects": objects[image["id"]]} if objects else {})
        for image in content["images"]
    ]
    # COCO's own layout has annotations/instances_val2017.json beside val2017/.
    split_directory = path.resolve().parent.parent / path.name.split(".")[0].rpartition("_")[2]
    candidates = [path.parent, path.parent / "images", split_directory]
    matches = (d for d in candidates if rows and (d / rows[0]["image"]).is_file())
    return build_table(str(path), rows, next(matches, path.parent))
