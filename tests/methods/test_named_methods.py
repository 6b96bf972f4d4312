"""Behavior common to the five named methods."""

import copy
import json
from unittest.mock import Mock

import pytest
import torch
from method_contexts import (
    Attention,
    Residual,
    build_digits_context,
    build_mlp,
    get_trained_model,
    load_digit_batches,
)

import prunus
from prunus import PrunusError
from prunus.cli.recipe import build_method_settings
from prunus.config.goals import Goals
from prunus.measure.size import (
    compute_sparsity,
    compute_weight_bytes,
    count_parameters,
    find_prunable_weights,
)
from prunus.methods import METHODS, ExactL0, FilterRank, Hotspot, Rewind, Saliency
from prunus.methods.registry import resolve_method
from prunus.search import channels, speed
from prunus.transforms import structured

CHANNEL_METHODS = [Saliency(), FilterRank(), ExactL0(), Hotspot(quantize=False)]


def get_method_name(value):
    return getattr(value, "__name__", type(value).__name__)


def build_weight_method(method):
    return (
        Rewind(initial=get_trained_model(build_mlp)[1], guide_steps=40, target=91)
        if method == "rewind"
        else METHODS[method]()
    )


@pytest.mark.parametrize("build", [Residual, Attention])
@pytest.mark.parametrize("method", CHANNEL_METHODS, ids=get_method_name)
def test_channels_are_pruned_through_residuals_and_attention_without_labels(method, build):
    context = build_digits_context(build, labels=False, macs=0.6, steps=120)
    before = copy.deepcopy(context.model.state_dict())
    model = method.compress_model(context).model
    assert context.limits.compute_excess(model) <= 1
    assert count_parameters(model) < count_parameters(context.model)
    assert context.evaluator.compute_score(model) > 85
    assert sum(entry["steps"] for entry in context.record.history) <= 120
    assert context.record.history[-1]["params"] == count_parameters(model)
    torch.testing.assert_close(context.model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("method", ["saliency", "rewind", "exact-l0"])
def test_pruned_weights_are_reproducible_exact_zeros_without_masks_or_hooks(method):
    context, repeated = (build_digits_context(sparsity=0.8, steps=500) for _ in range(2))
    model, second = (
        build_weight_method(method).compress_model(each).model for each in (context, repeated)
    )
    assert 0.8 <= compute_sparsity(model) < 0.81
    assert context.evaluator.compute_score(model) > context.evaluator.get_scorer().baseline - 4
    assert model.state_dict().keys() == context.model.state_dict().keys()
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    assert not any(p.requires_grad or p.grad is not None for p in model.parameters())
    assert compute_weight_bytes(model) < 0.35 * compute_weight_bytes(context.model)
    assert sum(entry["steps"] for entry in context.record.history) <= 500
    torch.testing.assert_close(model.state_dict(), second.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("method", CHANNEL_METHODS, ids=get_method_name)
def test_max_drop_overrides_another_goal(method):
    context = build_digits_context(params=0.02, max_drop=4, steps=100)
    model = method.compress_model(context).model
    assert context.evaluator.compute_score(model) >= context.evaluator.get_scorer().baseline - 4
    assert context.limits.compute_excess(model) > 1


@pytest.mark.parametrize("method", CHANNEL_METHODS, ids=get_method_name)
def test_max_drop_alone_yields_smaller_model(method):
    context = build_digits_context(max_drop=8, steps=300)
    model = method.compress_model(context).model
    assert context.evaluator.compute_score(model) >= context.evaluator.get_scorer().baseline - 8
    assert count_parameters(model) < count_parameters(context.model)


@pytest.mark.parametrize("method", CHANNEL_METHODS, ids=get_method_name)
def test_speedup_goal_uses_measured_latency(monkeypatch, method):
    def score_by_magnitude(_, compressed):
        return (
            count_parameters(get_trained_model(build_mlp)[0]) / count_parameters(compressed.model)
        ) ** 0.7

    for module in (channels, speed):
        monkeypatch.setattr(module, "measure_speedup", score_by_magnitude)
    assert (
        1.5
        <= score_by_magnitude(
            None, method.compress_model(build_digits_context(speedup=1.5, steps=20))
        )
        < 2
    )


@pytest.mark.parametrize("method", [Saliency(), ExactL0()], ids=get_method_name)
def test_channels_and_weights_combine(method):
    context = build_digits_context(params=0.7, sparsity=0.5, steps=60)
    model = method.compress_model(context).model
    assert context.limits.compute_excess(model) <= 1
    assert compute_sparsity(model) >= 0.5


@pytest.mark.parametrize("method", [*CHANNEL_METHODS, Saliency(ratio=0.01)], ids=get_method_name)
def test_the_goal_is_met_even_with_no_time_left(method):
    context = build_digits_context(params=0.5, steps=None, time_budget=1e-9)
    assert context.limits.compute_excess(method.compress_model(context).model) <= 1
    assert len(context.record.history) <= 2


@pytest.mark.parametrize("method", ["saliency", "rewind", "exact-l0"])
def test_custom_optimizer_and_loss_are_used(method):
    used = set()

    def build_optimizer(parameters):
        used.add("optimizer")
        return torch.optim.SGD(parameters, lr=0.05, momentum=0.9)

    def compute_loss(output, target):
        used.add("loss")
        return torch.nn.functional.cross_entropy(output, target)

    build_weight_method(method).compress_model(
        build_digits_context(sparsity=0.3, steps=60, optimizer=build_optimizer, loss=compute_loss)
    )
    assert used == {"optimizer", "loss"}


@pytest.mark.parametrize("method", ["saliency", "rewind", "exact-l0"])
def test_kept_modules_stay_dense(method):
    context = build_digits_context(sparsity=0.5, steps=200, keep=("4",))
    weights = find_prunable_weights(build_weight_method(method).compress_model(context).model)
    assert weights["4.weight"].all()
    assert not weights["0.weight"].all()


@pytest.mark.parametrize(
    ("method", "goal", "named"),
    [
        (Saliency(), {"pattern": "2:4"}, "auto"),
        (ExactL0(), {"pattern": "2:4"}, "auto"),
        (FilterRank(), {"sparsity": 0.5}, "exact-l0"),
        (Hotspot(), {"sparsity": 0.5}, "exact-l0"),
        (Hotspot(prune=False), {"macs": 0.5}, "saliency"),
        (Rewind(), {"macs": 0.5}, "saliency"),
        (Rewind(), {"max_drop": 1}, "saliency"),
    ],
)
def test_unsupported_goal_error_names_supporting_method(method, goal, named):
    with pytest.raises(PrunusError, match=f'method="{named}"'):
        prunus.compress(
            get_trained_model(build_mlp)[0],
            load_digit_batches()[0][0].args[0],
            method=method,
            **goal,
        )


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        (Saliency, {"ratio": 0}),
        (Saliency, {"rounds": 1.5}),
        (Saliency, {"per_layer": {"*": 1.5}}),
        (Saliency, {"per_layer": 0.5}),
        (FilterRank, {"on_miss": "never"}),
        (ExactL0, {"penalty": float("nan")}),
        (Rewind, {"guide": "both"}),
        (Rewind, {"k": "2"}),
        (Hotspot, {"slowest": 2, "time_above": 1.0}),
        (Hotspot, {"prune": False, "quantize": False}),
    ],
)
def test_invalid_setting_error_names_the_setting(method, settings):
    with pytest.raises(PrunusError, match=next(iter(settings))):
        method(**settings)


@pytest.mark.parametrize(
    "method", [Saliency(rounds=2), ExactL0(penalty=1e-4), Hotspot(prune=False)]
)
def test_settings_that_define_the_job_need_no_goal(method):
    assert resolve_method(method, Goals()) is method


@pytest.mark.parametrize("name", METHODS)
def test_default_settings_need_a_goal_or_quantization(name):
    with pytest.raises(PrunusError, match="Give a goal"):
        resolve_method(name, Goals())
    assert resolve_method(name, Goals(), quantizes=True) == METHODS[name]()


@pytest.mark.parametrize("name", ["saliency", "hotspot", "rewind", "filter-rank", "exact-l0"])
def test_quantization_without_a_goal_prunes_nothing(name):
    context = build_digits_context(precision="int8")
    model = METHODS[name]().compress_model(context).model
    assert count_parameters(model) == count_parameters(context.model)
    assert not any(entry["steps"] for entry in context.record.history)


@pytest.mark.parametrize("method", CHANNEL_METHODS, ids=get_method_name)
def test_model_is_analyzed_once(monkeypatch, method):
    analyze_model = Mock(wraps=structured.analyze_model)
    monkeypatch.setattr(structured, "analyze_model", analyze_model)
    context = build_digits_context(params=0.4, steps=0)
    assert context.limits.compute_excess(method.compress_model(context).model) <= 1
    assert analyze_model.call_count == 1


def test_finetuning_without_labels_is_rejected():
    with pytest.raises(PrunusError, match="labels"):
        Saliency().compress_model(build_digits_context(labels=False, macs=0.5, recover="finetune"))


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        (
            'method = "saliency"\nper_layer = {a = 3, "b*" = 0.5}',
            Saliency(per_layer={"a": 3, "b*": 0.5}),
        ),
        ('method = "hotspot"\nmodules = ["a"]\nslowest = 2', Hotspot(modules=["a"], slowest=2)),
        (
            'method = "rewind"\ninitial = "w.pt"\nthreshold = 0.1',
            Rewind(initial="w.pt", threshold=0.1),
        ),
        ('method = "filter-rank"\nupdate_data = "resample"', FilterRank(update_data="resample")),
        ('method = "exact-l0"\npenalty = 1e-5', ExactL0(penalty=1e-5)),
    ],
)
def test_settings_come_from_a_recipe(tmp_path, recipe, expected):
    (tmp_path / "recipe.toml").write_text(recipe)
    assert build_method_settings(None, str(tmp_path / "recipe.toml"), []) == expected


@pytest.mark.parametrize(
    ("method", "goal"), [("exact-l0", {"sparsity": 0.8}), ("hotspot", {"params": 0.6})]
)
def test_a_result_is_saved_and_loaded_with_its_rounds(tmp_path, method, goal):
    data = [(batch.args[0], batch.target) for batch in load_digit_batches()[0]]
    result = prunus.compress(
        get_trained_model(build_mlp)[0], data, method=method, steps=200, **goal
    )
    result.save(tmp_path / "out")
    assert result.met
    history = json.loads((tmp_path / "out" / "report.json").read_text())["history"]
    assert sum(entry["steps"] for entry in history) <= 200
    assert history[-1]["score"] > 90
    loaded = prunus.load(tmp_path / "out", model=build_mlp())
    assert torch.equal(loaded(data[0][0]), result.model(data[0][0]))
