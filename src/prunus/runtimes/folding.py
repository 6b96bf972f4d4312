"""Fold a custom normalization, such as a detector's frozen BatchNorm, into its convolution.

The runtimes do this themselves in floating point. Their quantizers run earlier, though, and would
round the convolution's output before its channels are normalized to a common scale.
"""

from typing import Any

import numpy as np

from prunus.runtimes.graph_editor import add_initializer, get_constant, import_ir


def fold_affine(graph: Any) -> None:
    """Merge each Conv of `graph` with the per-channel Mul and Add constants that follow it."""
    for node in [node for node in graph if node.op_type == "Conv"]:
        output, operands = node.outputs[0], [*node.inputs[1:], None][:2]
        weight, bias = map(get_constant, operands)
        if weight is None or (bias is None and operands[1] is not None):
            continue
        bias = np.zeros(len(weight), weight.dtype) if bias is None else bias
        channel_shape, has_folded = (len(weight), *[1] * (weight.ndim - 2)), False
        while len(output.uses()) == 1 and not output.is_graph_output():
            ((consumer, index),) = output.uses()
            if consumer.op_type not in ("Mul", "Add") or consumer.outputs[0].is_graph_output():
                break
            values = get_constant(consumer.inputs[1 - index])
            if values is None or values.shape not in (channel_shape, (1, *channel_shape)):
                break
            if consumer.op_type == "Mul":
                weight, bias = weight * values.reshape(*channel_shape, 1), bias * values.ravel()
            else:
                bias = bias + values.ravel()
            import_ir().convenience.replace_all_uses_with(consumer.outputs[0], output)
            graph.remove(consumer, safe=True)
            has_folded = True
        if has_folded:
            node.resize_inputs(3)
            for index, array in ((1, weight), (2, bias)):
                name = f"{output.name}_folded{index}"
                node.replace_input_with(index, add_initializer(graph, name, array))
