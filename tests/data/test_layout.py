"""Sample counts, slices and examples of batches whose first axis is not the sample axis."""

from dataclasses import dataclass, replace

import pytest
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence

import prunus
from prunus.data import batch_store
from prunus.data.batch import split_batches
from prunus.data.reading import read_batches, sample_splits, select_median_example

pytestmark = pytest.mark.filterwarnings("ignore::prunus.errors.PrunusWarning")

WIDTH, CLASS_COUNT = 4, 3


class FunctionModel(nn.Module):
    """Calls `function(self, *inputs)`, which may use a linear and a recurrent layer."""

    def __init__(self, function):
        super().__init__()
        self.linear, self.rnn = nn.Linear(WIDTH, CLASS_COUNT), nn.GRU(WIDTH, WIDTH)
        self.function = function

    def forward(self, *inputs):
        return self.linear(self.function(self, *inputs))


def create_features(*shape):
    return torch.randn(*shape, WIDTH)


def create_sequences(count):
    return [create_features(2 + index % 3) for index in range(count)]


# For each format: the model's function, and the positional arguments for a given sample count.
# A size of 5 in a shape coincides with one of the tested sample counts.
FORMATS = {
    "list": (lambda _, views: sum(views), lambda n: ([create_features(n) for _ in range(5)],)),
    "nested": (
        lambda _, inputs: inputs["a"][0] * inputs["b"]["c"],
        lambda n: ({"a": (create_features(n),), "b": {"c": create_features(n)}},),
    ),
    "sample_list": (
        lambda _, sequences: torch.stack([sequence.mean(0) for sequence in sequences]),
        lambda n: ([create_features(5) for _ in range(n)],),
    ),
    "sequence_first": (lambda m, x: m.rnn(x)[1][0], lambda n: (create_features(5, n),)),
    "packed": (
        lambda m, x: m.rnn(x)[1][0],
        lambda n: (pack_sequence(create_sequences(n), enforce_sorted=False),),
    ),
    "shared_adjacency": (
        lambda _, adjacency, x: (adjacency @ x).amax(1),
        lambda n: (torch.randn(5, 5), create_features(n, 5)),
    ),
}


def create_data(create_inputs, sizes):
    """Return batches of the given `sizes` whose targets are unique sample ids."""
    return [(create_inputs(len(ids)), ids) for ids in torch.arange(sum(sizes)).split(sizes)]


def compute_outputs_by_id(model, batches):
    ids = torch.cat([batch.target for batch in batches])
    assert sorted(ids.tolist()) == list(range(len(ids)))
    return torch.cat([batch.call_model(model) for batch in batches])[ids.argsort()]


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("sizes", [[5, 5, 7, 1], [7, 5, 2], [1, 2, 5, 7]], ids=str)
@pytest.mark.parametrize("name", FORMATS)
def test_slicing_and_sampling_preserve_each_sample(name, sizes):
    function, create_inputs = FORMATS[name]
    model = FunctionModel(function)
    batches = read_batches(create_data(create_inputs, sizes), model)
    assert [batch.size for batch in batches] == sizes
    expected = compute_outputs_by_id(model, list(batches))

    slices = list(split_batches(batches, 2))
    assert max(batch.size for batch in slices) == 2
    torch.testing.assert_close(compute_outputs_by_id(model, slices), expected)

    train, [holdout] = sample_splits(batches, sample_count=100, seed=0, holdout_count=1)
    torch.testing.assert_close(compute_outputs_by_id(model, train + holdout), expected)
    assert select_median_example(train, model).call_model(model).shape == (1, CLASS_COUNT)


@pytest.mark.parametrize("is_flattened", [False, True])
def test_sequence_first_token_labels_are_counted_by_sequence(is_flattened):
    model = FunctionModel(lambda m, x: m.rnn(x)[0].flatten(0, int(is_flattened)))
    labels = torch.arange(36).reshape(6, 6)
    data = [((create_features(6, 6),), labels.flatten(0, int(is_flattened)))]
    [batch] = read_batches(data, model)
    assert batch.size == 6
    assert batch.slice_samples(1, 3).target.equal(batch.target if is_flattened else labels[:, 1:3])
    assert select_median_example([batch], model).args[0].shape == (6, 1, WIDTH)


def test_length_sorted_batches_are_not_reordered():
    model = FunctionModel(lambda m, x, lengths: m.rnn(pack_padded_sequence(x, lengths))[1][0])
    data = create_data(lambda n: (create_features(9, n), torch.arange(n, 0, -1)), [6, 6, 6])
    train, [holdout] = sample_splits(
        read_batches(data, model), sample_count=100, seed=0, holdout_count=1
    )
    assert len(compute_outputs_by_id(model, train + holdout)) == 18


def test_stochastic_model_is_sliceable_and_batch_dependent_model_is_not():
    data = [create_features(8)]
    [noisy] = read_batches(data, FunctionModel(lambda _, x: x + torch.randn_like(x)))
    model = FunctionModel(lambda _, x: x - x.mean(0))
    [centered] = read_batches(data, model)
    assert [batch.size for batch in split_batches([noisy, centered], 4)] == [4, 4, 8]
    assert select_median_example([centered], model).size == 1


@dataclass
class GraphBatch:
    x: Tensor
    edge_index: Tensor
    batch: Tensor
    y: Tensor | None


def create_graph_batch(graph_count):
    """Return `graph_count` ring graphs, whose median node count is 4."""
    node_counts = torch.tensor([4, 3, 6] * graph_count)[:graph_count]
    rings = torch.arange(int(node_counts.sum())).split(node_counts.tolist())
    edge_index = torch.cat([torch.stack([ring, ring.roll(1)]) for ring in rings], dim=1)
    graph_ids = torch.arange(graph_count).repeat_interleave(node_counts)
    labels = torch.randint(CLASS_COUNT, (graph_count,))
    return GraphBatch(create_features(len(graph_ids)), edge_index, graph_ids, labels)


class GraphClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = nn.Linear(WIDTH, 16), nn.Linear(16, CLASS_COUNT)

    def forward(self, x, edge_index, batch):
        hidden = self.encoder(x.index_add(0, edge_index[1], x[edge_index[0]])).relu()
        return self.head(hidden.new_zeros(int(batch.max()) + 1, 16).index_add(0, batch, hidden))


class GraphObjectClassifier(GraphClassifier):
    def forward(self, data):
        return super().forward(data.x, data.edge_index, data.batch)


GRAPH_FORMATS = {
    "tensors": (GraphClassifier, lambda g: ((g.x, g.edge_index, g.batch), g.y)),
    "unlabeled": (GraphClassifier, lambda g: ((g.x, g.edge_index, g.batch),)),
    "object": (GraphObjectClassifier, lambda g: g),
    "object_attributes": (GraphClassifier, lambda g: g),
}


@pytest.mark.parametrize("name", GRAPH_FORMATS)
def test_graph_batches_are_counted_by_graph_and_stay_whole(name):
    model_class, convert = GRAPH_FORMATS[name]
    model, sizes = model_class(), [2, 6, 1, 9, 6]
    batches = read_batches([convert(create_graph_batch(size)) for size in sizes], model)
    assert [batch.size for batch in split_batches(batches, 2)] == sizes
    train, [holdout] = sample_splits(batches, sample_count=100, seed=0, holdout_count=1)
    assert sorted(len(batch.call_model(model)) for batch in train + holdout) == sorted(sizes)


@pytest.mark.parametrize("name", ["tensors", "object"])
def test_report_counts_graphs_and_macs_of_one_graph(name):
    model_class, convert = GRAPH_FORMATS[name]
    model, graphs = model_class(), [create_graph_batch(6) for _ in range(10)]
    for graph in graphs:
        graph.y = GraphClassifier.forward(model, graph.x, graph.edge_index, graph.batch).argmax(1)
    data = list(map(convert, graphs))
    report = prunus.compress(model, data, val=data, macs=0.6, recover="refit").report.to_dict()
    assert report["scoring"]["rows"] == 60
    assert report["before"]["macs"] == 4 * WIDTH * 16 + 16 * CLASS_COUNT


def test_offloaded_batch_keeps_its_layout(monkeypatch):
    monkeypatch.setattr(batch_store, "MAX_RESIDENT_BYTES", 0)
    function, create_inputs = FORMATS["sequence_first"]
    [batch] = read_batches(create_data(create_inputs, [5]), FunctionModel(function))
    offloaded = replace(batch_store.BatchStore()(batch), target=None)
    assert offloaded.slice_samples(1, 3).args[0].equal(batch.args[0][:, 1:3])
