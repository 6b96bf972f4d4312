"""The call whose latency is measured: `generate` for a generative model, otherwise `forward`."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from prunus.data.batch import Batch
from prunus.data.decoding import get_decoding_options, get_max_decoder_length
from prunus.errors import wrap_errors
from prunus.measure.latency import measure_interleaved_latencies
from prunus.runtimes.deployed import DeployedModel
from prunus.runtimes.signature import InputSignature
from prunus.structure.edits import copy_model

DECODER_INPUTS = ("decoder_input_ids", "decoder_attention_mask")
_CAUSAL_INPUTS = {"input_ids", "attention_mask", "position_ids"}

# By module, and then by the number of vectors in its first input: the number of calls.
ModuleCalls = dict[str, dict[int, int]]
AS_IN_EXAMPLE = 0  # stands for the number of vectors in the forward call on the example


@dataclass(frozen=True)
class _RequestConfig:
    max_new_token_count: int = 64  # bounds the duration of a timing
    # Plain text marks no prompt. Its first half is the prompt and the rest the output, up to these.
    max_text_prompt_token_count: int = 64
    max_text_new_token_count: int = 32


_CONFIG = _RequestConfig()


@dataclass(frozen=True, eq=False)
class GenerationRequest:
    """A `generate` call on `inputs` that produces exactly `new_token_count` tokens per sample.

    `prompt_token_count` is None if the input is audio or an image.
    """

    inputs: dict[str, Tensor]
    options: dict[str, Any]
    prompt_token_count: int | None
    new_token_count: int

    def call_model(self, model: Any) -> Any:
        """Return the output of `model.generate`, with the key-value cache and no sampling."""
        logger = logging.getLogger("transformers")
        level, count = logger.level, self.new_token_count
        logger.setLevel(logging.ERROR)  # it warns on each call that the counts override max_length
        try:
            with wrap_errors("The model's generate method failed"):
                return model.generate(
                    **self.inputs, **self.options, min_new_tokens=count, max_new_tokens=count
                )
        finally:
            logger.setLevel(level)


class GenerationSpeed(NamedTuple):
    """The time to the first token, and the rate of the later ones if it is measurable."""

    first_token_ms: float
    tokens_per_second: float | None


def get_generator(model: Any) -> Any:
    """Return the transformers model that implements `generate` for `model`, or None."""
    if hasattr(type(model), "get_base_model"):  # PEFT, whose virtual tokens bypass the base model
        model = None if model.active_peft_config.is_prompt_learning else model.get_base_model()
    return model if hasattr(type(model), "can_generate") and model.can_generate() else None


def find_generation_request(model: nn.Module, example: Batch) -> GenerationRequest | None:
    """Return the request with the lengths of `example`, or None if `model` does not generate.

    A call with other inputs or outputs, such as embeddings or a loss, is not generation either.
    """
    if (generator := get_generator(model)) is None:
        return None
    inputs = InputSignature(generator).flatten_inputs(example.args, example.kwargs)
    if any(name.startswith("output_") and value for name, value in example.kwargs.items()):
        return None
    options = get_decoding_options(generator)
    del options["num_beams"]  # the user's call has those of the generation config
    if not generator.config.is_encoder_decoder:
        is_text = "input_ids" in inputs and inputs.keys() <= _CAUSAL_INPUTS
        return _split_text(inputs, example.target, options) if is_text else None
    token_ids, mask = (inputs.pop(name, None) for name in DECODER_INPUTS)
    if token_ids is None or inputs.keys() - {"attention_mask"} != {generator.main_input_name}:
        return None
    token_count = token_ids.shape[1] if mask is None else int(mask.sum(1).max())
    max_count = min(_CONFIG.max_new_token_count, get_max_decoder_length(generator) // 2)
    prompt_length = inputs["input_ids"].shape[1] if "input_ids" in inputs else None
    return GenerationRequest(inputs, options, prompt_length, min(token_count, max_count))


def _split_text(
    inputs: dict[str, Tensor], labels: Any, options: dict[str, Any]
) -> GenerationRequest:
    """Return the request whose output is the last run of `labels`, which follows the prompt."""
    token_ids = inputs["input_ids"]
    mask, length = inputs.get("attention_mask", torch.ones_like(token_ids)), token_ids.shape[1]
    prompt_length = min(max(length // 2, 1), _CONFIG.max_text_prompt_token_count)
    token_count = min(max(length - prompt_length, 1), _CONFIG.max_text_new_token_count)
    if isinstance(labels, Tensor) and labels.shape == token_ids.shape:
        is_answer = labels[0] >= 0
        starts = (is_answer[1:] & ~is_answer[:-1] & mask[0, :-1].bool()).nonzero()
        if len(starts) and (start := int(starts[-1]) + 1) > 1:
            prompt_length = start
            token_count = min(int(is_answer[start:].sum()), _CONFIG.max_new_token_count)
    prompt = {"input_ids": token_ids[:, :prompt_length], "attention_mask": mask[:, :prompt_length]}
    return GenerationRequest(prompt, options, prompt_length, token_count)


def create_timed_call(model: DeployedModel | nn.Module, example: Batch) -> Callable[[], Any]:
    """Return the call of `model` on `example` that latency refers to."""
    module = model.model if isinstance(model, DeployedModel) else model
    return partial((find_generation_request(module, example) or example).call_model, model)


def measure_generation_speeds(
    models: Sequence[DeployedModel],
    latencies_ms: Sequence[float],
    request: GenerationRequest,
    threads: int | None,
) -> list[GenerationSpeed]:
    """Return the speed of each of `models`, which take `latencies_ms` for all of `request`."""
    distinct = list(dict.fromkeys(models))
    calls = [partial(replace(request, new_token_count=1).call_model, model) for model in distinct]
    latencies = measure_interleaved_latencies(calls, threads=threads, seconds=1)
    token_count = len(next(iter(request.inputs.values()))) * (request.new_token_count - 1)
    speeds = []
    for model, total_ms in zip(models, latencies_ms, strict=True):
        first_ms = latencies[distinct.index(model)].median_ms
        is_measurable = token_count and total_ms > first_ms
        rate = 1000 * token_count / (total_ms - first_ms) if is_measurable else None
        speeds.append(GenerationSpeed(first_ms, rate))
    return speeds


def count_module_calls(model: nn.Module, example: Batch) -> ModuleCalls:
    """Return the calls of each module of `model` in `generate`, or nothing if it has none."""
    if (request := find_generation_request(model, example)) is None:
        return {}
    calls: dict[str, Counter[int]] = defaultdict(Counter)

    def record_call(name: str, _: nn.Module, args: Sequence[Any]) -> None:
        has_tensor = args and isinstance(args[0], Tensor)
        calls[name][args[0].shape[:-1].numel() if has_tensor else AS_IN_EXAMPLE] += 1

    model = copy_model(model, share_weights=True)
    for name, module in model.named_modules():
        module.register_forward_pre_hook(partial(record_call, name))
    with torch.no_grad():
        example.call_model(model)
    example_calls, calls = calls, defaultdict(Counter)
    request.call_model(model)
    for name, counts in calls.items():
        for row_count in example_calls[name].keys() & counts.keys() - {AS_IN_EXAMPLE}:
            counts[AS_IN_EXAMPLE] += counts.pop(row_count)
    return {name: dict(counts) for name, counts in calls.items()}
