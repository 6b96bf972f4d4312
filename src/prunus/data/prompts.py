"""The prompts in a causal language model's batches, and the answers that a model generates."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from prunus.data.batch import Batch
from prunus.data.decoding import IGNORE_INDEX
from prunus.data.outputs import collect_tensors, find_padding_mask, use_evaluation_mode

TokenIds = list[int]

PLACEHOLDER = "\ue000"  # a private-use character, which no chat template writes


def get_input_ids(batch: Batch) -> Tensor:
    """Return the (samples, tokens) ids that `batch` passes to a language model."""
    return batch.kwargs.get("input_ids", collect_tensors((batch.args, batch.kwargs))[0])


def extract_texts(batch: Batch) -> list[TokenIds]:
    """Return the unpadded token ids of each sample of `batch`."""
    return _remove_padding(get_input_ids(batch), batch)


def extract_prompts(batch: Batch) -> list[TokenIds]:
    """Return the tokens before the first label, for each sample of `batch` that masks a prompt."""
    if not isinstance(batch.target, Tensor) or batch.target.shape != get_input_ids(batch).shape:
        return []
    samples = zip(extract_texts(batch), _remove_padding(batch.target, batch), strict=True)
    prompts = (
        ids[: next((index for index, label in enumerate(labels) if label >= 0), 0)]
        for ids, labels in samples
    )
    # Some collators mask the first token, which is never predicted.
    return [prompt for prompt in prompts if len(prompt) > 1]


def _remove_padding(values: Tensor, batch: Batch) -> list[TokenIds]:
    mask = find_padding_mask(values.shape, batch)
    if mask is None:
        return values.tolist()
    return [row[is_token].tolist() for row, is_token in zip(values, mask, strict=True)]


@dataclass(frozen=True)
class TextGenerator:
    """The settings with which a causal language model and its compressed copies generate."""

    tokenizer: Any  # may be None
    end_token_ids: TokenIds
    max_length: int
    device: torch.device

    @property
    def is_chat_model(self) -> bool:
        """Whether the tokenizer has a chat template."""
        return bool(getattr(self.tokenizer, "chat_template", None))

    def render_prompt(self, question: str) -> str:
        """Return the chat template applied to `question`, up to the start of the answer."""
        messages = [{"role": "user", "content": question}]
        return self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True
        )

    @property
    def template_parts(self) -> tuple[str, str]:
        """The text that `render_prompt` puts before a question, and after it."""
        prefix, _, suffix = self.render_prompt(PLACEHOLDER).partition(PLACEHOLDER)
        return prefix, suffix

    def encode_text(self, text: str) -> TokenIds:
        """Return the token ids of the rendered `text`, with no special tokens added."""
        return self.tokenizer(text, add_special_tokens=False)["input_ids"]

    def decode_text(self, token_ids: TokenIds) -> str:
        """Return the text of `token_ids`, or the ids themselves if there is no tokenizer."""
        if self.tokenizer is None:
            return " ".join(map(str, token_ids))
        return self.tokenizer.decode(token_ids, skip_special_tokens=True).strip()

    def filter_prompts(self, prompts: Sequence[TokenIds], answer_length: int) -> list[TokenIds]:
        """Return the `prompts` that leave `answer_length` tokens, or half the context, free."""
        max_length = max(self.max_length - answer_length, self.max_length // 2)
        return [prompt for prompt in prompts if 0 < len(prompt) <= max_length]

    def get_answer_limit(self, prompts: Sequence[TokenIds], answer_length: int) -> int:
        """Return `answer_length`, or fewer tokens if the context ends before that."""
        return min(answer_length, self.max_length - max(map(len, prompts)))

    def generate_answers(
        self, model: Any, prompts: Sequence[TokenIds], answer_length: int, *, do_sample: bool
    ) -> list[TokenIds]:
        """Return up to `answer_length` tokens of `model` for each prompt, with the end token."""
        inputs = self._stack_inputs(prompts, "left")
        with use_evaluation_mode(model):
            sequences = model.generate(
                **inputs,
                max_length=max(map(len, prompts)) + self.get_answer_limit(prompts, answer_length),
                max_new_tokens=None,
                do_sample=do_sample,
                num_beams=1,
                num_return_sequences=1,
                return_dict_in_generate=False,
                use_cache=True,
                pad_token_id=self._padding_id,
                eos_token_id=self.end_token_ids or None,
            )
        answers = sequences[:, inputs["input_ids"].shape[1] :].tolist()
        ends = ([i + 1 for i, t in enumerate(ids) if t in self.end_token_ids] for ids in answers)
        return [ids[: min(end, default=None)] for ids, end in zip(answers, ends, strict=True)]

    def build_batches(
        self, prompts: Sequence[TokenIds], answers: Sequence[TokenIds], batch_size: int
    ) -> list[Batch]:
        """Return `prompts` and `answers` in batches of similar lengths, labelled on the answers."""
        pairs = sorted(zip(prompts, answers, strict=True), key=lambda pair: sum(map(len, pair)))
        batches = []
        for start in range(0, len(pairs), batch_size):
            group = pairs[start : start + batch_size]
            inputs = self._stack_inputs([prompt + answer for prompt, answer in group], "right")
            labels = [[IGNORE_INDEX] * len(prompt) + answer for prompt, answer in group]
            batches.append(Batch((), inputs, self._pad(labels, IGNORE_INDEX, "right"), len(group)))
        return batches

    @property
    def _padding_id(self) -> int:
        return next(iter(self.end_token_ids), 0)

    def _stack_inputs(self, rows: Sequence[TokenIds], side: str) -> dict[str, Tensor]:
        return {
            "input_ids": self._pad(rows, self._padding_id, side),
            "attention_mask": self._pad([[1] * len(row) for row in rows], 0, side),
        }

    def _pad(self, rows: Sequence[TokenIds], value: int, side: str) -> Tensor:
        return pad_sequence(list(map(torch.tensor, rows)), True, value, side).to(self.device)
