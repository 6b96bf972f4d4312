"""Extracting one graph from a batch that concatenates the nodes and edges of several."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from prunus.data.batch import Batch
from prunus.data.commutation import ROUNDING_TOLERANCE, compute_relative_error, probe_model
from prunus.data.layout import SampleLayout
from prunus.data.outputs import Model, collect_tensors


def extract_median_graph(batch: Batch, model: Model) -> Batch | None:
    """Return the inputs of the graph in `batch` with the median node count.

    Returns None unless `model` gives that graph the same output alone as in `batch`.
    """
    tensors = collect_tensors((batch.args, batch.kwargs))
    indices = [t for t in tensors if t.dtype in (torch.int32, torch.int64) and not t.is_sparse]
    graph_ids = next((t for t in indices if _is_graph_assignment(t, batch.size)), None)
    if graph_ids is None:
        return None
    node_counts = graph_ids.bincount()
    index = int(node_counts.argsort(stable=True)[batch.size // 2])
    offsets = torch.cat([node_counts.new_zeros(1), node_counts.cumsum(0)])
    start, stop = offsets[index : index + 2].tolist()
    edge_index = next((t for t in indices if _is_edge_index(t, graph_ids)), None)
    edge_mask = None if edge_index is None else graph_ids[edge_index[0]] == index

    def extract(value: Any) -> Any:
        if _is_geometric_batch(value):
            return value.from_data_list([value.get_example(index)])
        if type(value) is int:
            return {batch.size: 1, len(graph_ids): stop - start}.get(value, value)
        if not isinstance(value, Tensor) or not value.ndim or value.layout != torch.strided:
            return value
        if value is graph_ids:
            return value[start:stop] - index
        if value is edge_index:
            return value[:, edge_mask] - start
        if value.shape == offsets.shape and bool((value == offsets).all()):
            return value[index : index + 2] - start
        if value.shape == (len(graph_ids),) * 2:
            return value[start:stop, start:stop]
        if len(value) == len(graph_ids):
            return value[start:stop]
        if edge_mask is not None and len(value) == len(edge_mask):
            return value[edge_mask]
        return value[index : index + 1] if len(value) == batch.size else value

    args, kwargs = tree_map(extract, (batch.args, batch.kwargs), is_leaf=_is_geometric_batch)
    graph = Batch(args, kwargs, layout=SampleLayout(is_sliceable=False))
    actual, outputs = probe_model(model, graph), probe_model(model, batch)
    if actual is None or outputs is None:
        return None
    error = compute_relative_error(actual, outputs[index : index + 1])
    return graph if error <= ROUNDING_TOLERANCE else None


def _is_geometric_batch(value: Any) -> bool:
    return hasattr(type(value), "from_data_list") and hasattr(type(value), "get_example")


def _is_graph_assignment(tensor: Tensor, graph_count: int) -> bool:
    """Return whether `tensor` assigns consecutive nodes to graphs 0 to `graph_count` − 1."""
    return tensor.ndim == 1 and tensor.unique_consecutive().tolist() == list(range(graph_count))


def _is_edge_index(tensor: Tensor, graph_ids: Tensor) -> bool:
    """Return whether `tensor` is a (2, edges) list of node pairs that stay within one graph."""
    if tensor.ndim != 2 or len(tensor) != 2 or ((tensor < 0) | (tensor >= len(graph_ids))).any():
        return False
    return graph_ids[tensor[0]].equal(graph_ids[tensor[1]])
