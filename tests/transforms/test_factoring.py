"""Low-rank factorization of wide linear layers: selection, goals and serialization."""

import json

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from pruning_helpers import analyze_inputs, make_random_selection
from torch import nn

import prunus
from prunus.data.batch import Batch
from prunus.errors import PrunusWarning
from prunus.measure.macs import count_macs
from prunus.methods import Auto
from prunus.recovery.low_rank import factorize_layers
from prunus.structure import factoring
from prunus.structure.edits import get_edits
from prunus.structure.factored_cost import compute_selection_cost
from prunus.structure.factoring import find_factorable_layers
from prunus.structure.groups import Selection
from prunus.structure.pruning import prune_model


class LowRankModel(nn.Module):
    """`mix` has rank 16, but no neuron is redundant, because each has its own bias."""

    def __init__(self):
        super().__init__()
        self.first, self.mix = nn.Linear(32, 256), nn.Linear(256, 256)
        self.head = nn.Linear(256, 8)
        with torch.no_grad():
            self.mix.weight.copy_(torch.randn(256, 16) @ torch.randn(16, 256) / 20)

    def forward(self, x):
        return self.head(torch.sin(3 * self.mix(torch.sin(3 * self.first(x)))))


@pytest.fixture
def low_rank_case():
    torch.manual_seed(0)
    return LowRankModel().eval(), list(torch.randn(16, 128, 32))


def compute_relative_error(result, model):
    x = torch.randn(512, 32)
    with torch.no_grad():
        return float((result.model(x) - model(x)).norm() / model(x).norm())


def compress_with_refit(model, data, **options):
    return prunus.compress(model, data, **{"recover": "refit"} | options)


@pytest.mark.parametrize("goal", [{"macs": 0.3}, {"params": 0.3}, {"size": 90_000}])
def test_true_rank_is_found_and_meets_goal_without_error(low_rank_case, goal):
    result = compress_with_refit(*low_rank_case, **goal)
    assert result.met and result.report.factored == {"mix": 16}
    assert compute_relative_error(result, low_rank_case[0]) < 0.01
    assert [layer.width_after for layer in result.report.layers] == [256, 256, 8]


@pytest.mark.filterwarnings("ignore:A goal was not met")
@pytest.mark.parametrize(
    "options",
    [{"method": Auto(factors=False)}, {"recover": "none"}, {"keep": "mix"}, {"precision": "int8"}],
)
def test_factorization_can_be_disabled(low_rank_case, options):
    result = compress_with_refit(*low_rank_case, macs=0.3, **options)
    assert isinstance(result.model.mix, nn.Linear) and not result.report.factored


def test_factors_train_export_and_resume(low_rank_case, tmp_path):
    options = {"macs": 0.3, "recover": "distill", "steps": 5, "runtime": "onnxruntime"}
    first, second = (
        compress_with_refit(*low_rank_case, workdir=tmp_path / "work", **options) for _ in range(2)
    )
    assert first.report.factored and first.report.after.bytes < 0.35 * first.report.before.bytes
    torch.testing.assert_close(first.model.state_dict(), second.model.state_dict(), rtol=0, atol=0)


def test_factored_model_is_pruned_again_and_loads_from_original(low_rank_case, tmp_path):
    model, data = low_rank_case
    compress_with_refit(model, data, macs=0.3).save(tmp_path / "once")
    assert "256, rank 16" in (tmp_path / "once/report.html").read_text(encoding="utf-8")
    with pytest.warns(PrunusWarning, match="collapsed|should be"):
        recompressed = compress_with_refit(
            prunus.load(tmp_path / "once", LowRankModel()), data, macs=1e-4
        )
    recompressed.save(tmp_path / "twice")
    loaded = prunus.load(tmp_path / "twice", LowRankModel())
    assert loaded.mix.down.out_features < 16 and not recompressed.report.factored
    assert torch.equal(loaded(data[0]), recompressed.model(data[0]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rank": 10**9}, "must have nonempty factors"),
        ({"outputs": 257}, "must have nonempty factors"),
        ({"rank": 0}, "empty"),
        ({"module": ""}, "no linear layer"),
        ({"module": "first"}, "has the shape"),
    ],
)
def test_invalid_factor_is_rejected(low_rank_case, tmp_path, change, message):
    compress_with_refit(*low_rank_case, macs=0.3).save(tmp_path / "out")
    manifest = json.loads((tmp_path / "out/prunus.json").read_text())
    manifest["edits"][0] |= change
    (tmp_path / "out/prunus.json").write_text(json.dumps(manifest))
    with pytest.raises(prunus.PrunusError, match=message):
        prunus.load(tmp_path / "out", LowRankModel())


class Scaled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class ReshapingLinear(nn.Linear):
    def forward(self, x):
        return super().forward(x).view(len(x), 2, -1)


class WeightAccessModel(nn.Module):
    def __init__(self):
        super().__init__()
        names = ("plain", "read", "applied", "hooked", "twice", "aliased", "last")
        self.all = nn.ModuleDict({name: nn.Linear(256, 256) for name in names})
        self.all["hooked"].register_forward_hook(lambda *_: None)
        self.alias, self.scaled = self.all["aliased"], Scaled(256, 256)
        self.folding = ReshapingLinear(256, 512)
        self.narrow = nn.Sequential(nn.Linear(256, 255), nn.Linear(255, 256))

    def forward(self, x):
        position = self.all
        x = position["read"](position["plain"](x).to(position["read"].weight.dtype))
        x = position["hooked"](nn.functional.linear(x, position["applied"].weight))
        x = self.folding(x).mean(1)
        return position["last"](
            self.narrow(self.scaled(self.alias(position["twice"](position["twice"](x)))))
        )


def get_factorable_names(structure):
    return [structure.layers[index].module for index in find_factorable_layers(structure, ())]


def test_only_layers_used_through_forward_are_factorable():
    assert get_factorable_names(
        analyze_inputs(WeightAccessModel().eval(), (torch.randn(4, 256),))
    ) == ["all.plain"]


class CustomLinear(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = weight

    def forward(self, x):
        return nn.functional.linear(x, self.weight)


def test_custom_linear_subclass_is_factored_and_reloads(low_rank_case, tmp_path):
    model, data = low_rank_case
    model.mix = CustomLinear(model.mix.weight)
    result = compress_with_refit(model, data, macs=0.3)
    result.save(tmp_path / "out")
    assert result.report.factored == {"mix": 16}
    assert torch.equal(prunus.load(tmp_path / "out", model)(data[0]), result.model(data[0]))


def test_layers_that_a_fused_kernel_reads_are_not_factored():
    layer = nn.TransformerEncoderLayer(256, 4, 256, batch_first=True)
    model = nn.Sequential(nn.Linear(256, 256), layer, nn.Linear(256, 2)).eval()
    assert get_factorable_names(analyze_inputs(model, (torch.randn(2, 5, 256),))) == ["0"]


def test_a_factored_language_model_generates_and_loads_on_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr(factoring, "MIN_FACTORED_WIDTH", 64)
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=50, n_positions=24, n_embd=64, n_layer=2, n_head=2)
    model = transformers.GPT2LMHeadModel(config).eval()
    weight = model.transformer.h[0].mlp.c_fc.weight
    weight.data = torch.randn(64, 8) @ torch.randn(8, 256) / 10
    data = [{"input_ids": ids} for ids in torch.randint(50, (8, 16, 12))]
    result = prunus.compress(model, data, macs=0.85, recover="refit")
    assert "transformer.h.0.mlp.c_fc" in result.report.factored
    result.save(tmp_path / "out")
    loaded = prunus.load(tmp_path / "out")
    assert get_edits(loaded) == get_edits(result.model)
    texts = [m.generate(data[0]["input_ids"], max_new_tokens=4) for m in (loaded, result.model)]
    assert torch.equal(*texts)


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.integers(0, 100), st.integers(1, 12), st.booleans())
def test_planned_macs_equal_factored_model_macs(seed, rank, bias):
    layers = [nn.Linear(*sizes, bias) for sizes in ((20, 96), (96, 64), (64, 3))]
    model, x = (
        nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2]),
        torch.ones(2, 20),
    )
    structure = analyze_inputs(model.eval(), (x,))
    kept = make_random_selection(structure, seed).kept
    selection = Selection(kept, factored={1: min(rank, *map(len, kept))})
    pruned = prune_model(model, structure, selection).model
    factorize_layers(pruned, {structure.layers[1]: selection.factored[1]})
    example = Batch((x[:1],))
    assert compute_selection_cost(structure.macs, structure, selection) == pytest.approx(
        count_macs(pruned, example)
    )
