"""Latency goals. Every timing that an assertion depends on is simulated."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from method_contexts import (
    build_context,
    build_digits_context,
    build_mlp,
    get_trained_model,
    load_digit_batches,
)
from topologies import CASES
from torch import nn

import prunus
from prunus.allocation.latency_model import LatencyModel
from prunus.context import deployer
from prunus.data.batch import Batch
from prunus.measure.size import count_parameters
from prunus.methods import Auto
from prunus.runtimes.interface import Geometry
from prunus.runtimes.latency_table import LatencyTable
from prunus.runtimes.probes import ProbeBuilder
from prunus.search import speed
from prunus.search.bracket import Bracket
from prunus.structure.analysis import analyze_model


def build_bench(runtime="torch", int8=False, threads=1):
    return ProbeBuilder(runtime, int8, threads, torch.device("cpu"), torch.float32)


def simulate_layer_latency(inputs, outputs):
    """Return the latency of a kernel that computes 32 outputs at a time."""
    return 0.01 + 1e-5 * inputs * 32 * math.ceil(outputs / 32)


class FakeLatencyTable:
    bench = build_bench()

    def __init__(self, *_):
        pass

    def measure_layer(self, geometry, widths):
        return [simulate_layer_latency(inputs, outputs) for inputs, outputs, _ in widths]

    def measure_pointwise(self, sizes):
        return [1e-9 for _ in sizes]


def simulate_model_latency(model):
    return sum(
        simulate_layer_latency(m.in_features, m.out_features)
        for m in model
        if isinstance(m, nn.Linear)
    )


def build_wide_mlp():
    torch.manual_seed(0)
    layers = [nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 384), nn.ReLU(), nn.Linear(384, 10)]
    return nn.Sequential(*layers).eval()


def test_latency_model_finds_size_multiples_and_predicts_aligned_latency():
    batch = Batch((torch.randn(1, 64),))
    structure = analyze_model(build_wide_mlp(), [batch], batch)
    budget = LatencyModel(structure, FakeLatencyTable()).build_budget(structure)
    assert budget.limit == pytest.approx(simulate_model_latency(build_wide_mlp()), rel=0.03)
    assert budget.multiples == [32, 32]
    expected = (
        simulate_layer_latency(64, 160)
        + simulate_layer_latency(160, 96)
        + simulate_layer_latency(96, 10)
    )
    assert budget.cost.compute_terms(np.array([160, 96])).sum() == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize("name", CASES)
def test_predicted_latency_decreases_with_group_sizes(name):
    model, inputs = CASES[name]()
    batch = Batch(tuple(inputs), size=len(inputs[0]))
    structure = analyze_model(model.eval(), [batch], batch)
    budget = LatencyModel(structure, LatencyTable(build_bench())).build_budget(structure)
    half_sizes = (np.array(structure.units.sizes) + 1) // 2
    assert 0 < budget.fixed_cost <= budget.cost.compute_terms(half_sizes).sum() < budget.limit


@pytest.mark.parametrize("overhead", [0.0, 0.6])
@pytest.mark.parametrize("target", [1.3, 2, 3])
def test_speedup_goal_yields_aligned_sizes_and_uses_end_to_end_latency(
    monkeypatch, target, overhead
):
    def simulate_speedup(_, compressed):
        return (simulate_model_latency(build_wide_mlp()) + overhead) / (
            simulate_model_latency(compressed.model) + overhead
        )

    monkeypatch.setattr(speed, "LatencyTable", FakeLatencyTable)
    monkeypatch.setattr(speed, "measure_speedup", simulate_speedup)
    compressed = Auto().compress_model(
        build_context(build_wide_mlp(), *load_digit_batches(), speedup=target, recover="none")
    )
    model = compressed.model
    assert target <= simulate_speedup(None, compressed) <= 1.2 * target
    assert model[0].out_features % 32 == model[2].out_features % 32 == 0


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("runtime", ["torch", "onnxruntime", "openvino"])
def test_latency_table_measures_every_layer_type(runtime, int8):
    table = LatencyTable(build_bench(runtime, int8))
    image = Geometry((1, 9, 9), (3, 3), (2, 2), (1, 1), (1, 1))
    audio = Geometry((2, 40), (5,), (1,), (0,), (2,))
    latencies = [
        table.measure_layer(Geometry((3,)), [(8, 16, 1)]),
        table.measure_layer(image, [(8, 16, 1), (8, 8, 8)]),
        table.measure_layer(audio, [(4, 6, 2)]),
        table.measure_pointwise([64]),
    ]
    assert list(map(len, latencies)) == [1, 2, 1, 1] and all(
        min(values) > 0 for values in latencies
    )


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.floats(0.05, 0.95), st.floats(1.5, 6))
def test_bracket_converges_to_highest_passing_level(limit, power):
    bracket, level = Bracket(), 0.15
    for _ in range(8):
        bracket.add_trial(level, (level / limit) ** power)
        if (level := bracket.propose_level()) is None:
            break
    assert 0.75 * limit <= bracket.passed[0] <= limit


def test_training_allows_more_pruning_and_selections_compose(monkeypatch):
    monkeypatch.setattr(speed, "LatencyTable", FakeLatencyTable)
    contexts = [
        build_digits_context(max_drop=3, recover=recover, steps=400) for recover in ("none", None)
    ]
    untrained, pruned = (Auto().compress_model(context) for context in contexts)
    assert count_parameters(pruned.model) < count_parameters(untrained.model)
    assert (
        contexts[1].evaluator.compute_score(pruned.model)
        >= contexts[1].evaluator.get_scorer().baseline - 3
    )
    for name, axes in pruned.kept.items():
        shape = pruned.model.get_parameter(name).shape
        assert all(len(set(kept)) == shape[axis] for axis, kept in axes.items())


@pytest.mark.parametrize("runtime", ["torch", "onnxruntime"])
def test_pruned_model_slower_than_original_is_not_deployed(monkeypatch, runtime):
    monkeypatch.setattr(deployer, "find_fastest", lambda *_: 1)
    model, data = (
        get_trained_model(build_mlp)[0],
        [(b.args[0], b.target) for b in load_digit_batches()[0]],
    )
    result = prunus.compress(model, data, max_drop=20, recover="none", runtime=runtime)
    assert count_parameters(result.model) == count_parameters(model) and not result.kept
    assert "ran faster" in str(result.report.notes)
    assert result.model[0].weight.data_ptr() != model[0].weight.data_ptr()


def test_an_expired_time_budget_ends_the_speedup_search(monkeypatch):
    trials = []
    monkeypatch.setattr(speed, "LatencyTable", FakeLatencyTable)
    monkeypatch.setattr(speed, "measure_speedup", lambda _, trial: trials.append(trial) or 1.0)
    context = build_context(
        build_wide_mlp(),
        *load_digit_batches(),
        speedup=1.1,
        recover="none",
        steps=None,
        time_budget=1e-9,
    )
    Auto().compress_model(context)
    assert len(trials) == 1 and "time_budget" in context.record.obstacle
