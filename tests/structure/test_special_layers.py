"""Experts, parametrizations, checkpointing, other dtypes, dead tensors and untraced attributes."""

import re

import pytest
import torch
import torch.nn.functional as F
import transformers
from pruning_helpers import (
    analyze_inputs,
    assert_outputs_close,
    make_random_selection,
    prune_randomly,
)
from reference import build_zeroed_reference
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.utils._pytree import register_pytree_node
from torch.utils.checkpoint import checkpoint

import prunus
from prunus.data.batch import Batch
from prunus.measure.macs import count_macs
from prunus.structure.analysis import analyze_model
from prunus.structure.edits import FactorSpec
from prunus.structure.pruning import prune_model

pytestmark = pytest.mark.filterwarnings("ignore")

FEATURES = (torch.randn(2, 16, generator=torch.Generator().manual_seed(0)),)
TOKEN_IDS = (torch.randint(3, 60, (2, 9), generator=torch.Generator().manual_seed(0)),)


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


class Mlp(nn.Module):
    """Applies `transform(self, hidden)` between two linear layers."""

    def __init__(self, transform=lambda _, hidden: hidden):
        super().__init__()
        self.stem, self.head, self.transform = nn.Linear(16, 48), nn.Linear(48, 4), transform

    def forward(self, x):
        return self.head(self.transform(self, self.stem(x).relu()))


def build_expert_model(family, implementation):
    model_class = getattr(transformers, f"{family}ForCausalLM")
    config = model_class.config_class(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=4,
        head_dim=8,
        num_local_experts=3,
        num_experts_per_tok=2,
        experts_implementation=implementation,
        initializer_range=0.2,
    )
    return model_class(config).eval()


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
@pytest.mark.parametrize("family", ["Mixtral", "GptOss"])
def test_fused_experts_are_counted_and_pruned(family, implementation):
    model = build_expert_model(family, implementation)
    structure = analyze_inputs(model, TOKEN_IDS)
    assert not structure.failed_checks
    assert structure.compute_module_macs()["model.layers.0.mlp.experts"] == 9 * 2 * 3 * 32 * 48
    pruned = prune_model(model, structure, make_random_selection(structure))
    assert pruned.model.model.layers[0].mlp.experts.down_proj.shape[1:] in ((16, 32), (32, 16))
    reference = build_zeroed_reference(model, pruned.model, pruned.kept)
    assert_outputs_close(pruned.model, reference, TOKEN_IDS)
    pruned.model.set_experts_implementation("grouped_mm")
    assert_outputs_close(pruned.model, reference, TOKEN_IDS)


def test_pruned_experts_are_saved_and_reloaded(tmp_path):
    model = build_expert_model("Mixtral", "grouped_mm")
    data = [{"input_ids": torch.randint(3, 60, (4, 9))} for _ in range(4)]
    result = prunus.compress(model, data, params=0.6, recover="refit")
    result.save(tmp_path / "output")
    loaded = prunus.load(tmp_path / "output")
    experts = loaded.model.layers[0].mlp.experts
    assert experts.intermediate_dim == experts.down_proj.shape[-1] < 48
    assert_outputs_close(loaded, result.model, TOKEN_IDS)


@torch.library.custom_op("prunus_tests::project", mutates_args=())
def project(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return F.linear(x, weight)


def multiply_matrices(x: torch.Tensor, weight: torch.Tensor):
    return x @ weight


@pytest.mark.parametrize(
    "product",
    [
        lambda x, weight: project(x, weight),
        lambda x, weight: torch.jit.script(multiply_matrices)(x, weight),
        lambda x, weight: torch.einsum(x, [0, 1], weight, [1, 2], [0, 2]),
        lambda x, weight: torch.einsum("bi,ij,bj->bj", x, weight, x),
        lambda x, weight: torch.addbmm(x, x[None], weight[None]),
        lambda x, weight: torch.inner(x, weight),
        lambda x, weight: torch.linalg.multi_dot([x, weight]),
        lambda x, weight: torch.stack([torch.addmv(row, weight, row) for row in x]),
    ],
)
def test_macs_include_products_without_a_cost_rule(product):
    model = Mlp(lambda _, hidden: product(hidden, torch.ones(48, 48)))
    assert count_macs(model, Batch(FEATURES, size=2)) == 2 * 48 * (16 + 48 + 4)


@pytest.mark.parametrize("normalize", [nn.utils.spectral_norm, parametrizations.spectral_norm])
def test_spectral_norm_keeps_the_remaining_weights(normalize):
    layers = nn.Conv2d(3, 24, 3), nn.ConvTranspose2d(24, 12, 2), nn.Linear(12 * 9, 4)
    first, second, head = map(normalize, layers)
    model = nn.Sequential(first, nn.ReLU(), second, nn.Flatten(), head)
    images = (torch.randn(2, 3, 4, 4),)
    model(*images)
    model.eval()(*images)
    pruned = prune_randomly(model, images)
    rows, columns = (pruned.kept[f"{name}.bias"][0] for name in "02")
    torch.testing.assert_close(pruned.model[0].weight, first.weight[rows])
    torch.testing.assert_close(pruned.model[2].weight, second.weight[rows][:, columns])


class UnitNorm(nn.Module):
    def forward(self, weight):
        return weight / weight.norm()


def test_a_parametrization_that_would_change_the_weights_pins_its_layer():
    model = Mlp().eval()
    parametrize.register_parametrization(model.stem, "weight", UnitNorm())
    structure = analyze_inputs(model, FEATURES)
    assert not structure.groups and structure.pins[0].size == 48


def test_a_fake_quantized_weight_is_reported_as_a_pin():
    class FakeQuantize(nn.Module):
        def forward(self, weight):
            return torch.fake_quantize_per_tensor_affine(weight, 0.01, 0, -128, 127)

    model = Mlp().eval()
    parametrize.register_parametrization(model.stem, "weight", FakeQuantize())
    pin = analyze_inputs(model, FEATURES).pins[0]
    assert (pin.module, pin.size) == ("stem", 48) and "fake_quantize" in pin.reason
    assert re.fullmatch(r"(\w+/)*test_special_layers.py:\d+", pin.where)


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_checkpointed_layers_are_pruned(use_reentrant):
    model = Mlp(lambda self, x: checkpoint(self.block, x, use_reentrant=use_reentrant))
    model.block = nn.Sequential(nn.Linear(48, 24), nn.ReLU(), nn.Linear(24, 48))
    pruned = prune_randomly(model.eval(), FEATURES)
    assert pruned.model.block[0].weight.shape == (16, 32)
    assert_outputs_close(
        pruned.model, build_zeroed_reference(model, pruned.model, pruned.kept), FEATURES
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_xlnet_is_pruned_in_any_dtype(dtype):
    config = transformers.XLNetConfig(vocab_size=64, d_model=32, n_layer=1, n_head=4, d_inner=48)
    model = transformers.XLNetForSequenceClassification(config).eval().to(dtype)
    structure = analyze_inputs(model, TOKEN_IDS)
    assert not structure.failed_checks
    pruned = prune_model(model, structure, make_random_selection(structure))
    layer = pruned.model.transformer.layer[0]
    assert layer.ff.layer_1.out_features == 32
    assert layer.rel_attn.n_head == layer.rel_attn.q.shape[1] < 4
    if dtype != torch.bfloat16:  # the segment embeddings run only when token types are given
        reference = build_zeroed_reference(model, pruned.model, pruned.kept)
        assert_outputs_close(
            pruned.model, reference, TOKEN_IDS, {"token_type_ids": TOKEN_IDS[0] % 2}
        )


@pytest.mark.parametrize(
    "compute",
    [
        lambda x: x.softmax(-1).max(),
        lambda x: x.argmax(-1),
        lambda x: x.topk(3),
        lambda x: x.quantile(0.5),
    ],
)
def test_a_dead_tensor_does_not_pin_its_input(compute):
    model = Mlp(lambda _, hidden: (compute(hidden), hidden)[1]).eval()
    pruned = prune_randomly(model, FEATURES)
    assert pruned.model.stem.out_features < 48
    assert_outputs_close(
        pruned.model, build_zeroed_reference(model, pruned.model, pruned.kept), FEATURES
    )


class Halves(Mlp):
    def __init__(self):
        super().__init__()
        self.n, self.timeout = 24, 24

    def forward(self, x, export=False):
        hidden = self.stem(x)
        first, second = hidden.split([self.n, self.n], 1) if export else hidden.chunk(2, 1)
        return self.head(torch.cat([second, first.relu()], 1))


def test_a_size_that_only_an_untraced_branch_reads_is_updated():
    model = Halves().eval()
    pruned = prune_randomly(model, FEATURES)
    assert (pruned.model.n, pruned.model.timeout) == (16, 24)
    assert_outputs_close(
        pruned.model, build_zeroed_reference(model, pruned.model, pruned.kept), (*FEATURES, True)
    )


def test_a_factored_layer_exposes_its_effective_weight():
    layer = FactorSpec((8, 16), 16, 3, 8, bias=True).build_module(torch.zeros(1))
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    assert layer.weight.shape == (layer.out_features, layer.in_features) == (8, 16)
    torch.testing.assert_close(F.linear(*FEATURES, layer.weight, layer.bias), layer(*FEATURES))


def test_tensors_in_an_input_object_are_traced_as_inputs():
    class Graph:
        def __init__(self, features):
            self.features = features

    class GraphMlp(Mlp):
        def forward(self, graph):
            return super().forward(graph.features)

    register_pytree_node(Graph, lambda graph: ([graph.features], None), lambda xs, _: Graph(*xs))
    batch = Batch((Graph(*FEATURES),), size=2)
    structure = analyze_model(GraphMlp().eval(), [], batch)
    assert [layer.module for layer in structure.layers] == ["stem", "head"]


def test_a_failure_reason_holds_no_absolute_path():
    def require_full_width(_, hidden):
        if hidden.shape[1] < 48:
            raise FileNotFoundError("no kernel in /home/a user/kernels/width.so")
        return hidden

    pin = analyze_inputs(Mlp(require_full_width).eval(), FEATURES).pins[0]
    assert pin.reason.endswith("no kernel in width.so")
