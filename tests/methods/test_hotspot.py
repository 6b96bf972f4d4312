import copy

import pytest
import torch
from method_contexts import (
    Residual,
    build_context,
    build_digits_context,
    build_mlp,
    get_kept_units,
    get_trained_model,
    load_digit_batches,
)

import prunus
from prunus import PrunusError
from prunus.data.batch import Batch
from prunus.measure.latency import Profiler
from prunus.measure.size import compute_weight_bytes, count_parameters
from prunus.methods import Hotspot
from prunus.methods.hotspot import method as hotspot_method
from prunus.quantization.int8 import dequantize_model, find_quantized_layers
from prunus.search import channels
from prunus.transforms.importance import compute_magnitude_scores

TIMES = {"a": 9.0, "b": 7.0, "c": 5.0, "d": 3.0, "e": 2.0, "f": 1.0}
NORMS = {"a": 30.0, "b": 10.0, "c": 20.0, "d": 40.0, "e": 1.0, "f": 2.0}
FIRST_IS_SLOW = {"0": 3.0, "2": 2.0, "4": 1.0}


@pytest.mark.parametrize(
    ("criteria", "selected"),
    [
        ({}, "bc"),
        ({"time_above": 5, "l1_below": 31}, "ba"),
        ({"time_above": 2.5, "lightest": 3}, "bca"),
        ({"slowest": 5, "l1_below": 20}, "eb"),
        ({"slowest": 2, "lightest": 1}, "b"),
    ],
)
def test_module_selection_criteria(criteria, selected):
    assert Hotspot(**criteria).screen_modules(TIMES, NORMS) == tuple(selected)


def test_custom_importance_ranks_the_filters_of_selected_modules():
    context = build_digits_context(params=0.7, recover="none")
    pruned = Hotspot(
        times=FIRST_IS_SLOW, slowest=1, quantize=False, importance=compute_magnitude_scores
    ).compress_model(context)
    kept, dense = get_kept_units(pruned, 0), context.model
    assert kept == sorted(dense[0].weight.abs().sum(1).topk(len(kept)).indices.tolist())
    assert torch.equal(pruned.model[2].weight, dense[2].weight[:, kept])
    assert torch.equal(pruned.model[4].weight, dense[4].weight)
    assert 0.95 < context.limits.compute_excess(pruned.model) <= 1
    assert pruned.quantized_modules is None


def test_default_selection_ignores_the_scale_of_filters():
    model = copy.deepcopy(get_trained_model(build_mlp)[0])
    model[2].weight[:, :10] = 0  # these neurons are unused, but have the largest filters
    model[0].weight[:10] *= 100
    context = build_context(model, *load_digit_batches(), params=0.7, recover="none")
    pruned = Hotspot(times=FIRST_IS_SLOW, slowest=1, quantize=False).compress_model(context)
    assert min(get_kept_units(pruned, 0)) >= 10


def test_refit_and_training_leave_other_modules_unchanged():
    torch.manual_seed(0)
    trained = copy.deepcopy(get_trained_model(build_mlp)[0])
    model = torch.nn.Sequential(*trained[:3], torch.nn.BatchNorm1d(20), *trained[3:])
    context = build_context(model, *load_digit_batches(), params=0.6, steps=60)
    times = {"0": 3.0, "2": 2.0, "5": 1.0}
    pruned = Hotspot(times=times, slowest=1, quantize=False).compress_model(context)
    assert context.record.history[-1]["steps"] > 0
    assert not torch.equal(pruned.model[2].weight, model[2].weight[:, get_kept_units(pruned, 0)])
    torch.testing.assert_close(
        pruned.model[3:].state_dict(), model[3:].state_dict(), rtol=0, atol=0
    )
    assert pruned.model[3].track_running_stats


def test_refit_leaves_an_unselected_grouped_convolution_unchanged():
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        *(torch.nn.Linear(64, 40), torch.nn.ReLU(), torch.nn.Linear(40, 32)),
        *(torch.nn.Unflatten(1, (8, 4)), torch.nn.Conv1d(8, 4, 3, groups=2), torch.nn.Flatten()),
    )
    batches = [[Batch(b.args, size=b.size) for b in part] for part in load_digit_batches()]
    context = build_context(model, *batches, params=0.7, recover="refit")
    pruned = Hotspot(modules=["0"], quantize=False).compress_model(context)
    assert not torch.equal(pruned.model[2].weight, model[2].weight[:, get_kept_units(pruned, 0)])
    assert torch.equal(pruned.model[4].weight, model[4].weight)


def test_report_lists_time_norm_and_outcome_of_each_module():
    model = get_trained_model(build_mlp)[0]
    data = [(batch.args[0], batch.target) for batch in load_digit_batches()[0]]
    method = Hotspot(times=FIRST_IS_SLOW)
    report = prunus.compress(model, data, params=0.95, steps=0, method=method).report
    assert [(m.name, m.ms, m.outcome) for m in report.screened_modules] == [
        ("0", 3.0, "norm too large"),
        ("2", 2.0, "pruned, int8"),
        ("4", 1.0, "not slow"),
    ]
    assert report.screened_modules[0].l1_norm == pytest.approx(float(model[0].weight.abs().sum()))


class SequenceModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = torch.nn.LSTM(8, 8, batch_first=True)
        self.attention = torch.nn.MultiheadAttention(8, 2, batch_first=True)
        self.first, self.tied, self.head = (torch.nn.Linear(8, n) for n in (8, 8, 10))
        self.tied.weight = self.first.weight

    def forward(self, x):
        x = self.lstm(x.view(-1, 8, 8))[0]
        return self.head(self.tied(self.first(self.attention(x, x, x)[0].mean(1))))


def test_selected_layers_become_int8_or_are_named_in_a_note():
    context = build_context(SequenceModel(), *load_digit_batches(), task="classification")
    method = Hotspot(modules=["lstm", "attention", "first"], slowest=3, lightest=3, prune=False)
    model = method.compress_model(context).model
    assert find_quantized_layers(model) == ["lstm", "attention", "attention.out_proj"]
    assert context.record.notes[-1].endswith("an unselected module: first.")


def test_quantizing_alone_shrinks_only_the_chosen_modules():
    context = build_digits_context(size=9000)
    compressed = Hotspot(times=FIRST_IS_SLOW, slowest=1, prune=False).compress_model(context)
    model = compressed.model
    assert find_quantized_layers(model) == compressed.quantized_modules == ["0"]
    assert compute_weight_bytes(model) <= 9000 < compute_weight_bytes(context.model)
    assert context.evaluator.compute_score(model) >= context.evaluator.get_scorer().baseline - 1


def test_size_goal_counts_int8_savings_before_pruning():
    context = build_digits_context(size=6500, steps=20)
    model = Hotspot(times=FIRST_IS_SLOW, slowest=1).compress_model(context).model
    assert 0.9 < context.limits.compute_excess(model) <= 1
    assert count_parameters(model) > 0.6 * count_parameters(context.model)


@pytest.mark.parametrize(("params", "expected"), [(0.95, ["2"]), (0.3, ["0", "2", "4"])])
def test_default_criteria_are_relaxed_until_goal_is_met(params, expected):
    context = build_digits_context(params=params, steps=0)
    compressed = Hotspot(times=FIRST_IS_SLOW).compress_model(context)
    assert context.limits.compute_excess(compressed.model) <= 1
    assert compressed.quantized_modules == expected
    assert any("widened to pass 3" in note for note in context.record.notes) == (len(expected) == 3)


def test_explicit_original_precision_disables_quantization():
    context = build_digits_context(params=0.7, steps=0, precision="original")
    assert not find_quantized_layers(Hotspot(times=FIRST_IS_SLOW).compress_model(context).model)
    with pytest.raises(prunus.PrunusError, match="precision"):
        Hotspot(prune=False).compress_model(build_digits_context(size=9000, precision="original"))


def test_the_norm_can_be_a_mean():
    def select_lightest(l1):
        context = build_digits_context(max_drop=50)
        method = Hotspot(slowest=3, lightest=1, l1=l1, prune=False)
        return method.compress_model(context).quantized_modules

    context = build_digits_context(max_drop=1)
    for l1, reduce in (("sum", torch.sum), ("mean", torch.mean)):
        assert select_lightest(l1) == [
            min("024", key=lambda n: reduce(context.model[int(n)].weight.abs()))
        ]


@pytest.mark.parametrize("split", [{"depth": 1}, {"modules": ["stem", "bl*", "head"]}])
def test_modules_are_selected_by_depth_or_name_with_serving_profile(tmp_path, split):
    context = build_digits_context(Residual, max_drop=50)
    with Profiler(context.model) as profiler:
        context.splits.train[0].call_model(context.model)
    profiler.save(tmp_path / "profile.json")
    Hotspot(times=tmp_path / "profile.json", slowest=1, prune=False, **split).compress_model(
        context
    )
    slowest = max(["stem", "block", "head"], key=profiler.times.get)
    assert context.record.notes == [f"These modules passed both screens: {slowest}."]


def test_empty_selection_is_reported():
    context = build_digits_context(params=0.5)
    model = Hotspot(time_above=1e9).compress_model(context).model
    torch.testing.assert_close(model.state_dict(), context.model.state_dict())
    assert "No module passed" in context.record.notes[0]


def test_profile_of_another_model_is_rejected():
    with pytest.raises(PrunusError, match="no entry"):
        Hotspot(times=TIMES).compress_model(build_digits_context(params=0.5))


def test_alignment_never_prunes_group_below_floor(monkeypatch):
    monkeypatch.setattr(channels, "measure_speedup", lambda *_: 1.0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))
    context = build_context(model.eval(), *load_digit_batches(), speedup=2, recover="none")
    pruned = Hotspot(modules=["0"], quantize=False, floor=0.3).compress_model(context)
    assert pruned.model[0].out_features == 48


@pytest.mark.parametrize(
    ("int8_gain", "speedup", "expected_int8", "is_pruned"),
    [
        (0.3, 1.2, ["2"], False),
        (0.3, 1.7, ["0", "2", "4"], False),
        (0.3, 2.2, ["0", "2", "4"], True),
        (-0.1, 1.2, None, True),
    ],
)
def test_speedup_goal_uses_int8_before_pruning_and_only_if_it_is_faster(
    monkeypatch, int8_gain, speedup, expected_int8, is_pruned
):
    def simulate_speedup(context, compressed):
        pruned = dequantize_model(compressed.model)
        layer_count = len(compressed.quantized_modules or ())
        return (
            (1 + int8_gain * layer_count)
            * count_parameters(context.model)
            / count_parameters(pruned)
        )

    for module in (channels, hotspot_method):
        monkeypatch.setattr(module, "measure_speedup", simulate_speedup)
    context = build_digits_context(speedup=speedup, recover="none")
    compressed = Hotspot(times=FIRST_IS_SLOW).compress_model(context)
    assert compressed.quantized_modules == expected_int8
    assert bool(compressed.kept) == is_pruned
    assert simulate_speedup(context, compressed) >= speedup
