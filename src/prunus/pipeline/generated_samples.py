"""Training samples that a chat model writes itself.

Calibration and distillation preserve a model's behavior only on text like theirs, and a corpus
has none of the turns, end tokens or style of the model's answers.
"""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, zip_longest

import torch
from torch import Tensor, nn

from prunus.context.time_budget import TimeBudget
from prunus.data.batch import Batch, compute_mean_token_count, split_batches, take_samples
from prunus.data.outputs import run_model_checked
from prunus.data.prompts import TextGenerator, TokenIds, extract_prompts, get_input_ids
from prunus.execution.journal import record_observation
from prunus.execution.progress import create_progress_bar
from prunus.execution.ranks import get_world_size
from prunus.execution.seeding import use_seed
from prunus.pipeline.inputs import PreparedInputs
from prunus.tasks.language import CausalLanguageModeling, get_causal_task

# The model completes one of these to a question of its own.
_QUESTION_OPENINGS = (
    *("What", "What is", "What are", "How", "How do I", "How many", "Why", "Who", "Which"),
    *("Where", "When", "Is", "Can you", "I", "I need", "My", "Hi,", "Please", "Tell me about"),
    *("Write a", "Write a function", "Explain", "Describe", "List", "Give me", "Suggest"),
    *("Rewrite this sentence:", "Translate", "Calculate", "If", "Compare", "In one sentence,"),
)


@dataclass(frozen=True)
class _GenerationConfig:
    time_fraction: float = 0.15
    decoding_cost: float = 2.0  # of a generated token, relative to one in a forward pass
    question_length: int = 40
    answer_length: int = 128
    min_chunk_size: int = 4  # prompts that are decoded together
    max_chunk_size: int = 64
    min_sample_count: int = 64
    max_sample_count: int = 4096
    batch_size: int = 4
    max_repeat_count: int = 4  # of a generated batch in one pass over the training split
    holdout_divisor: int = 10
    # On text that a model sampled, its loss equals its entropy.
    max_loss_to_entropy: float = 1.25
    probe_sample_count: int = 8


_CONFIG = _GenerationConfig()
_SEED_STREAM = 7919


def add_generated_samples(inputs: PreparedInputs, time_budget: TimeBudget) -> PreparedInputs:
    """Return `inputs` with the original's own answers among its train and holdout batches.

    That applies to a chat model whose data has no answers, or answers unlike its own. The
    selection split, the scored batches and the example stay as they are.
    """
    task, splits, config = get_causal_task(inputs.task), inputs.splits, inputs.config
    if task is None or task.generator is None or not task.generator.is_chat_model:
        return inputs
    if not (config.goals.to_dict() or config.quantizes or config.trains):  # an export
        return inputs
    # Generated batches have token ids only, and the labels of the task's own loss.
    names = {name for name, value in splits.example.kwargs.items() if isinstance(value, Tensor)}
    if getattr(inputs.task, "custom_loss", None) or names - {"input_ids", "attention_mask"}:
        return inputs
    prompts = [prompt for batch in splits.train for prompt in extract_prompts(batch)]
    is_like_original = partial(_is_like_own_text, task, inputs.model, splits.train)
    if len(prompts) > 0 and record_observation("text style", is_like_original):
        return inputs
    prompts = task.generator.filter_prompts(prompts, _CONFIG.answer_length)
    generated = _generate_batches(inputs, task.generator, prompts, time_budget)
    if not generated:
        return inputs
    note = (
        f"The data is unlike what this chat model writes, so {sum(b.size for b in generated):,} "
        "of its own answers were added for calibration and training."
    )
    holdout_count = math.ceil((len(generated) - 1) / _CONFIG.holdout_divisor)
    holdout, train = generated[:holdout_count], generated[holdout_count:]
    train *= min(max(len(splits.train) // len(train), 1), _CONFIG.max_repeat_count)
    splits = replace(
        splits, train=_interleave(train, splits.train), holdout=_interleave(holdout, splits.holdout)
    )
    return replace(inputs, splits=splits, notes=[*inputs.notes, note])


def _is_like_own_text(task: CausalLanguageModeling, model: nn.Module, train: list[Batch]) -> bool:
    """Return whether the answers in `train` are about as likely as those that `model` samples."""
    loss = entropy = 0.0
    for batch in take_samples(split_batches(train, 1), _CONFIG.probe_sample_count):
        output = run_model_checked(model, batch)
        probabilities = task.select_unpadded_logits(output, batch).softmax(-1)
        loss += float(task.compute_loss(output, batch)) * len(probabilities)
        entropy += float(torch.special.entr(probabilities).sum())
    return loss <= _CONFIG.max_loss_to_entropy * entropy


def _generate_batches(
    inputs: PreparedInputs,
    generator: TextGenerator,
    prompts: list[TokenIds],
    time_budget: TimeBudget,
) -> list[Batch]:
    """Return about as many generated tokens as the data has, or as `time_budget` allows."""
    config, train = inputs.config, inputs.splits.train
    sample_length = _CONFIG.question_length + _CONFIG.answer_length
    token_count = sum(get_input_ids(batch).numel() for batch in train[: config.steps])
    count = min(
        max(token_count // sample_length, _CONFIG.min_sample_count), _CONFIG.max_sample_count
    )
    # Only rank 0 generates.
    pass_count = time_budget.estimate_sample_count(_CONFIG.time_fraction) / get_world_size()
    affordable_tokens = pass_count * compute_mean_token_count(train) / _CONFIG.decoding_cost
    chunk_size = int(min(affordable_tokens / sample_length, _CONFIG.max_chunk_size))
    if chunk_size < _CONFIG.min_chunk_size:
        return []

    def generate_chunk(index: int) -> tuple[list[TokenIds], list[TokenIds]]:
        with use_seed(config.seed, _SEED_STREAM, index):
            chunk = prompts[index * chunk_size : (index + 1) * chunk_size]
            chunk += _generate_prompts(generator, inputs.model, chunk_size - len(chunk))
            length = _CONFIG.answer_length
            return chunk, chunk and generator.generate_answers(
                inputs.model, chunk, length, do_sample=True
            )

    seconds = _CONFIG.time_fraction * time_budget.sync_remaining_seconds()
    start, batches = time_budget.sync_elapsed_seconds(), []
    for index in create_progress_bar(range(math.ceil(count / chunk_size)), "Generating answers"):
        chunk = record_observation("answers", partial(generate_chunk, index))
        batches += generator.build_batches(*chunk, _CONFIG.batch_size)
        chunk_seconds = (time_budget.sync_elapsed_seconds() - start) / (index + 1)
        if time_budget.binding and (index + 2) * chunk_seconds > seconds:
            break
    random.Random(config.seed).shuffle(batches)
    return batches


def _generate_prompts(generator: TextGenerator, model: nn.Module, count: int) -> list[TokenIds]:
    """Return up to `count` prompts that `model` samples in the user's turn (Xu et al., 2024)."""
    openings = [_QUESTION_OPENINGS[i] for i in torch.randint(len(_QUESTION_OPENINGS), (count,))]
    prefix = generator.template_parts[0]
    starts = [generator.encode_text(prefix + opening) for opening in openings]
    if not starts or generator.filter_prompts(starts, _CONFIG.question_length) != starts:
        return []
    endings = generator.generate_answers(model, starts, _CONFIG.question_length, do_sample=True)
    prompts = []
    for opening, ending in zip(openings, endings, strict=True):
        text = generator.decode_text(generator.encode_text(opening) + ending)
        # A model that continues past a question mark often starts to answer.
        question = "".join(text.partition("?")[:2])
        prompts.append(generator.encode_text(generator.render_prompt(question)))
    return generator.filter_prompts(prompts, _CONFIG.answer_length)


def _interleave(first: Sequence[Batch], second: Sequence[Batch]) -> list[Batch]:
    """Return the batches of `first` and `second` in turn, so that any prefix has both."""
    return list(filter(None, chain.from_iterable(zip_longest(first, second))))
