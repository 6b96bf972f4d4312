"""Encoders for texts, text pairs, tagged words, chats and language model corpora."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, groupby
from typing import Any, ClassVar

from prunus.data.batch import Batch
from prunus.data.decoding import IGNORE_INDEX
from prunus.errors import PrunusError
from prunus.sources import chat
from prunus.sources.encoders import Cells, Encoder, Sample, stack_targets
from prunus.sources.padding import Padding
from prunus.sources.table import normalize_name, parse_nested


@dataclass
class TextEncoder(Encoder):
    """Encodes a text, a pair, a list of words or a chat, truncated to `max_length` tokens."""

    tokenizer: Any
    max_length: int
    padding: Padding
    prefix: str = ""

    # Samples are sorted by length within a window, which minimizes padding.
    window_size = 4096
    max_input_count: ClassVar[int | None] = 2

    def encode_row(self, cells: Cells) -> Sample:
        chats = [chat.parse_messages(*item) for item in cells.inputs.items()]
        if all(chats):
            text = chat.render_messages(self.tokenizer, list(chain(*chats)))
            tokens = self.tokenize(text, add_special_tokens=False)
        elif isinstance(words := _parse_words(cells), list):
            tokens = self.tokenize(words, is_split_into_words=True)
        else:
            tokens = self.tokenize(*self.get_texts(cells))
        return Sample(dict(tokens), cells.parse_target())

    def build_batches(self, samples: list[Sample]) -> Iterator[Batch]:
        size, can_pad = self.padding.max_batch_size, self.padding.side is not None
        ordered = sorted(samples, key=count_tokens)
        for _, grouped in groupby(ordered, key=lambda sample: can_pad or count_tokens(sample)):
            group = list(grouped)
            for start in range(0, len(group), size):
                yield self.collate_samples(group[start : start + size])

    def collate_samples(self, samples: list[Sample], target_side: str = "right") -> Batch:
        """Return `samples` as one batch, with sequence targets padded on `target_side`."""
        inputs = self.padding.stack_inputs([sample.inputs for sample in samples])
        return Batch((), inputs, stack_targets(samples, target_side), len(samples))

    def tokenize(self, *texts: Any, **options: Any) -> Any:
        """Return the tokenizer's truncated output for `texts`."""
        return self.tokenizer(*texts, truncation=True, max_length=self.max_length, **options)

    def get_texts(self, cells: Cells) -> list[str]:
        """Return the input cells as strings, with `prefix` before the first."""
        first, *others = (require_text(cell, column) for column, cell in cells.inputs.items())
        return [self.prefix + first.strip(), *map(str.strip, others)]


class TaggingEncoder(TextEncoder):
    """Encodes words with one tag each. The first token of a word carries its tag."""

    max_input_count = 1

    def encode_row(self, cells: Cells) -> Sample:
        if cells.label is None:
            return super().encode_row(cells)
        words = [str(word) for word in _split_cell(cells.get_first_input())]
        tags = [cells.parse_label(tag) for tag in _split_cell(cells.label)]
        if len(tags) != len(words):
            raise PrunusError(f"the row has {len(words)} words and {len(tags)} tags")
        tokens = self.tokenize(words, is_split_into_words=True)
        word_ids = tokens.word_ids()
        target = [
            IGNORE_INDEX if word_id in (None, previous) else tags[word_id]
            for word_id, previous in zip(word_ids, [None, *word_ids], strict=False)
        ]
        return Sample(dict(tokens), target)

    def collate_samples(self, samples: list[Sample], target_side: str = "right") -> Batch:
        return super().collate_samples(samples, self.padding.side or target_side)


class LanguageModelEncoder(TextEncoder):
    """Concatenates texts and splits them into blocks of `max_length`.

    A chat, or a prompt with its completion, is split singly and has labels on its answers only.
    """

    max_input_count = None
    optional_names = ("system", "input")

    def encode_row(self, cells: Cells) -> Sample:
        chats = [chat.parse_messages(*item) for item in cells.inputs.items()]
        has_answer = chat.has_answer_column(cells.inputs)
        if any(chats) or (has_answer and self.tokenizer.chat_template):
            ids, labels = chat.tokenize_chat(self.tokenizer, self._build_messages(cells, chats))
            return Sample({"chat": ids}, labels)
        if isinstance(words := _parse_words(cells), list):
            texts = [" ".join(words)]
        else:
            texts = [require_text(cell, column) for column, cell in cells.inputs.items()]
        if has_answer:
            prompt = self.prefix + "\n".join(filter(None, texts[:-1]))
            ids, labels = chat.tokenize_completion(self.tokenizer, prompt, texts[-1])
            bos = self._start_ids
            return Sample({"chat": bos + ids}, [IGNORE_INDEX] * len(bos) + labels)
        text = self.prefix + "".join(f"{line}\n" for line in texts)
        ids = self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return Sample({"text": ids})

    def build_batches(self, samples: list[Sample]) -> Iterator[Batch]:
        corpus = [token for sample in samples for token in sample.inputs.get("text", ())]
        blocks = self._split_blocks(corpus, None, self._start_ids)
        for sample in samples:  # A chat has its own start token.
            blocks += self._split_blocks(sample.inputs.get("chat", []), sample.target, [])
        if any(block.target for block in blocks):
            blocks = [Sample(b.inputs, b.target or b.inputs["input_ids"]) for b in blocks]
        return super().build_batches(blocks)

    @cached_property
    def _start_ids(self) -> list[int]:
        return [i for i in self.tokenizer("")["input_ids"] if i == self.tokenizer.bos_token_id][:1]

    def _build_messages(self, cells: Cells, chats: list[list[chat.Message]]) -> list[chat.Message]:
        """Return the `chats` of `cells` in order, with a message for each cell of plain text."""
        messages: list[chat.Message] = []
        for index, (column, cell) in enumerate(cells.inputs.items()):
            if chats[index]:
                messages += chats[index]
                continue
            text = require_text(cell, column).strip()
            if index == len(chats) - 1:
                if not text:
                    raise PrunusError(f"column {column!r} is empty")
                messages.append({"role": "assistant", "content": text})
            elif text and normalize_name(column) == "system":
                messages.append({"role": "system", "content": text})
            elif text and messages and messages[-1]["role"] == "user":
                messages[-1]["content"] += f"\n\n{text}"
            elif text:
                messages.append({"role": "user", "content": self.prefix + text})
        return messages

    def _split_blocks(
        self, ids: list[int], labels: list[int] | None, bos: list[int]
    ) -> list[Sample]:
        """Return the blocks of `ids`, each after `bos`, that have a token to predict."""
        step, blocks = self.max_length - len(bos), []
        for start in range(0, max(len(ids) - 1, 1), step) if ids else ():
            block = bos + ids[start : start + step]
            target = labels and labels[start : start + step]
            if not target or max(target[1:], default=-1) >= 0:
                inputs = {"input_ids": block, "attention_mask": [1] * len(block)}
                blocks.append(Sample(inputs, target))
        return blocks


def require_text(cell: Any, column: str) -> str:
    """Return the scalar `cell` of `column` as a string. Nested values raise an error."""
    if isinstance(cell, list | dict | bytes):
        raise PrunusError(f"column {column!r} must hold text; got {cell!r:.60}")
    return str(cell)


def count_tokens(sample: Sample) -> int:
    """Return the unpadded length of the tokenized `sample`."""
    return len(sample.inputs["input_ids"])


def _split_cell(cell: Any) -> list[Any]:
    items = parse_nested(cell)
    return items if isinstance(items, list) else str(cell).split()


def _parse_words(cells: Cells) -> list[str] | None:
    """Return the list of words in the only input cell, or None."""
    (column, cell), *others = cells.inputs.items()
    words = parse_nested(cell) if normalize_name(column) == "tokens" else cell
    is_words = isinstance(words, list) and all(isinstance(word, str) for word in words)
    return words if is_words and not others else None
