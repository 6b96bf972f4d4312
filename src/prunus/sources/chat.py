"""Chat messages in table cells, and the tokens of their answers."""

from collections.abc import Mapping, Sequence
from typing import Any

from prunus.data.decoding import IGNORE_INDEX
from prunus.data.prompts import PLACEHOLDER
from prunus.errors import PrunusError
from prunus.sources.columns import ANSWER_NAMES, CHAT_NAMES
from prunus.sources.table import normalize_name, parse_nested

Message = dict[str, Any]

_STANDARD_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
# A template may put whitespace between an answer and its end token.
_MAX_END_TOKEN_OFFSET = 2


def parse_messages(column: str, cell: Any) -> list[Message]:
    """Return the role/content or ShareGPT from/value messages in `cell`, or an empty list."""
    items = parse_nested(cell)
    messages = list(map(_parse_message, items)) if isinstance(items, list) else []
    if messages and all(messages):
        return messages
    if any(messages) or normalize_name(column) in CHAT_NAMES:
        raise PrunusError(
            f"column {column!r} must hold a list of messages, each with a role and content; "
            f"got {cell!r:.80}"
        )
    return []


def _parse_message(item: Any) -> Message:
    if not isinstance(item, dict):
        return {}
    # Parquet fills the fields that a message lacks with null.
    fields = {normalize_name(key): value for key, value in item.items() if value is not None}
    if {"from", "value"} <= fields.keys():
        fields = {"role": fields["from"], "content": fields["value"]}
    if "role" not in fields or fields.keys().isdisjoint(("content", "tool_calls")):
        return {}
    role = normalize_name(fields["role"])
    return {"content": ""} | fields | {"role": _ROLES.get(role, role)}


def has_answer_column(cells: Mapping[str, Any]) -> bool:
    """Return whether the last of `cells` answers the ones before it, by its column name."""
    return len(cells) > 1 and normalize_name(list(cells)[-1]) in ANSWER_NAMES


def render_messages(tokenizer: Any, messages: list[Message]) -> str:
    """Return the chat template of `tokenizer` applied to `messages`."""
    if not tokenizer.chat_template:
        raise PrunusError(
            "the row holds chat messages, but the tokenizer has no chat template. "
            "Provide a column of rendered text"
        )
    # A template accepts any role, so a misspelled one would silently leave an answer unlabelled.
    for role in (message["role"] for message in messages):
        if role not in _STANDARD_ROLES and role not in str(tokenizer.chat_template):
            raise PrunusError(
                f"a role must be one of {', '.join(_STANDARD_ROLES)}, or be named in the chat "
                f"template; got {role!r:.60}"
            )
    return tokenizer.apply_chat_template(messages, tokenize=False)


def tokenize_chat(tokenizer: Any, messages: list[Message]) -> tuple[list[int], list[int] | None]:
    """Return the token ids of `messages`, and labels on the answers and their end tokens.

    An answer is the part of the text that changes when its message is replaced, which holds for
    any template. The labels are None if no message is an answer.
    """
    text = render_messages(tokenizer, messages)
    token_ids = _tokenize_text(tokenizer, text)
    labels = [IGNORE_INDEX] * len(token_ids)
    placeholder = {"role": "assistant", "content": PLACEHOLDER}
    for index in (i for i, message in enumerate(messages) if message["role"] == "assistant"):
        other = render_messages(tokenizer, [*messages[:index], placeholder, *messages[index + 1 :]])
        prefix = text[: _count_common_items(text, other)]
        suffix_length = _count_common_items(text[len(prefix) :][::-1], other[::-1])
        start = _count_leading_tokens(tokenizer, prefix, token_ids)
        stop = len(_tokenize_text(tokenizer, text[: len(text) - suffix_length]))
        following = enumerate(token_ids[stop : stop + _MAX_END_TOKEN_OFFSET], stop + 1)
        stop = next((i for i, token in following if token in tokenizer.added_tokens_decoder), stop)
        labels[start:stop] = token_ids[start:stop]
    return token_ids, labels if max(labels, default=-1) >= 0 else None


def tokenize_completion(
    tokenizer: Any, prompt: str, completion: str
) -> tuple[list[int], list[int]]:
    """Return the token ids of `prompt`, `completion` and the end token, and labels after `prompt`.

    This is for a tokenizer without a chat template.
    """
    if not (prompt[-1:].isspace() or completion[:1].isspace()):
        prompt += "\n"
    token_ids = _tokenize_text(tokenizer, prompt + completion + (tokenizer.eos_token or ""))
    start = _count_leading_tokens(tokenizer, prompt, token_ids)
    return token_ids, [IGNORE_INDEX] * start + token_ids[start:]


def _tokenize_text(tokenizer: Any, text: str) -> list[int]:
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def _count_leading_tokens(tokenizer: Any, prefix: str, token_ids: list[int]) -> int:
    """Return how many `token_ids` lie within `prefix`. Its end may merge into the next token."""
    return _count_common_items(_tokenize_text(tokenizer, prefix), token_ids)


def _count_common_items(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Return the length of the longest common prefix of `first` and `second`."""
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
