"""Insert nodes and constants into an ONNX graph in `onnx_ir` form."""

from typing import Any

import numpy as np

from prunus.errors import import_optional


def import_ir() -> Any:
    """Return the `onnx_ir` module."""
    return import_optional("onnx_ir", "onnx")


def get_constant(value: Any) -> np.ndarray | None:
    """Return the array of `value` if it is an initializer or the output of a Constant node."""
    tensor = None if value is None else import_ir().convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def add_initializer(graph: Any, name: str, array: np.ndarray) -> Any:
    """Add `array` to `graph` as the initializer `name`, and return its value."""
    ir = import_ir()
    tensor = ir.tensor(np.asarray(array, order="C"), name=name)
    value = ir.val(name, tensor.dtype, tensor.shape, const_value=tensor)
    graph.register_initializer(value)
    return value


def remove_unused_nodes(model: Any) -> None:
    """Remove the nodes and initializers of `model` that no output depends on."""
    import_optional("onnx_ir.passes.common", "onnx").RemoveUnusedNodesPass()(model)


class GraphEditor:
    """Inserts nodes before `anchor`, with names that start with `prefix` and a slash."""

    def __init__(self, anchor: Any, prefix: str) -> None:
        self._anchor, self._prefix, self._name_count = anchor, prefix, 0

    def add_node(
        self,
        op_type: str,
        *inputs: Any,
        output_count: int = 1,
        domain: str = "",
        **attributes: Any,
    ) -> Any:
        """Return the output of a new node, or a tuple of `output_count` outputs.

        An input that is an array or a NumPy scalar becomes an initializer.
        """
        graph = self._anchor.graph
        values = [
            add_initializer(graph, self._create_name("constant"), np.asarray(value))
            if isinstance(value, np.ndarray | np.generic)
            else value
            for value in inputs
        ]
        name = self._create_name(op_type)
        node = import_ir().node(
            op_type, values, attributes, domain=domain, num_outputs=output_count, name=name
        )
        for output in node.outputs:
            output.name = self._create_name("output")
        graph.insert_before(self._anchor, node)
        return node.outputs[0] if output_count == 1 else tuple(node.outputs)

    def replace_anchor(self, *values: Any) -> None:
        """Remove the anchor. `values` take over the names and consumers of its outputs."""
        outputs = self._anchor.outputs
        for old, new in zip(outputs, values, strict=True):
            new.name, new.type, new.shape = old.name, old.type, old.shape
        import_ir().convenience.replace_all_uses_with(outputs, values, replace_graph_outputs=True)
        self._anchor.graph.remove(self._anchor, safe=True)

    def _create_name(self, kind: str) -> str:
        self._name_count += 1
        return f"{self._prefix}/{kind}_{self._name_count}"
