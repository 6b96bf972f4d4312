"""Split the graph of a generative model into the ONNX files that Optimum loads.

The files read their weights from one data file, so a shared weight is stored once.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from prunus.errors import PrunusError
from prunus.runtimes.file_model import TemporaryDirectory
from prunus.runtimes.generation_cache import PAST, PRESENT, select_entries
from prunus.runtimes.generation_trace import ENCODER_OUTPUT, LOGITS_INDICES
from prunus.runtimes.graph import Graph
from prunus.runtimes.graph_editor import (
    GraphEditor,
    add_initializer,
    import_ir,
    remove_unused_nodes,
)

CAUSAL, ENCODER = "model", "encoder_model"
DECODER, DECODER_WITH_PAST = "decoder_model", "decoder_with_past_model"
PARTS = (CAUSAL, ENCODER, DECODER, DECODER_WITH_PAST)
LOGITS_TO_KEEP = "logits_to_keep"  # an optional input, as in transformers; 0 keeps all positions


def split_graph(graph: Graph) -> TemporaryDirectory:
    """Return a directory with a file "{part}.onnx" for each part of `graph`."""
    extractors: dict[str, Callable[[Any], None]] = {CAUSAL: _extract_causal_model}
    if LOGITS_INDICES not in graph.input_names:
        extractors = {
            DECODER: _extract_decoder,
            DECODER_WITH_PAST: _extract_decoder_with_past,
            ENCODER: _extract_encoder,
        }
    ir, directory = import_ir(), TemporaryDirectory()
    whole_file = directory.path / "whole.onnx"
    ir.save(ir.load(graph.file), whole_file, external_data=f"{next(iter(extractors))}.onnx_data")
    for part, extract_part in extractors.items():
        extract_part(model := ir.load(whole_file))
        ir.save(model, directory.path / f"{part}.onnx")
    whole_file.unlink()
    return directory


def _get_named_values(graph: Any) -> dict[str, Any]:
    return {value.name: value for value in (*graph.inputs, *graph.outputs)}


def _extract_causal_model(model: Any) -> None:
    """Replace the indices of the positions that get logits with the optional count of them."""
    graph, values = model.graph, _get_named_values(model.graph)
    editor = GraphEditor(graph[0], LOGITS_TO_KEEP)
    count = add_initializer(graph, LOGITS_TO_KEEP, np.zeros(1, np.int64))
    length = editor.add_node("Shape", values["input_ids"], start=1, end=2)
    positions = editor.add_node(
        "Range", np.int64(0), editor.add_node("Squeeze", length), np.int64(1)
    )
    indices = editor.add_node("Slice", positions, editor.add_node("Neg", count), length)
    import_ir().convenience.replace_all_uses_with(values[LOGITS_INDICES], indices)
    graph.inputs.remove(values[LOGITS_INDICES])
    graph.inputs.append(count)


def _extract_encoder(model: Any) -> None:
    values = _get_named_values(model.graph)
    inputs = {v.name: v for v in model.graph.inputs if not v.name.startswith((PAST, "decoder_"))}
    _extract_subgraph(model, inputs, [values[ENCODER_OUTPUT]])


def _get_decoder_inputs(values: Mapping[str, Any]) -> dict[str, Any]:
    names = {"input_ids": "decoder_input_ids", "encoder_attention_mask": "attention_mask"}
    return {name: values[source] for name, source in names.items() if source in values}


def _extract_decoder(model: Any) -> None:
    """Keep the first step, which starts from an empty cache and projects the encoder's output."""
    values, editor = _get_named_values(model.graph), GraphEditor(model.graph[0], "empty_cache")
    sample_count = editor.add_node("Shape", values["decoder_input_ids"], start=0, end=1)
    for past in select_entries(values, PAST).values():
        sizes = np.array([past.shape[1], 0, past.shape[3]], np.int64)
        shape = editor.add_node("Concat", sample_count, sizes, axis=0)
        empty = editor.add_node("ConstantOfShape", shape)
        empty.type, empty.shape = past.type, past.shape
        import_ir().convenience.replace_all_uses_with(past, empty)
    inputs = _get_decoder_inputs(values) | {"encoder_hidden_states": values[ENCODER_OUTPUT]}
    _extract_subgraph(model, inputs, [values["logits"], *select_entries(values, PRESENT).values()])


def _extract_decoder_with_past(model: Any) -> None:
    values = _get_named_values(model.graph)
    inputs, outputs = _get_decoder_inputs(values), [values["logits"]]
    for name, present in select_entries(values, PRESENT).items():
        inputs[PAST + name] = values.get(PAST + name, present)  # cross-attention has no past
        outputs += [present] if PAST + name in values else []
    _extract_subgraph(model, inputs, outputs)


def _extract_subgraph(model: Any, sources: Mapping[str, Any], outputs: list[Any]) -> None:
    """Reduce `model` to what computes `outputs` from `sources`, which become its named inputs."""
    ir, graph = import_ir(), model.graph
    inputs = [ir.Value(name=n, type=v.type, shape=v.shape) for n, v in sources.items()]
    graph.outputs[:] = outputs
    ir.convenience.replace_all_uses_with(list(sources.values()), inputs)
    axes = {str(size): (v, axis) for v in reversed(inputs) for axis, size in enumerate(v.shape)}
    unavailable = set(graph.inputs)
    for node in list(graph):
        if unavailable.isdisjoint(node.inputs):
            continue
        # The exporter reads a size from any tensor that has it, which may be in another part.
        if node.op_type == "Shape" and (shape := node.inputs[0].shape) is not None:
            start, end = node.attributes.get_int("start", 0), node.attributes.get_int("end")
            if all(str(size) in axes for size in shape[start:end]):
                editor = GraphEditor(node, node.name)
                sizes = [
                    editor.add_node("Shape", value, start=axis, end=axis + 1)
                    for value, axis in (axes[str(size)] for size in shape[start:end])
                ]
                editor.replace_anchor(editor.add_node("Concat", *sizes, axis=0))
                continue
        unavailable.update(node.outputs)
    if not unavailable.isdisjoint(outputs):
        raise PrunusError(
            "The encoder and the decoder cannot be exported as separate files: one reads more of "
            'the other than its output and mask. runtime="torch" needs no export.'
        )
    remove_unused_nodes(model)
    graph.inputs[:] = [value for value in inputs if value.uses()]
