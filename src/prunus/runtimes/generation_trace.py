"""Trace a generative model, with its key-value cache, as one graph.

The graph is quantized like any other, and is then split by `generation_parts`.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from prunus.data.batch import Batch
from prunus.errors import PrunusError, summarize_error
from prunus.runtimes.generation_cache import (
    PAST,
    PRESENT,
    create_cache,
    get_cache_argument,
    read_cache,
    select_entries,
    write_cache,
)
from prunus.runtimes.generation_request import get_generator
from prunus.runtimes.graph import Graph, OnnxTrace
from prunus.runtimes.graph_editor import import_ir
from prunus.runtimes.signature import InputSignature

ENCODER_OUTPUT, LOGITS_INDICES = "last_hidden_state", "logits_indices"
_OPAQUE_DOMAIN = "prunus"
# Distinct, and above 1: tracing treats an axis of size 0 or 1 as a constant.
_PAST_LENGTH, _STEP_LENGTH, _LOGITS_COUNT = 5, 4, 3


def complete_inputs(generator: Any, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the graph's inputs for the arguments `inputs` of a forward call, except the cache.

    Absent masks and positions get their defaults. `inputs` may hold the cache's entries.
    """
    if generator.config.is_encoder_decoder:
        names = (generator.main_input_name, "attention_mask", "decoder_input_ids")
        is_text = "input_ids" in inputs
        mask = {"attention_mask": torch.ones_like(inputs["input_ids"])} if is_text else {}
        given = mask | dict(inputs)
        return {
            name: given[name].long() if name.endswith(("_ids", "_mask")) else given[name]
            for name in names
            if name in given
        }
    token_ids = inputs["input_ids"].long()
    sample_count, length = token_ids.shape
    start = next((tensor.shape[2] for tensor in select_entries(inputs, PAST).values()), 0)
    mask_or_ones = inputs.get("attention_mask", token_ids.new_ones(sample_count, start + length))
    positions = inputs.get("position_ids", torch.arange(start, start + length))
    return {
        "input_ids": token_ids,
        "attention_mask": mask_or_ones.long(),
        "position_ids": positions.expand(sample_count, length).contiguous(),
        LOGITS_INDICES: torch.arange(length),
    }


class _CachedModel(nn.Module):
    """`model` as a function of the graph's inputs `names`. Its outputs include the cache."""

    def __init__(self, model: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self._names = model, names

    def compute_outputs(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        generator = get_generator(self.model)
        cache = create_cache(is_encoder_decoder := generator.config.is_encoder_decoder)
        if past := select_entries(inputs, PAST):
            write_cache(cache, past)
            if is_encoder_decoder:
                start = next(iter(past.values())).shape[2]
            else:
                start = inputs["attention_mask"].shape[1] - inputs["input_ids"].shape[1]
            for layer in getattr(cache, "self_attention_cache", cache).layers:
                _make_length_symbolic(layer, start)
        kwargs = {n: t for n, t in inputs.items() if not n.startswith((PAST, LOGITS_INDICES))}

        def select_positions(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor | None:
            return None if is_encoder_decoder else args[0].index_select(1, inputs[LOGITS_INDICES])

        with generator.get_output_embeddings().register_forward_pre_hook(select_positions):
            output = self.model(
                **kwargs, **{get_cache_argument(generator): cache}, use_cache=True, return_dict=True
            )
        outputs = {"logits": output.logits}
        for name, tensor in read_cache(cache).items():
            if not any(tensor is each for each in past.values()):  # as in a dropped block
                outputs[PRESENT + name] = tensor
        if is_encoder_decoder:
            outputs[ENCODER_OUTPUT] = output.encoder_last_hidden_state
        return outputs

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.compute_outputs(dict(zip(self._names, tensors, strict=True))).values())


def _make_length_symbolic(layer: Any, length: int) -> None:
    """Make the cache `layer` hold `length` tokens, and append to it with an opaque operator.

    Its tensors can then be traced with static shapes. Dynamic ones double the time of a trace.
    """

    def update_layer(keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        nonlocal length
        length = length + keys.shape[2]
        layer.keys, layer.values = (
            torch.onnx.ops.symbolic(
                f"{_OPAQUE_DOMAIN}::Concat",
                (past, new),
                {"axis": 2},
                dtype=new.dtype,
                shape=(*new.shape[:2], length, new.shape[3]),
                version=1,
            )
            for past, new in ((layer.keys, keys), (layer.values, values))
        )
        return layer.keys, layer.values

    layer.update, layer.get_seq_length = update_layer, lambda: length


def _make_cache_dynamic(graph: Any) -> None:
    """Turn the opaque operators of `graph` into Concat, on inputs of any batch size and length."""
    nodes = [node for node in graph if node.domain == _OPAQUE_DOMAIN]
    length = nodes[0].inputs[0].shape[2]
    for node in nodes:
        node.domain, node.version = "", None
        sample_count, head_count, _, head_size = node.outputs[0].shape
        label = "past_sequence" if isinstance(length, int) else length
        node.inputs[0].shape = import_ir().Shape([sample_count, head_count, label, head_size])
    del graph.opset_imports[_OPAQUE_DOMAIN]


def trace_generator(
    model: nn.Module, batch: Batch, varying_axes: frozenset[tuple[str, int]]
) -> Graph:
    """Return the graph of `model`, traced on a step that extends the cache of `batch`.

    `varying_axes` are the (input name, axis) pairs whose size varies in the data.
    """
    generator = get_generator(model)
    arguments = InputSignature(generator).flatten_inputs(batch.args, batch.kwargs)
    token_name = "decoder_input_ids" if generator.config.is_encoder_decoder else "input_ids"
    token_ids = arguments[token_name][:, :1]
    if not generator.config.is_encoder_decoder:
        arguments = {}
    prompt = complete_inputs(generator, arguments | {token_name: token_ids.repeat(1, _PAST_LENGTH)})
    past = _compute_past(model, prompt)
    step = arguments | {token_name: token_ids.repeat(1, _STEP_LENGTH)} | past
    inputs = complete_inputs(generator, step) | past
    if LOGITS_INDICES in inputs:
        inputs[LOGITS_INDICES] = torch.arange(_LOGITS_COUNT)
    # An image keeps its height and width unless they vary: static shapes run faster.
    dynamic_axes: dict[str, list[int]] = {
        name: [i for i in range(t.ndim) if not i or t.ndim <= 3 or (name, i) in varying_axes]
        for name, t in inputs.items()
    } | {name: [] for name in past}
    if generator.config.is_encoder_decoder:  # which has no mask to read the cache's length from
        dynamic_axes[next(iter(past))] = [2]
    cached_model = _CachedModel(model, list(inputs)).eval()
    with torch.no_grad():
        output_names = list(cached_model.compute_outputs(inputs))
    trace = OnnxTrace(cached_model, inputs, output_names, dynamic_axes, 0)
    _make_cache_dynamic(trace.graph)
    return trace.save_graph(external_data=True)


def _compute_past(model: nn.Module, prompt: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the self-attention cache that `model` computes for `prompt`, as graph inputs."""
    try:
        with torch.no_grad():
            entries = select_entries(_CachedModel(model, []).compute_outputs(prompt), PRESENT)
        past = {PAST + name: t.contiguous() for name, t in entries.items() if "encoder" not in name}
        if past and all(t.ndim == 4 and t.shape[2] == _PAST_LENGTH for t in past.values()):
            return past
        cause = "it stores no key and value for each token"
    except Exception as error:
        cause = summarize_error(error)
    raise PrunusError(
        f"A {type(model).__name__} cannot be exported for generation, because it does not run with "
        f'a plain key-value cache ({cause}). runtime="torch" needs no export.'
    )
