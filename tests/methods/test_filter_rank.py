import numpy as np
import pytest
import torch
from method_contexts import (
    build_context,
    build_digits_context,
    build_mlp,
    get_kept_units,
    load_digit_batches,
)

from prunus.methods import FilterRank
from prunus.methods.filter_rank import compute_filter_importance, increase_ratio
from prunus.search import channels
from prunus.search.training_schedule import TrainingSchedule
from prunus.structure.groups import GroupMember, PruningGroup


def test_importance_is_sum_over_coupled_filters():
    positions = np.array([[0], [1]])
    roles = {"a.weight": "producer", "b.weight": "producer", "c.weight": "consumer"}
    group = PruningGroup(
        "a", 2, tuple(GroupMember(name, 0, positions, role) for name, role in roles.items())
    )
    sizes = {
        "a.weight": torch.tensor([[1.0, 3.0], [2.0, 6.0]]),
        "b.weight": torch.tensor([[5.0], [1.0]]),
    }
    macs = {"a": 10, "b": 100}
    # The norms relative to their layer's mean are (2/3, 4/3) and (5/3, 1/3).
    for exponent, expected in ((1, [520, 140]), (0, [7, 5]), (-1, [0.25, 0.41])):
        assert 3 * compute_filter_importance(sizes, macs, group, exponent) == pytest.approx(
            expected
        )


@pytest.mark.parametrize("exponent", [1, 0, -1])
def test_filters_of_all_layers_are_sorted_together(exponent):
    context = build_digits_context(params=0.87, recover="none")
    pruned = FilterRank(ratio=1, exponent=exponent, floor=0).compress_model(context)
    removed, kept = [], []
    for layer in (0, 2):
        weight = context.model[layer].weight
        normalized = weight.abs().mean(1) / weight.abs().mean()
        for unit, score in enumerate(normalized * float(weight.numel()) ** exponent):
            is_kept = unit in (get_kept_units(pruned, layer) or [unit])
            (kept if is_kept else removed).append(score)
    assert max(removed) <= min(kept)


def test_every_group_keeps_its_floor_and_unmet_goal_is_reported():
    context = build_digits_context(params=0.01, recover="none")
    model = FilterRank().compress_model(context).model
    assert (model[0].out_features, model[2].out_features) == (10, 5)
    assert "Nothing more" in context.record.notes[-1]


def test_default_ratio_increases_by_25_percent_up_to_half():
    assert [increase_ratio(ratio) for ratio in (0.2, 0.45, 0.7)] == [0.25, 0.5, 0.7]


@pytest.mark.parametrize("on_miss", ["data", "ratio", "both"])
def test_a_missed_size_changes_the_data_or_the_ratio(on_miss):
    ratios, given = [], []
    new_data = [(batch.args[0], batch.target) for batch in load_digit_batches()[0][:3]]

    def adjust_ratio(ratio):
        ratios.append(ratio)
        return 2 * ratio

    def update_data(batches):
        given.append(len(batches))
        return new_data

    context = build_digits_context(params=0.6, steps=30)
    FilterRank(on_miss=on_miss, adjust_ratio=adjust_ratio, update_data=update_data).compress_model(
        context
    )
    misses = len(context.record.history) - 1
    assert misses > 1
    assert ratios == ([] if on_miss == "data" else [0.1 * 2**i for i in range(misses)])
    assert given == ([] if on_miss == "ratio" else [20] + [3] * (misses - 1))


def test_after_a_miss_data_is_updated_then_trained_on_then_ranked_and_refitted(monkeypatch):
    events = []

    def update_data(batches):
        events.append("update")
        return batches[:3]

    def record_ranking(model, batches):
        events.append(f"rank {len(batches)}")
        return {name: p.abs() for name, p in model.named_parameters()}

    monkeypatch.setattr(
        TrainingSchedule, "run_round", lambda self, *_: events.append(f"train {len(self.batches)}")
    )
    monkeypatch.setattr(
        channels, "refit_pruned", lambda *args: events.append(f"refit {len(args[5])}")
    )
    method = FilterRank(update_data=update_data, importance=record_ranking)
    method.compress_model(build_digits_context(params=0.6))
    assert events[:6] == ["rank 20", "refit 8", "update", "train 3", "rank 3", "refit 3"]


def test_untrained_model_is_trained_before_it_is_ranked():
    torch.manual_seed(0)
    context = build_context(build_mlp(), *load_digit_batches(), params=0.7, steps=600)
    model = FilterRank(untrained=True).compress_model(context).model
    assert context.evaluator.get_scorer().baseline < 20 < 80 < context.record.history[0]["score"]
    assert context.record.history[0]["params"] == 3630
    assert context.evaluator.compute_score(model) > 90
    assert context.limits.compute_excess(model) <= 1


def test_resampling_trains_on_other_data_than_reshuffling():
    methods = FilterRank(update_data="resample"), FilterRank(update_data="reshuffle")
    first, second = (
        m.compress_model(build_digits_context(params=0.6, steps=60)).model[4].bias for m in methods
    )
    assert not torch.equal(first, second)
