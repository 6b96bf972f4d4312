import pytest
import torch
from torch import nn
from wrapped_models import SPECS, build_vit, build_wrapped_model, find_options, make_batch
from zoo import ZOO

from prunus.data.batch import Batch
from prunus.measure.macs import count_macs
from prunus.structure.edits import create_edited_copy
from prunus.transforms.dead_computation import find_dead_computation_options


class PooledLayers(nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.layers, self.pool = nn.Sequential(nn.Linear(8, 8), nn.Tanh()), pool

    def forward(self, x, positions):
        return self.pool(self.layers(x), positions, self.training)


@pytest.mark.parametrize("family", ["bert", "distilbert", "modernbert", "mpnet"])
def test_outputs_and_gradients_are_equal_for_other_lengths_and_padding(family):
    spec = ZOO[f"transformers/{family}"]
    model, batch = spec.build_model(), Batch(*spec.make_inputs(2), size=2)
    (option,) = find_options(find_dead_computation_options, model, batch)
    edited = create_edited_copy(model, option)
    mask = (torch.arange(20) < torch.tensor([[20], [1], [7]])).long()
    inputs = {"input_ids": torch.randint(3, 90, (3, 20)), "attention_mask": mask}
    actual, expected = (m(**inputs).logits for m in (edited, model))
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        torch.autograd.grad(actual.sum(), list(edited.parameters())),
        torch.autograd.grad(expected.sum(), list(model.parameters())),
    )
    assert count_macs(edited, batch) < 0.75 * count_macs(model, batch)


def test_last_block_computes_only_keys_and_values_for_the_other_tokens():
    model, edited = build_wrapped_model("bert")
    example = make_batch("bert", 1)
    saved_macs = count_macs(model, example) - count_macs(edited, example)
    assert saved_macs == 11 * (2 * 64 * 64 + 2 * 64 * 192)
    assert not find_options(find_dead_computation_options, edited, make_batch("bert", 2))


@pytest.mark.parametrize("field", ["hidden_states", "attentions"])
def test_optional_outputs_are_complete(field):
    models, inputs = build_wrapped_model("bert"), make_batch("bert", 2).kwargs
    for model in models:
        model.set_attn_implementation("eager")
    expected, actual = (m(**inputs, **{f"output_{field}": True})[field] for m in models)
    assert expected
    torch.testing.assert_close(actual, expected)


def test_backbone_returns_no_token_that_was_skipped():
    model, batch = SPECS["vit"].build_model(), make_batch("vit", 2)
    (option,) = find_options(find_dead_computation_options, model, batch)
    features = create_edited_copy(model, option).forward_features(*batch.args)
    torch.testing.assert_close(features, model.forward_features(*batch.args)[:, :1])


# With `positions` of 0, each of these reads only the first token in evaluation mode.
POOLS = {
    "index": (True, lambda x, *_: x[:, 0]),
    "slice": (True, lambda x, *_: x[..., :1, :]),
    "select": (True, lambda x, *_: x.select(1, 0)),
    "masked mean": (False, lambda x, p, _: (x * (torch.arange(5) <= p[:, None])[..., None]).sum(1)),
    "last token": (False, lambda x, p, _: x[torch.arange(len(x)), p]),
    "number from a tensor": (False, lambda x, p, _: x[:, int(p[0])]),
    "size as an index": (False, lambda x, *_: x[:, x.shape[1] - 5]),
    "branch": (False, lambda x, p, _: x.mean(1) if p.any() else x[:, 0]),
    "training mode": (False, lambda x, _, training: x.mean(1) if training else x[:, 0]),
}


@pytest.mark.parametrize("name", POOLS)
def test_option_exists_only_if_no_input_can_read_another_token(name):
    expected, pool = POOLS[name]
    batch = Batch((torch.ones(2, 5, 8), torch.zeros(2, dtype=torch.long)), size=2)
    assert bool(find_options(find_dead_computation_options, PooledLayers(pool), batch)) == expected


def test_no_option_for_a_mean_pooled_encoder():
    model = build_vit(global_pool="avg")
    assert not find_options(find_dead_computation_options, model, make_batch("vit", 2))
