import pytest
import torch
from method_contexts import build_context, build_digits_context, get_kept_units, load_digit_batches
from torch import nn

from prunus import PrunusError
from prunus.data.batch import Batch
from prunus.measure.size import find_prunable_weights
from prunus.methods import Saliency
from prunus.methods.saliency import compute_saliency
from prunus.search.channels import ChannelPruner
from prunus.structure.edits import copy_model
from prunus.transforms.structured import analyze_structure

ALL = 20  # batches


def compute_importance(context):
    model = copy_model(context.model).requires_grad_()
    return compute_saliency(
        model,
        context.splits.train,
        list(find_prunable_weights(model)),
        context.task,
        context.autocast,
    )


def test_importance_does_not_cancel_opposite_gradients():
    model = nn.Linear(2, 1, bias=False)
    model.weight.data = torch.tensor([[2.0, -3.0]])
    # Errors of +1 and -2 give the gradients (2, 2) and (-4, 0).
    rows = [([1.0, 1.0], -2.0), ([1.0, 0.0], 4.0)]
    batches = [Batch((torch.tensor([x]),), {}, torch.tensor([[y]])) for x, y in rows]
    actual = compute_importance(build_context(model, batches, batches, sparsity=0.5))
    assert actual["weight"].tolist() == [[2**2 * 10, 3**2 * 2]]


def test_no_removed_weight_is_more_important_than_a_kept_one():
    context = build_digits_context(sparsity=0.6, recover="none")
    weights = find_prunable_weights(Saliency(ratio=1, batches=ALL).compress_model(context).model)
    scores = compute_importance(context)
    removed = torch.cat([scores[name][weight == 0] for name, weight in weights.items()])
    kept = torch.cat([scores[name][weight != 0] for name, weight in weights.items()])
    assert removed.max() <= kept.min() * 1.0001


def compute_neuron_importance(context):
    """Return the sum over each neuron's weights, divided by its parameter count."""
    scores = compute_importance(context)
    return {
        "0": (scores["0.weight"].sum(1) + scores["2.weight"].sum(0)) / (64 + 1 + 20),
        "2": (scores["2.weight"].sum(1) + scores["4.weight"].sum(0)) / (40 + 1 + 10),
    }


def test_channels_are_ranked_by_summed_importance_per_unit_of_cost():
    context = build_digits_context(params=0.1, recover="none")
    pruned = Saliency(ratio=0.4, cap=1, rounds=1, batches=ALL, floor=0).compress_model(context)
    sums = torch.cat([*compute_neuron_importance(context).values()])
    kept = get_kept_units(pruned, "0") + [40 + unit for unit in get_kept_units(pruned, "2")]
    assert kept == sorted(sums.topk(36).indices.tolist())


@pytest.mark.parametrize(("cap", "expected_width"), [(0.3, 14), (1, 8)])
def test_cap_limits_removals_from_one_group_in_a_round(cap, expected_width):
    def score_second_layer_lowest(model, batches):
        weights = find_prunable_weights(model).items()
        return {name: torch.full_like(w, name != "2.weight") for name, w in weights}

    method = Saliency(cap=cap, rounds=1, importance=score_second_layer_lowest)
    model = method.compress_model(build_digits_context(recover="none")).model
    assert (model[0].out_features, model[2].out_features) == (40, expected_width)


def test_per_layer_accepts_channel_count_or_ratio():
    context = build_digits_context(params=0.1, recover="none")
    pruned = Saliency(per_layer={"0": 3, "2": 0.5}, rounds=1, batches=ALL).compress_model(context)
    for layer, kept_count in (("0", 37), ("2", 10)):
        sums, kept = compute_neuron_importance(context)[layer], get_kept_units(pruned, layer)
        assert sums[kept].sort().values.equal(sums.sort().values[-kept_count:])


def test_per_layer_applies_to_nonzero_weights_each_round():
    context = build_digits_context(sparsity=0.9, steps=10)
    model = Saliency(per_layer={"0": 100, "2": 0.5}, rounds=2).compress_model(context).model
    assert [int((w == 0).sum()) for w in find_prunable_weights(model).values()] == [200, 600, 0]
    assert len(context.record.history) == 2
    assert "limit of 2" in context.record.notes[-1]


def test_rounds_remove_a_fifth_and_stop_at_the_goal():
    context = build_digits_context(sparsity=0.5, steps=40)
    Saliency().compress_model(context)
    assert [round(entry["sparsity"], 3) for entry in context.record.history] == [
        0.2,
        0.36,
        0.488,
        0.5,
    ]
    assert all(entry["steps"] for entry in context.record.history)


def test_rounds_stop_at_a_size_in_bytes():
    context = build_digits_context(size=8000, steps=10)
    assert 0.9 < context.limits.compute_excess(Saliency().compress_model(context).model) <= 1


def test_custom_importance_replaces_default():
    def score_by_row_index(model, batches):
        weights = find_prunable_weights(model).items()
        return {name: torch.arange(len(w))[:, None].expand_as(w) for name, w in weights}

    method = Saliency(per_layer={"0": 30}, rounds=1, importance=score_by_row_index)
    assert get_kept_units(
        method.compress_model(build_digits_context(macs=0.1, steps=0)), "0"
    ) == list(range(30, 40))


def test_invalid_importance_or_layer_name_is_rejected():
    with pytest.raises(PrunusError, match=r"0\.weight"):
        Saliency(importance=lambda model, batches: {}).compress_model(
            build_digits_context(sparsity=0.5)
        )
    with pytest.raises(PrunusError, match="conv9"):
        Saliency(per_layer={"conv9": 1}).compress_model(build_digits_context(sparsity=0.5))


class FusedLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.grouped = nn.Conv1d(8, 16, 1), nn.Conv1d(16, 16, 3, groups=2)
        self.lstm = nn.LSTM(16, 16, batch_first=True)
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)
        self.head = nn.Linear(16, 10)

    def forward(self, x):
        x = self.lstm(self.grouped(self.stem(x.view(-1, 8, 8)).relu()).transpose(1, 2))[0]
        return self.head(self.attention(x, x, x)[0].mean(1))


def test_rounds_on_a_derived_structure_equal_rounds_that_analyze_again(monkeypatch):
    def run_rounds():
        torch.manual_seed(0)
        train, holdout = load_digit_batches()
        context = build_context(FusedLayers(), train[:3], holdout, recover="refit")
        model = Saliency(rounds=3).compress_model(context).model
        assert len({entry["params"] for entry in context.record.history}) == 3
        return model.state_dict()

    actual = run_rounds()
    monkeypatch.setattr(
        ChannelPruner, "get_structure", lambda self, each: analyze_structure(self.context, each)
    )
    torch.testing.assert_close(actual, run_rounds())
