"""The refit of grouped, transposed, recurrent and attention layers."""

import pytest
import torch
from pruning_helpers import analyze_inputs, make_random_selection
from torch import nn
from torch.nn.utils import rnn

from prunus.calibration.statistics import Statistics
from prunus.data.batch import Batch
from prunus.recovery import refit
from prunus.recovery.refit_layers import find_refit_layers
from prunus.structure.pruning import prune_model


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


@pytest.fixture
def compute_errors(monkeypatch):
    """Return a function that gives the held-out error after a full and a dense-only refit."""

    @torch.no_grad()
    def compute_error_pair(model, x):
        structure = analyze_inputs(model.eval(), (x[:2],))
        selection = make_random_selection(structure)
        batches = [Batch((part,), size=len(part)) for part in x[32:].split(128)]
        expected, errors = model(x[:32]), []
        for find_layers in (find_refit_layers, lambda structure: structure.layers):
            monkeypatch.setattr(refit, "find_refit_layers", find_layers)
            pruned = prune_model(model, structure, selection).model
            refit.refit_model(model, pruned, structure, selection, Statistics(), batches)
            error = (pruned(x[:32]) - expected).norm() / (expected - expected.mean(0)).norm()
            errors.append(float(error))
        return errors

    return compute_error_pair


@pytest.mark.parametrize(
    "create_layer",
    [
        lambda: nn.Conv2d(24, 6, 3, padding=1, groups=2),
        lambda: nn.Sequential(nn.Conv2d(24, 6, 3, 2, groups=2, bias=False), nn.BatchNorm2d(6)),
        lambda: nn.ConvTranspose2d(24, 5, 2, 2),
        lambda: nn.ConvTranspose2d(24, 6, 3, 2, 1, 1, groups=2),
    ],
)
def test_convolution_recovers_linearly_dependent_inputs(create_layer, compute_errors):
    model = nn.Sequential(nn.Conv2d(3, 24, 1), create_layer())
    error, dense_only_error = compute_errors(model, torch.randn(160, 3, 5, 5))
    assert error < 0.03 and dense_only_error > 0.3


@pytest.mark.parametrize("convolution", [nn.Conv1d, nn.ConvTranspose1d])
def test_convolution_with_pruned_groups_compensates_for_earlier_error(convolution):
    # The normalization's statistics change with pruning, which rescales the remaining channels.
    model = nn.Sequential(
        nn.Conv1d(3, 24, 1),
        nn.GroupNorm(1, 24),
        convolution(24, 24, 3, groups=12),
        nn.Tanh(),
        nn.Conv1d(24, 4, 1),
    )
    structure = analyze_inputs(model.eval(), ((x := torch.randn(128, 3, 64)).narrow(0, 0, 2),))
    selection = make_random_selection(structure, fraction=0.5)
    pruned = prune_model(model, structure, selection)
    kept = pruned.kept["2.bias"][0]
    assert pruned.model[2].groups == 6

    @torch.no_grad()
    def compute_error():
        return float((pruned.model[:3](x) - model[:3](x)[:, kept]).norm())

    initial_error = compute_error()
    batches = [Batch((x,), size=len(x))]
    refit.refit_model(model, pruned.model, structure, selection, Statistics(), batches)
    assert compute_error() < 0.5 * initial_error


class RecurrentModel(nn.Module):
    def __init__(self, layer_class, is_packed=False, **options):
        super().__init__()
        self.is_packed = is_packed
        self.embedding, self.recurrent = nn.Linear(2, 12), layer_class(12, 24, **options)
        width = (self.recurrent.proj_size or 24) * (1 + self.recurrent.bidirectional)
        self.head = nn.Linear(width, 8)

    def forward(self, x):
        x, batch_first = self.embedding(x), self.recurrent.batch_first
        if self.is_packed:
            lengths = torch.arange(len(x)) % 5 + 4
            packed = rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False)
            return self.head(rnn.pad_packed_sequence(self.recurrent(packed)[0], True)[0][:, 3])
        if batch_first:
            return self.head(self.recurrent(x)[0])
        return self.head(self.recurrent(x.transpose(0, 1))[0].transpose(0, 1))


@pytest.mark.parametrize(
    ("layer_class", "options"),
    [
        (nn.LSTM, {"batch_first": True}),
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "is_packed": True}),
        (nn.GRU, {"num_layers": 2, "bidirectional": True}),
        (nn.GRU, {"is_packed": True}),
        (nn.RNN, {"bias": False, "batch_first": True}),
    ],
)
def test_recurrent_refit_reduces_error(layer_class, options, compute_errors):
    model = RecurrentModel(layer_class, **options)
    error, dense_only_error = compute_errors(model, torch.randn(288, 8, 2))
    assert error < 0.7 * dense_only_error


class AttentionModel(nn.Module):
    def __init__(self, batch_first, **options):
        super().__init__()
        self.embedding, self.memory = nn.Linear(3, 24), nn.Linear(3, options.get("kdim", 24))
        self.attention = nn.MultiheadAttention(24, 6, batch_first=batch_first, **options)
        self.head = nn.Linear(24, 8)

    def forward(self, x):
        axis = int(not self.attention.batch_first)
        x = x.transpose(0, axis)
        query, memory = self.embedding(x), self.memory(x)
        return self.head(query + self.attention(query, memory, memory)[0]).transpose(0, axis)


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("options", [{}, {"kdim": 12, "vdim": 12, "bias": False}])
def test_attention_recovers_duplicate_heads(batch_first, options, compute_errors):
    model = AttentionModel(batch_first, **options)
    for name, weight in model.attention.named_parameters():
        if name.endswith("proj_weight"):
            heads = weight.data.unflatten(0, (-1, 6, 4))
            heads.copy_(3 * heads[:, :1])
    error, dense_only_error = compute_errors(model, torch.randn(288, 6, 3))
    assert error < 0.02 and dense_only_error > 0.2


@pytest.mark.parametrize("batch_first", [False, True])
def test_encoder_layer_has_four_projections_and_residual(batch_first):
    layer = nn.TransformerEncoderLayer(24, 6, 16, batch_first=batch_first)
    model = nn.Sequential(nn.Linear(3, 24), layer, nn.Linear(24, 2)).eval()
    layers = find_refit_layers(analyze_inputs(model, (torch.randn(2, 5, 3),)))
    assert [layer.key for layer in layers[1:5]] == ["query", "key", "value", "output"]
    assert [layer.module for layer in layers[5:]] == ["1.linear1", "1.linear2", "2"]
    assert layers[4].residual and layers[4].is_time_major != batch_first


def test_depthwise_convolution_is_not_refitted():
    model = nn.Sequential(nn.Conv1d(3, 8, 1), nn.Conv1d(8, 8, 3, groups=8), nn.Conv1d(8, 2, 1))
    layers = find_refit_layers(analyze_inputs(model.eval(), (torch.randn(2, 3, 5),)))
    assert [layer.module for layer in layers] == ["0", "2"]


def test_attention_that_runs_twice_is_not_refitted():
    layer = nn.TransformerEncoderLayer(24, 6, 16, batch_first=True)
    structure = analyze_inputs(nn.Sequential(layer, layer).eval(), (torch.randn(2, 5, 24),))
    assert find_refit_layers(structure) == list(structure.layers)
