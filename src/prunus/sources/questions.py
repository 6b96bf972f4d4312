"""The encoder for extractive question answering on SQuAD-style rows."""

from dataclasses import replace
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from prunus.data.batch import Batch
from prunus.data.decoding import IGNORE_INDEX
from prunus.errors import PrunusError
from prunus.sources.encoders import Cells, Sample
from prunus.sources.table import parse_nested
from prunus.sources.text_encoders import TextEncoder, count_tokens, require_text

Span = tuple[int, int]


class QuestionEncoder(TextEncoder):
    """Encodes a question and its context, with each reference answer as an inclusive token span.

    A long context is cropped to the first window that contains the first answer.
    """

    def encode_row(self, cells: Cells) -> Sample:
        if len(cells.inputs) != 2:
            raise PrunusError("question answering needs two input columns: question and context")
        question, context = (require_text(cell, column) for column, cell in cells.inputs.items())
        # Left-padded models (XLNet) are fine-tuned with the context first.
        context_index = int(self.tokenizer.padding_side == "right")
        texts = [question.strip()]
        texts.insert(context_index, context)
        windows = self.tokenizer(
            *texts,
            truncation=("only_first", "only_second")[context_index],
            max_length=self.max_length,
            stride=self.max_length // 4,
            return_overflowing_tokens=True,
            return_offsets_mapping=True,
        )

        def find_tokens(window: int, span: Span) -> list[int]:
            tokens = zip(
                windows.sequence_ids(window), windows["offset_mapping"][window], strict=True
            )
            return [
                position
                for position, (sequence_id, (start, end)) in enumerate(tokens)
                if sequence_id == context_index and start < span[1] and end > span[0]
            ]

        window = 0
        target: list[Span] | None = None if cells.label is None else []
        if cells.label is not None and (spans := _locate_answers(cells.label, context)):
            indices = range(len(windows["input_ids"]))
            window = max(indices, key=lambda index: len(find_tokens(index, spans[0])))
            target = [(t[0], t[-1]) for span in spans if (t := find_tokens(window, span))]
            if not target:
                raise PrunusError(f"the answer {context[slice(*spans[0])]!r} has no tokens")
        names = [name for name in self.tokenizer.model_input_names if name in windows]
        return Sample({name: windows[name][window] for name in names}, target)

    def collate_samples(self, samples: list[Sample], target_side: str = "right") -> Batch:
        """Return a batch with a (samples, answers, 2) target. [0, 0] marks no answer."""
        batch = super().collate_samples([Sample(sample.inputs) for sample in samples])
        if samples[0].target is None:
            return batch
        length = max(map(count_tokens, samples))
        targets = []
        for sample in samples:
            shift = length - count_tokens(sample) if self.padding.side == "left" else 0
            spans = [(start + shift, end + shift) for start, end in sample.target]
            targets.append(torch.tensor(spans or [(0, 0)]))
        return replace(batch, target=pad_sequence(targets, True, IGNORE_INDEX))


def _locate_answers(label: Any, context: str) -> list[Span]:
    """Return the half-open character span in `context` of each answer in `label`."""
    answers = parse_nested(label)
    if isinstance(answers, dict) and isinstance(answers.get("text"), list):
        # Hugging Face stores a list of records as a record of lists.
        keys = [key for key in ("text", "answer_start") if key in answers]
        rows = zip(*(answers[key] for key in keys), strict=True)
        answers = [dict(zip(keys, row, strict=True)) for row in rows]
    answers = answers if isinstance(answers, list) else [answers]
    return [_locate_answer(answer, context) for answer in answers if answer != ""]


def _locate_answer(answer: Any, context: str) -> Span:
    record = answer if isinstance(answer, dict) else {"text": answer}
    text = str(record["text"])
    start = record.get("answer_start", context.find(text))
    if start < 0 or not context.startswith(text, start):
        location = f"at answer_start={start} of" if start >= 0 else "in"
        raise PrunusError(f"the answer {text!r:.60} is not {location} the context")
    return start, start + len(text)
