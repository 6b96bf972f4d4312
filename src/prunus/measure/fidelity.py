"""Comparison of a causal language model with the original: KL divergence and generated answers.

Perplexity cannot replace either. Training on the scored kind of text lowers it while the model
forgets everything else, and a model that loops can predict a given text well.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from scipy.special import bdtr

from prunus.data.batch import Batch, split_batches
from prunus.data.outputs import Model, use_evaluation_mode
from prunus.data.prompts import TokenIds, extract_prompts, extract_texts
from prunus.execution.seeding import use_seed
from prunus.tasks.categorical import MIN_LOGIT
from prunus.tasks.language import CausalLanguageModeling

# The prompts for a chat model whose data has too few. They are never trained on.
_QUESTIONS = (
    "What is the capital of Italy?",
    "Say hello in Spanish.",
    "Give me three tips for sleeping better.",
    "Write a Python function that adds two numbers.",
    "Who wrote Pride and Prejudice?",
    "Explain in one sentence what a volcano is.",
    "What is 12 plus 30?",
    "Thank you for your help!",
    "Correct the grammar: she go to school every days.",
    "Which planet is closest to the Sun?",
    "Write a short message that invites a friend to lunch.",
    "Name two animals that live in the ocean.",
    "How many days are there in a week?",
    "Is this review positive or negative? The soup was cold and the waiter was rude.",
    "Why do leaves change color in autumn?",
    "Good morning! How are you today?",
)


@dataclass(frozen=True)
class _FidelityConfig:
    sampled_batch_count: int = 32
    token_count: int = 2048  # of the scored text, for the KL divergence
    prompt_count: int = len(_QUESTIONS)
    text_prompt_length: int = 24  # the tokens of a plain text that a model continues
    answer_length: int = 96
    answer_batch_size: int = 4
    example_count: int = 4
    # At this divergence, the perplexity on text that the original writes has doubled.
    max_divergence: float = math.log(2)
    # An answer loops if this fraction of its n-grams are repetitions.
    ngram_length: int = 4
    max_repeated_fraction: float = 1 / 3
    significance_level: float = 0.02  # of the sign test on failed answers
    # An original whose perplexity exceeds this fraction of its vocabulary is untrained.
    chance_perplexity_fraction: float = 0.5


_CONFIG = _FidelityConfig()


@dataclass(frozen=True)
class Fidelity:
    """How closely a model follows the original. Divergences are in nats per token."""

    kl_divergence: float
    answer_kl_divergence: float | None = None
    # Whether the original is trained, so that a divergence from it is a loss.
    is_binding: bool = True
    answers: list[tuple[str, str, str]] = field(default_factory=list)
    answer_failure: str = ""  # describes the answers if significantly more of them fail

    @property
    def max_divergence(self) -> float:
        """The larger of the two divergences: NaN if either is."""
        return float(np.max([self.kl_divergence, self.answer_kl_divergence or 0.0]))

    @property
    def collapse_cause(self) -> str:
        """A clause that says why the model has collapsed, or "" if it has not."""
        if self.answer_failure or not self.is_binding:
            return self.answer_failure
        if self.max_divergence <= _CONFIG.max_divergence:
            return ""
        return (
            f"its KL divergence from the original is {self.max_divergence:.2f} nats per token, "
            f"over the limit of {_CONFIG.max_divergence:.2f}"
        )


class FidelityScorer:
    """Compares models with `original` on a fixed sample of the `batch_count` `batches`."""

    def __init__(
        self,
        task: CausalLanguageModeling,
        original: Model,
        batches: Iterable[Batch],
        batch_count: int,
    ) -> None:
        self._task, self._original = task, original
        indices = np.random.default_rng(0).permutation(batch_count).tolist()
        selected: dict[int, Batch | None] = dict.fromkeys(indices[: _CONFIG.sampled_batch_count])
        with use_seed(0):
            for index, batch in enumerate(batches):
                if index in selected:
                    selected[index] = batch.map_tensors(torch.clone)
        self._samples = list(split_batches(filter(None, selected.values()), 1))

    def compare_model(self, model: Model) -> Fidelity:
        """Return the divergence of `model` from the original, and the verdict on its answers."""
        divergence, loss = self._compute_divergence(model, self._samples, _CONFIG.token_count)
        chance_perplexity = _CONFIG.chance_perplexity_fraction * self._task.vocabulary_size
        fidelity = Fidelity(divergence, is_binding=loss < math.log(chance_perplexity))
        generator = self._task.generator
        if generator is None or not math.isfinite(divergence) or not self._prompts:
            return fidelity
        prompts, before, after = self._prompts, self._original_answers, self._generate(model)
        batches = generator.build_batches(prompts, before, _CONFIG.answer_batch_size)
        limit = generator.get_answer_limit(prompts, _CONFIG.answer_length)
        # A model without a chat template continues a text, so any length is valid.
        failed_before, failed_after = (
            find_failed_answers(*pair, limit if generator.is_chat_model else None)
            for pair in ((before, after), (after, before))
        )
        # The examples start with one failure, if there is any.
        first_failure = np.flatnonzero(failed_after & ~failed_before)[:1].tolist()
        examples = list(dict.fromkeys([*first_failure, *range(len(prompts))]))
        decode = generator.decode_text
        return replace(
            fidelity,
            answer_kl_divergence=self._compute_divergence(model, batches, math.inf)[0],
            answers=[
                (self._describe_prompt(prompts[i]), decode(before[i]), decode(after[i]))
                for i in examples[: _CONFIG.example_count]
            ],
            answer_failure=describe_failures(failed_before, failed_after) * fidelity.is_binding,
        )

    @cached_property
    def _prompts(self) -> list[TokenIds]:
        """The data's shortest prompts, then `_QUESTIONS` or the beginnings of its texts."""
        generator = self._task.generator
        assert generator
        prompts = sorted((p for batch in self._samples for p in extract_prompts(batch)), key=len)
        if generator.is_chat_model:
            prompts += [generator.encode_text(generator.render_prompt(q)) for q in _QUESTIONS]
        else:
            texts = (text for batch in self._samples for text in extract_texts(batch))
            prompts += [text[: min(_CONFIG.text_prompt_length, len(text) // 2)] for text in texts]
        distinct = [list(prompt) for prompt in dict.fromkeys(map(tuple, prompts))]
        return generator.filter_prompts(distinct, _CONFIG.answer_length)[: _CONFIG.prompt_count]

    @cached_property
    def _original_answers(self) -> list[TokenIds]:
        return self._generate(self._original)

    def _generate(self, model: Model) -> list[TokenIds]:
        generator = self._task.generator
        assert generator
        # Under greedy decoding, even an uncompressed model without chat training loops.
        with use_seed(0):
            return generator.generate_answers(
                model, self._prompts, _CONFIG.answer_length, do_sample=not generator.is_chat_model
            )

    def _describe_prompt(self, prompt: TokenIds) -> str:
        """Return the text of `prompt`, without what the chat template puts around a question."""
        generator = self._task.generator
        assert generator
        if not generator.is_chat_model:
            return generator.decode_text(prompt)
        prefix, suffix = map(
            generator.decode_text, map(generator.encode_text, generator.template_parts)
        )
        return generator.decode_text(prompt).removeprefix(prefix).removesuffix(suffix).strip()

    def _compute_divergence(
        self, model: Model, batches: Sequence[Batch], max_token_count: float
    ) -> tuple[float, float]:
        """Return the mean KL(original ‖ `model`) and the original's mean loss on `batches`."""
        divergence, loss, token_count = 0.0, 0.0, 0
        for batch in batches:
            with use_evaluation_mode(model), use_evaluation_mode(self._original):
                outputs = [
                    batch.map_tensors(torch.clone).call_model(each)
                    for each in (model, self._original)
                ]
                actual, expected = (
                    self._task.select_unpadded_logits(output, batch)
                    .log_softmax(-1)
                    .clamp_min(MIN_LOGIT)
                    for output in outputs
                )
                divergence += float(F.kl_div(actual, expected, reduction="sum", log_target=True))
                loss += float(self._task.compute_loss(outputs[1], batch)) * len(expected)
            token_count += len(expected)
            if token_count >= max_token_count:
                break
        return float(np.maximum(divergence, 0)) / token_count, loss / token_count


def find_failed_answers(
    answers: Sequence[TokenIds], references: Sequence[TokenIds], limit: int | None
) -> np.ndarray:
    """Return whether each of `answers` loops or, given a token `limit`, has a wrong length.

    The length is wrong if the answer is only the end token, or if it reaches `limit` where its
    reference ends within half of that.
    """

    def has_failed(answer: TokenIds, reference: TokenIds) -> bool:
        ngrams = list(zip(*(answer[i:] for i in range(_CONFIG.ngram_length)), strict=False))
        if len(ngrams) - len(set(ngrams)) > _CONFIG.max_repeated_fraction * len(ngrams):
            return True
        return limit is not None and (len(answer) <= 1 or len(answer) >= limit > 2 * len(reference))

    return np.array(list(map(has_failed, answers, references)))


def describe_failures(failed_before: np.ndarray, failed_after: np.ndarray) -> str:
    """Return a clause on the failed answers if a sign test shows an increase, and else ""."""
    gain_count = int((failed_before & ~failed_after).sum())
    change_count = int((failed_before != failed_after).sum())
    if bdtr(gain_count, change_count, 0.5) >= _CONFIG.significance_level:
        return ""
    return (
        f"{failed_after.sum()} of {len(failed_after)} answers loop, do not end or are empty, "
        f"against {failed_before.sum()} of the original's"
    )
