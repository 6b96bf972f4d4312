"""Lists and Hugging Face datasets of texts, text pairs and records that are passed from Python."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from prunus.data.outputs import collect_tensors
from prunus.errors import PrunusError
from prunus.serialization.source_metadata import get_processor
from prunus.sources.data import encode_tables
from prunus.sources.options import DataOptions
from prunus.sources.records import get_class_names
from prunus.sources.table import Row, Table, list_keys


def encode_text_rows(data: Any, model: nn.Module, task: str | None) -> Any:
    """Return `data` tokenized for `model` and `task` if its rows are raw text, and else `data`."""
    is_dataset = isinstance(getattr(data, "column_names", None), list) and hasattr(data, "__len__")
    is_indexable = is_dataset or isinstance(data, list | tuple)
    takes_tokens = getattr(model, "main_input_name", None) == "input_ids"
    if not (takes_tokens and is_indexable and len(data) and _convert_row(data[0])):
        return data
    if get_processor(model) is None:
        raise PrunusError(
            f"The data is text, but the tokenizer of this {type(model).__name__} was not found. "
            "Load the model and its tokenizer from one name or directory, or pass token ids."
        )

    def read_row(index: int) -> Row:
        if row := _convert_row(data[index]):
            return row
        raise PrunusError(
            f"Row {index + 1} of the data must be a text, a pair of texts or a record, like the "
            f"first; got {data[index]!r:.60}."
        )

    columns = data.column_names if is_dataset else list_keys(map(read_row, range(len(data))))
    table = Table("The data", columns, len(data), lambda indices: map(read_row, indices))
    if is_dataset:
        table.class_names = get_class_names(data.features.to_dict())
    return encode_tables([table], model, DataOptions(task=task))


def _convert_row(item: Any) -> Row | None:
    """Return the text, pair, conversation or untokenized record `item` as a row, or else None."""
    match item:
        case _ if collect_tensors(item):
            return None
        case str():
            return {"text": item}
        case [str(query), str(passage)]:
            return {"query": query, "passage": passage}
        case [{"role": _}, *_]:
            return {"messages": list(item)}
        case Mapping() if item.keys().isdisjoint(("input_ids", "inputs_embeds")):
            return dict(item)
    return None
