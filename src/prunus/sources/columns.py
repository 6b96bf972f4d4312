"""Select the input and label columns of a table by their conventional names."""

import re
from collections.abc import Sequence
from itertools import product

from prunus.errors import PrunusError
from prunus.sources.table import Table, normalize_name

_TEXT_PAIRS = [
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("question", "context"),
    ("query", "passage"),
    ("text", "text_pair"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("prompt", "completion"),
]
CHAT_NAMES = ("messages", "conversations", "conversation")
ANSWER_NAMES = ("completion", "response", "output", "answer")
QUERY_NAMES = ("query", "question", "anchor")
_PASSAGE_NAMES = ("passage", "passages", "document", "documents", "positive", "answer", "text")
_RETRIEVAL_PAIRS: list[tuple[str, ...]] = [*product(QUERY_NAMES, _PASSAGE_NAMES)]
# A task's own input columns. These precede the conventional names of its modality.
_INPUT_NAMES_BY_TASK = {
    "causal-lm": [
        (*system, *prompt, answer)
        for system in (("system",), ())
        for prompt in (("prompt",), ("instruction", "input"), ("instruction",), ("question",))
        for answer in ANSWER_NAMES
    ],
    "embedding": _RETRIEVAL_PAIRS,
    "reranking": _RETRIEVAL_PAIRS,
}
_TEXT_NAMES = ("text", "sentence", "tokens", "document", "article", "review", "content")
_PATH_NAMES = ("file_name", "filename", "file", "path")
# In order of priority.
_INPUT_NAMES: dict[str, list[tuple[str, ...]]] = {
    "text": [*_TEXT_PAIRS, *zip((*_TEXT_NAMES, *CHAT_NAMES, "source"))],
    "image": [*zip(("image", "img", "photo", "image_path", *_PATH_NAMES))],
    "audio": [*zip(("audio", "sound", "audio_path", *_PATH_NAMES))],
}
_CLASS_NAMES = ("label", "labels", "class", "category", "target", "sentiment", "ner_tags", "tags")
_NUMERIC_LABEL_NAMES = ("label", "labels", "target", "class")
_LABEL_NAMES_BY_TASK = {
    "causal-lm": (),
    "embedding": (),
    "outputs": (),
    "reranking": (),
    "detection": ("objects",),
    "question-answering": ("answers", "answer"),
    "regression": ("label", "labels", "target", "score"),
    "segmentation": ("mask", "annotation", "segmentation", "label"),
    "seq2seq": ("target", "summary", "highlights", "translation", "caption", "label", "text"),
    "speech-recognition": ("text", "transcript", "transcription", "sentence"),
}
# The names that pandas gives to a saved index, after normalization.
_INDEX_NAME = re.compile(r"|unnamed:_\d+|index_level_\d+")


def get_header_names(modality: str, task: str | None, input_columns: Sequence[str]) -> set[str]:
    """Return the normalized column names that identify the header row of a file."""
    if input_columns:
        return set(map(normalize_name, input_columns))
    return {names[0] for names in _list_input_names(modality, task)}


def select_columns(
    table: Table, modality: str, task: str | None, inputs: Sequence[str], labels: Sequence[str]
) -> tuple[list[str], list[str]]:
    """Return the input and label columns of `table`. Non-empty `inputs` and `labels` override."""
    input_columns = [find_column(table, name) for name in inputs]
    label_columns = [find_column(table, name) for name in labels]
    if not input_columns and modality != "numeric":
        input_columns = _infer_inputs(table, modality, task, label_columns)
    if not label_columns:
        candidates = _LABEL_NAMES_BY_TASK.get(task or "", _CLASS_NAMES)
        available = _list_names(table, input_columns)
        names = _NUMERIC_LABEL_NAMES if modality == "numeric" else candidates
        label_columns = [find_column(table, name) for name in names if name in available][:1]
    if not input_columns:
        input_columns = [
            find_column(table, column)
            for column in table.columns
            if column not in label_columns and not _INDEX_NAME.fullmatch(normalize_name(column))
        ]
    return input_columns, label_columns


def find_column(table: Table, name: str) -> str:
    """Return the one column of `table` that equals `name`, exactly or after normalization."""
    matches = [column for column in table.columns if column == name] or [
        column for column in table.columns if normalize_name(column) == normalize_name(name)
    ]
    if len(matches) != 1:
        raise PrunusError(
            f"{table.name} has {len(matches) or 'no'} columns named {name!r}. "
            f"Its columns are {format_columns(table.columns)}."
        )
    return matches[0]


def format_columns(columns: Sequence[str], max_count: int = 30) -> str:
    """Return the first `max_count` names of `columns` as a comma-separated list."""
    remainder = f" and {len(columns) - max_count} more" if len(columns) > max_count else ""
    return ", ".join(map(repr, columns[:max_count])) + remainder


def _list_names(table: Table, excluded: Sequence[str]) -> set[str]:
    return {normalize_name(column) for column in table.columns if column not in excluded}


def _list_input_names(modality: str, task: str | None) -> list[tuple[str, ...]]:
    task_names = _INPUT_NAMES_BY_TASK.get(task or "", []) if modality == "text" else []
    return [*task_names, *_INPUT_NAMES.get(modality, [])]


def _infer_inputs(
    table: Table, modality: str, task: str | None, label_columns: Sequence[str]
) -> list[str]:
    available = _list_names(table, label_columns)
    for names in _list_input_names(modality, task):
        if available.issuperset(names):
            return [find_column(table, name) for name in names]
    raise PrunusError(
        f"{table.name} has no {modality} column with a conventional name. Its header is "
        f"{format_columns(table.columns)}. Select a column with --input-column, or make the "
        "header the first line."
    )
