"""A generative model that executes from the files of `generation_parts`."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial, update_wrapper
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from prunus.data.batch import Batch
from prunus.errors import PrunusError
from prunus.measure.latency import use_thread_count
from prunus.runtimes.comparison import compute_relative_error
from prunus.runtimes.file_model import Feed, FileModel, Session, TemporaryDirectory
from prunus.runtimes.generation_cache import (
    PAST,
    PRESENT,
    create_cache,
    get_cache_argument,
    import_transformers,
    read_cache,
    select_entries,
    write_cache,
)
from prunus.runtimes.generation_parts import (
    CAUSAL,
    DECODER,
    DECODER_WITH_PAST,
    ENCODER,
    LOGITS_TO_KEEP,
)
from prunus.runtimes.generation_request import DECODER_INPUTS, get_generator
from prunus.runtimes.generation_trace import ENCODER_OUTPUT, complete_inputs
from prunus.runtimes.signature import InputSignature
from prunus.runtimes.token_suppression import build_logits_processors

_IGNORED_ARGUMENTS = ("labels", "cache_position", "return_dict", "use_cache")


class GenerativeFileModel(FileModel):
    """Runs `sessions`, one for each part, as `forward` and `generate` of `model`."""

    def __init__(
        self,
        model: nn.Module,
        runtime: str,
        sessions: Mapping[str, Session],
        files: TemporaryDirectory | Sequence[Path],
        layers: Sequence[str] = (),
    ) -> None:
        self._is_causal = CAUSAL in sessions
        session = sessions[CAUSAL if self._is_causal else DECODER_WITH_PAST]
        super().__init__(model, runtime, session, files, layers)
        self.sessions = dict(sessions)
        generator = get_generator(model)
        self._inputs, self._cache_argument = (
            InputSignature(generator),
            get_cache_argument(generator),
        )
        self._device = generator.device
        names = ("input_ids", "position_ids", LOGITS_TO_KEEP)
        if not self._is_causal:
            names = (generator.main_input_name, *DECODER_INPUTS)
        self._argument_names = {*names, "attention_mask", *_IGNORED_ARGUMENTS}

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        generator = get_generator(self.model)
        proxy = copy.copy(generator)  # transformers' decoding loop, around the files
        vars(proxy)["forward"] = update_wrapper(partial(self.__call__), generator.forward)
        vars(proxy)["_get_logits_processor"] = partial(build_logits_processors, generator)
        if not self._is_causal:
            encoder = copy.copy(generator.get_encoder())
            vars(encoder)["forward"] = partial(self._encode_inputs)
            vars(proxy)["get_encoder"] = lambda *_, **__: encoder
        # PyTorch's threads would spin after each token's logits, on the cores of the runtime's.
        with use_thread_count(1):
            return proxy.generate(*args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = self._inputs.name_arguments(args, kwargs)
        caches = [arguments.pop(name, None) for name in ("cache", PAST[:-1])]
        cache = next((c for c in caches if c is not None), create_cache(not self._is_causal))
        encoder_outputs = arguments.pop("encoder_outputs", None)
        inputs = {name: v for name, v in arguments.items() if v is not None and v is not False}
        self._check_arguments(inputs, cache)
        past = {PAST + name: tensor for name, tensor in read_cache(cache).items()}
        inputs |= {name: t for name, t in past.items() if name in self.session.input_shapes}
        classes = import_transformers("modeling_outputs")
        if self._is_causal:
            outputs, create_output = self._run_causal_model(inputs), classes.CausalLMOutputWithPast
        else:
            states = (encoder_outputs or self._encode_inputs(**inputs))[0]
            outputs = self._run_decoder(inputs, states)
            create_output = partial(classes.Seq2SeqLMOutput, encoder_last_hidden_state=states)
        if arguments.get("use_cache") is not False:
            write_cache(cache, select_entries(inputs, PAST) | select_entries(outputs, PRESENT))
            create_output = partial(create_output, **{self._cache_argument: cache})
        output = create_output(logits=outputs["logits"].to(self._device))
        return output.to_tuple() if arguments.get("return_dict") is False else output

    def _check_arguments(self, inputs: Mapping[str, Any], cache: Any) -> None:
        """Raise a `PrunusError` for an argument that would change PyTorch's result."""
        unsupported = [name for name in inputs if name not in self._argument_names]
        mask = inputs.get("decoder_attention_mask")
        if mask is not None and (mask[:, 1:] > mask[:, :-1]).any():
            unsupported.append("a decoder_attention_mask with left padding")
        if isinstance(inputs.get(LOGITS_TO_KEEP), Tensor):
            unsupported.append(f"a tensor as {LOGITS_TO_KEEP}")
        if cache.is_compileable:
            unsupported.append("a static cache")
        if unsupported:
            raise PrunusError(
                f"The model exported to {self.runtime} does not support {unsupported[0]}. "
                "The PyTorch model, `result.model`, does."
            )

    def _run_causal_model(self, inputs: dict[str, Any]) -> dict[str, Tensor]:
        if "input_ids" not in inputs:
            raise PrunusError(
                "The exported model requires the input 'input_ids', which is missing."
            )
        feed = self._create_empty_cache(len(inputs["input_ids"])) | inputs
        feed |= complete_inputs(get_generator(self.model), inputs)
        feed[LOGITS_TO_KEEP] = torch.tensor([inputs.get(LOGITS_TO_KEEP, 0)])
        return self._run_part(CAUSAL, feed)

    def _encode_inputs(self, *args: Tensor, **kwargs: Any) -> Any:
        generator = get_generator(self.model)
        inputs = dict(zip([generator.main_input_name], args, strict=False)) | kwargs
        inputs = complete_inputs(generator, {n: v for n, v in inputs.items() if v is not None})
        states = self._run_part(ENCODER, inputs)[ENCODER_OUTPUT]
        return import_transformers("modeling_outputs").BaseModelOutput(states.to(self._device))

    def _run_decoder(self, inputs: dict[str, Any], states: Tensor) -> dict[str, Tensor]:
        if "decoder_input_ids" not in inputs:
            raise PrunusError(
                "The exported model requires the input 'decoder_input_ids', which is missing."
            )
        mask = inputs.get("attention_mask", torch.ones(states.shape[:2]))
        feed = inputs | {
            "input_ids": inputs["decoder_input_ids"].long(),
            "encoder_hidden_states": states,
            "encoder_attention_mask": mask.long(),
        }
        return self._run_part(DECODER_WITH_PAST if select_entries(inputs, PAST) else DECODER, feed)

    def _run_part(self, part: str, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        session = self.sessions[part]
        return dict(zip(session.output_names, session.compute_outputs(inputs), strict=True))

    def _create_empty_cache(self, sample_count: int) -> dict[str, Tensor]:
        return {
            PAST + name: torch.empty(sample_count, shape[1], 0, shape[3])
            for name, shape in select_entries(self.session.input_shapes, PAST).items()
        }

    def flatten_batch(self, batch: Batch) -> dict[str, Tensor]:
        inputs = complete_inputs(get_generator(self.model), super().flatten_batch(batch))
        return inputs | self._create_empty_cache(len(next(iter(inputs.values()))))

    def record_feeds(self, call: Callable[[], Any]) -> list[tuple[str, Feed, int]]:
        """Return (part, last feed, run count) for each part and input size that `call` runs."""
        sessions, runs = self.sessions, dict[tuple[str, int], tuple[str, Feed, int]]()

        def record_run(part: str, feed: Feed) -> Any:
            key = part, next(iter(feed.values())).size
            runs[key] = part, feed, 1 + (runs[key][2] if key in runs else 0)
            return sessions[part].run(feed)

        self.sessions = {p: replace(s, run=partial(record_run, p)) for p, s in sessions.items()}
        try:
            call()
        finally:
            self.sessions = sessions
        return list(runs.values())

    def compute_decoding_error(self, batch: Batch) -> float:
        """Return the largest relative error of the logits of `batch`, against PyTorch's.

        The files compute them in one call, and again in three steps with the cache.
        """
        generator = get_generator(self.model)
        inputs = self._inputs.flatten_inputs(batch.args, batch.kwargs)
        inputs.pop("decoder_attention_mask", None)
        token_name = "input_ids" if self._is_causal else "decoder_input_ids"
        token_ids, cache = inputs[token_name], create_cache(not self._is_causal)
        length, steps, start = token_ids.shape[1], [], 0
        is_unpadded = torch.ones_like(token_ids, dtype=torch.bool)
        if self._is_causal:
            is_unpadded = inputs.get("attention_mask", is_unpadded).bool()
            # As in generate. By default, models differ in whether padding has positions.
            inputs["position_ids"] = (is_unpadded.cumsum(1) - 1).clamp_min(0)
        with torch.no_grad():
            expected = generator(**inputs, use_cache=False, return_dict=True).logits[is_unpadded]
        output = self(**inputs)
        for stop in sorted({1, max(length - 1, 1), length}):
            step: dict[str, Any] = {token_name: token_ids[:, start:stop]}
            if self._is_causal:
                step["attention_mask"] = is_unpadded[:, :stop]
                step["position_ids"] = inputs["position_ids"][:, start:stop]
            else:
                step["encoder_outputs"] = (output.encoder_last_hidden_state,)
            steps.append(self(**(inputs | step), cache=cache).logits)
            start = stop
        actual = (output.logits, torch.cat(steps, dim=1))
        return max(compute_relative_error(logits[is_unpadded], expected) for logits in actual)
