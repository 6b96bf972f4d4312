"""The inputs of embedding models and rerankers, as sentence-transformers prepares them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from prunus.data.batch import Batch
from prunus.data.sentence_files import (
    INPUT_CONFIG_FILE,
    MODEL_CONFIG_FILE,
    attach_object_files,
    get_sentence_config,
)
from prunus.errors import PrunusError
from prunus.serialization.source_metadata import set_source_metadata
from prunus.sources.columns import QUERY_NAMES
from prunus.sources.encoders import Cells, Sample
from prunus.sources.padding import Padding
from prunus.sources.table import normalize_name, parse_nested
from prunus.sources.text_encoders import TextEncoder, require_text
from prunus.structure.edits import copy_model
from prunus.tasks.libraries import get_library_class_name, has_transformers_head

# The prompts that `encode_document` tries, in its order.
_DOCUMENT_PROMPTS = ("document", "passage", "corpus")


@dataclass
class _RetrievalEncoder(TextEncoder):
    """Encodes a row as several samples, because a cell may hold a list of passages."""

    prompts: dict[str, str] = field(default_factory=dict)  # by name; `prefix` is the default
    lowercases: bool = False

    def build_batches(self, samples: list[Sample]) -> Iterator[Batch]:
        return super().build_batches([Sample(each) for row in samples for each in row.inputs])

    def tokenize_texts(self, *texts: str) -> dict[str, Any]:
        """Return the model inputs for one text or one pair."""
        return dict(self.tokenize(*(text.lower() if self.lowercases else text for text in texts)))


class _EmbeddingEncoder(_RetrievalEncoder):
    """Encodes each text alone, with the query or document prompt if its column says which."""

    max_input_count = None

    def encode_row(self, cells: Cells) -> Sample:
        is_query = {column: normalize_name(column) in QUERY_NAMES for column in cells.inputs}
        samples = []
        for column, cell in cells.inputs.items():
            names: tuple[str, ...] = ("query",) if is_query[column] else ()
            if any(is_query.values()) or normalize_name(column) in _DOCUMENT_PROMPTS:
                names = names or _DOCUMENT_PROMPTS
            prompt = next(filter(None, map(self.prompts.get, names)), self.prefix)
            samples += [self.tokenize_texts(prompt + text) for text in _list_texts(column, cell)]
        return Sample(samples)


class _RerankingEncoder(_RetrievalEncoder):
    """Encodes a query with each of its passages."""

    def encode_row(self, cells: Cells) -> Sample:
        (column, query), *others = cells.inputs.items()
        if not others:
            raise PrunusError(
                f"a reranker takes a query and a passage; got only the column {column!r}. "
                "Name the columns query and passage, or pass --input-column twice"
            )
        query = self.prefix + require_text(query, column).strip()
        return Sample([self.tokenize_texts(query, text) for text in _list_texts(*others[0])])


def build_retrieval_encoder(
    model: nn.Module, task: str, tokenizer: Any, max_length: int, padding: Padding, prefix: str
) -> TextEncoder:
    """Return the encoder of `model` for the `task` "embedding" or "reranking".

    A non-empty `prefix` replaces the model's own prompts.
    """
    config = {} if prefix else get_sentence_config(model, MODEL_CONFIG_FILE)
    prompts = config.get("prompts") or {}
    prefix = prefix or prompts.get(config.get("default_prompt_name")) or ""
    lowercases = bool(get_sentence_config(model, INPUT_CONFIG_FILE).get("do_lower_case"))
    encoder_class = _RerankingEncoder if task == "reranking" else _EmbeddingEncoder
    return encoder_class(tokenizer, max_length, padding, prefix, prompts, lowercases)


def unwrap_sentence_model(model: Any) -> nn.Module:
    """Return the transformers model in a sentence-transformers `model`, or any other `model`.

    The result is a copy that shares the weights, and carries the tokenizer and the pooling.
    """
    class_name = get_library_class_name(model, "sentence_transformers")
    if class_name is None or not hasattr(model, "transformers_model"):
        return model
    transformer = model.transformers_model
    is_supported = transformer is not None and (
        class_name == "SentenceTransformer"
        or has_transformers_head(transformer, "ForSequenceClassification")
    )
    if not is_supported or getattr(transformer, "main_input_name", None) != "input_ids":
        modules = ", ".join(type(module).__name__ for module in model)
        raise PrunusError(
            "model must be a SentenceTransformer around a text encoder, or a CrossEncoder around "
            f"a sequence classifier; got a {class_name} of {modules}."
        )
    transformer = copy_model(transformer, share_weights=True)
    attach_object_files(transformer, model)
    set_source_metadata(transformer, name=str(transformer.name_or_path), processor=model.tokenizer)
    return transformer


def _list_texts(column: str, cell: Any) -> list[str]:
    """Return the text in `cell`, or each text of a list. The words of `tokens` form one text."""
    items = parse_nested(cell)
    if not (isinstance(items, list) and all(isinstance(item, str) for item in items)):
        return [require_text(cell, column).strip()]
    return [" ".join(items)] if normalize_name(column) == "tokens" else list(map(str.strip, items))
