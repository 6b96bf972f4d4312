import copy
import inspect
import os
import re
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from pruning_helpers import assert_outputs_close
from reference import build_zeroed_reference
from topologies import CASES
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import prunus
from prunus.cli.demo import load_digit_splits
from prunus.config.compression import CompressionConfig
from prunus.config.goals import Goals
from prunus.errors import NearChanceWarning, PrunusWarning
from prunus.pipeline.context_factory import ContextFactory, create_context
from prunus.pipeline.inputs import prepare_inputs


def build_small_net():
    return nn.Sequential(
        nn.Conv2d(1, 32, 3, padding=1, bias=False),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.Conv2d(32, 48, 3, stride=2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(432, 64),
        nn.ReLU(),
        nn.Linear(64, 10),
    )


@pytest.fixture(scope="module")
def trained_case():
    torch.manual_seed(0)
    (train, val), model = load_digit_splits(), build_small_net()
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(5):
        for images, labels in DataLoader(train, 32, shuffle=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
    return model.eval(), train, val


def run_compress(trained_case, **options):
    model, train, val = trained_case
    return prunus.compress(model, train, **{"val": val, "recover": "refit"} | options)


@pytest.mark.parametrize("method", ["auto", "magnitude"])
@pytest.mark.parametrize(("goal", "fraction"), [("macs", 0.3), ("params", 0.3), ("size", 0.3)])
def test_goal_is_met_with_small_margin(trained_case, method, goal, fraction, tmp_path):
    full = sum(p.nbytes for p in trained_case[0].parameters())
    result = run_compress(
        trained_case, method=method, **{goal: fraction * full if goal == "size" else fraction}
    )
    result.save(tmp_path / "out")
    before, after = result.report.before, result.report.after
    reached = {
        "macs": after.macs / before.macs,
        "params": sum(p.nbytes for p in result.model.parameters()) / full,
        "size": (tmp_path / "out/model.safetensors").stat().st_size / full,
    }
    assert result.met and 0.85 * fraction < reached[goal] <= fraction
    assert after.score > before.score - 2


def test_goals_combine(trained_case):
    report = run_compress(trained_case, macs=0.5, params=0.2).report
    assert report.after.macs <= 0.5 * report.before.macs
    assert report.after.params <= 0.2 * report.before.params


@pytest.mark.filterwarnings("ignore::prunus.errors.PrunusWarning")
def test_label_free_refit_outperforms_pruning_without_recovery(trained_case):
    model, train, val = trained_case
    images = train.tensors[0]
    refit = prunus.compress(model, images, val=val, macs=0.08, recover="refit").report
    unrefitted = prunus.compress(
        model, images, val=val, macs=0.08, recover="none", method="magnitude"
    )
    assert refit.after.score > refit.before.score - 5
    assert refit.after.score > unrefitted.report.after.score + 20


def test_input_model_and_random_state_are_unmodified(trained_case):
    model = copy.deepcopy(trained_case[0]).train()
    weights, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    result = prunus.compress(model, trained_case[1], macs=0.5, steps=5)
    assert model.training and torch.equal(state, torch.get_rng_state())
    with torch.no_grad():
        for parameter in result.model.parameters():
            parameter.zero_()
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in result.model.modules())


def test_the_same_seed_gives_the_same_model(trained_case):
    first, second = (
        run_compress(trained_case, macs=0.4, recover="distill", steps=6, seed=seed)
        for seed in (3, np.int64(3))
    )
    torch.testing.assert_close(first.model.state_dict(), second.model.state_dict(), rtol=0, atol=0)


def test_result_reloads_in_another_process_then_trains_and_compresses_again(trained_case, tmp_path):
    _, train, val = trained_case
    result = run_compress(trained_case, macs=0.5)
    result.save(tmp_path / "out")
    torch.save((val[:8][0], result.model(val[:8][0]).detach()), tmp_path / "io.pt")
    program = f"""
import sys, torch, prunus
sys.path[:0] = {sys.path!r}
from test_api import build_small_net
x, y = torch.load("io.pt")
assert torch.equal(prunus.load("out", model=build_small_net())(x), y)
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)

    loaded = prunus.load(tmp_path / "out", model=build_small_net())
    repeated = prunus.compress(loaded, train, val=val, macs=0.5, recover="finetune", steps=8)
    repeated.save(tmp_path / "again")
    assert repeated.report.after.macs <= 0.25 * result.report.before.macs
    assert_outputs_close(
        prunus.load(tmp_path / "again", model=build_small_net()), repeated.model, val[:8][:1]
    )


@pytest.mark.filterwarnings("ignore::prunus.errors.PrunusWarning")
@pytest.mark.parametrize("name", CASES)
def test_every_topology_is_compressed_refitted_and_reloaded(name, tmp_path):
    model, inputs = CASES[name]()
    torch.manual_seed(0)

    def make_random_like(x):
        shape = (32, *x.shape[1:])
        return torch.randn(shape) if x.is_floating_point() else torch.randint(10, shape)

    data = [(tuple(map(make_random_like, inputs)), None) for _ in range(6)]
    options = {"macs": 0.6, "task": "outputs"}
    unrefitted = prunus.compress(model, data, recover="none", **options)
    assert unrefitted.report.goals[0].met
    assert_outputs_close(
        unrefitted.model, build_zeroed_reference(model, unrefitted.model, unrefitted.kept), inputs
    )

    refit = prunus.compress(model, data, recover="refit", **options)
    assert refit.report.after.score <= unrefitted.report.after.score * 1.02
    refit.save(tmp_path / "out")
    assert_outputs_close(prunus.load(tmp_path / "out", model=CASES[name]()[0]), refit.model, inputs)


def test_unreachable_goal_is_reported_as_unmet(trained_case):
    with pytest.warns(PrunusWarning, match=r"macs should be at most 10\.0%.*`keep` names"):
        result = run_compress(trained_case, macs=0.1, keep=["0", "3"])
    assert not result.met and "can remove no more" in str(result)


def test_a_collapsed_model_is_not_met(trained_case):
    with pytest.warns(PrunusWarning, match="collapsed"):
        result = run_compress(trained_case, macs=0.02, method="magnitude", recover="none")
    assert result.report.goals[0].met and not result.met


@pytest.fixture
def contexts(monkeypatch):
    """Return the list of the contexts that jobs create."""
    created, create_context = [], ContextFactory.create_context
    monkeypatch.setattr(
        ContextFactory,
        "create_context",
        lambda *args: created.append(create_context(*args)) or created[-1],
    )
    return created


def test_max_drop_overrides_another_goal(trained_case, contexts):
    with pytest.warns(PrunusWarning, match="macs should.*exceeded max_drop"):
        result = run_compress(trained_case, macs=0.01, max_drop=2)
    holdout = [(batch.args[0], batch.target) for batch in contexts[0].splits.selection.batches]
    before, after = (prunus.evaluate(m, holdout)["score"] for m in (trained_case[0], result.model))
    assert before - after <= 2
    assert 0.01 < result.report.after.macs / result.report.before.macs < 0.6


def test_without_val_the_reported_samples_neither_train_nor_select(trained_case):
    inputs = prepare_inputs(
        *trained_case[:2], CompressionConfig(Goals(max_drop=3)), is_one_shot=True
    )
    splits = create_context(inputs).splits
    train, selection, scored_samples = (
        {image.numpy().tobytes() for batch in batches for image in batch.args[0]}
        for batches in (splits.train, splits.selection.batches, inputs.scored_batches)
    )
    assert not (train & selection or train & scored_samples or selection & scored_samples)
    assert len(train | selection | scored_samples) == len(trained_case[1])


def test_max_drop_alone_searches_for_a_smaller_model(trained_case):
    result = run_compress(trained_case, max_drop=3)
    report = result.report
    assert len(report.history) > 2 and report.after.macs < 0.3 * report.before.macs
    assert result.met and report.before.score - report.after.score <= 3


def test_an_overrun_of_the_time_budget_is_reported(trained_case):
    notes = run_compress(trained_case, macs=0.5, time_budget=1e-6).report.notes
    assert any("over its time_budget" in note for note in notes)


def test_the_docstring_of_compress_documents_every_argument():
    documented = re.findall(r"^ +(\w+): ", prunus.compress.__doc__, re.MULTILINE)
    assert documented[:-1] == list(inspect.signature(prunus.compress).parameters)


def test_wrong_labels_emit_warning(trained_case):
    model, train, val = trained_case
    wrong = TensorDataset(val.tensors[0], (val.tensors[1] + 1) % 10)
    with warnings.catch_warnings(action="error"), pytest.raises(NearChanceWarning, match="labels"):
        prunus.compress(model, train, val=wrong, macs=0.5)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"macs": None}, "Give a goal"),
        ({"macs": 50}, "macs is the fraction to keep"),
        ({"macs": float("nan")}, "macs is the fraction to keep"),
        ({"speedup": 0.5}, "speedup=0.5.*greater than or equal to 1"),
        ({"size": "ten"}, "size.*positive amount"),
        ({"size": 0.5}, "size=0.5.*use params"),
        ({"size": "0.5"}, "size"),
        ({"seed": None}, "seed"),
        ({"seed": 2**64}, "seed"),
        ({"steps": True}, "steps"),
        ({"pattern": "4:2"}, "N:M"),
        ({"time_budget": "soon"}, "time_budget"),
        ({"method": "best"}, "method must be one of"),
        ({"recover": "heal"}, "recover='heal'.*'distill'"),
        ({"keep": ["haed"]}, "matches no module"),
        ({"data": []}, "empty"),
        ({"data": torch.randn(40, 3, 8, 8)}, "channels"),
        ({"data": torch.full((40, 1, 8, 8), torch.nan)}, "NaN"),
        ({"model": "resnet"}, "torch.nn.Module"),
    ],
)
def test_bad_input_names_its_cause(trained_case, options, cause):
    with pytest.raises(prunus.PrunusError, match=cause):
        prunus.compress(
            **{"model": trained_case[0], "data": trained_case[1], "macs": 0.5} | options
        )


def test_single_nan_sample_raises_error(trained_case):
    images = trained_case[1].tensors[0][:600].clone()
    images[300] = torch.nan
    for seed in range(3):
        try:
            result = prunus.compress(trained_case[0], images, macs=0.5, recover="refit", seed=seed)
        except prunus.PrunusError as error:
            assert "NaN" in str(error)
        else:
            pytest.fail(f"the NaN row went unnoticed: {result}")


def test_error_identifies_later_batch_that_model_rejects():
    model = nn.Sequential(nn.Embedding(9, 16), nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 3))
    data = torch.randint(9, (600, 5), generator=torch.Generator().manual_seed(0))
    data[100:500:100, 0] = 77
    with pytest.raises(prunus.PrunusError, match=r"rejected a batch.*index out of range"):
        prunus.compress(model, data, macs=0.5, recover="refit")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_result_keeps_model_dtype(trained_case, dtype):
    model, train, val = trained_case
    with torch.inference_mode():
        result = prunus.compress(
            copy_with_dtype(model, dtype), train, val=val, macs=0.5, steps=3, samples=600
        )
    assert result.met and {p.dtype for p in result.model.parameters()} == {dtype}


def copy_with_dtype(model, dtype):
    with torch.inference_mode(False):
        return copy.deepcopy(model).to(dtype)


def test_inspect_and_evaluate(trained_case):
    model, train, val = trained_case
    actual = prunus.inspect(model, train).to_dict()
    assert [(w["name"], w["units"]) for w in actual["widths"]] == [("0", 32), ("3", 48), ("6", 64)]
    assert actual["macs"] == 64 * 9 * 32 + 9 * 9 * 32 * 48 + 432 * 64 + 640
    is_correct = model(val.tensors[0]).argmax(1) == val.tensors[1]
    assert prunus.evaluate(model, val)["score"] == pytest.approx(
        100 * is_correct.float().mean().item()
    )


@pytest.mark.parametrize("goal", [{"sparsity": 0.8}, {"pattern": "2:4"}])
def test_a_parametrized_weight_that_stays_dense_misses_the_goal(goal):
    torch.manual_seed(0)
    normalized = nn.utils.parametrizations.weight_norm(nn.Linear(16, 16))
    model, data = nn.Sequential(normalized, nn.Linear(16, 16)), torch.randn(64, 16)
    with pytest.warns(PrunusWarning, match=r"0\.weight stay dense"):
        report = prunus.compress(model, data, recover="refit", **goal).report
    assert not report.goals[0].met and report.after.sparsity < 0.41
    assert prunus.compress(model, data, recover="refit", sparsity=0.1).report.goals[0].met


def test_resuming_detects_a_learning_rate_from_the_environment(trained_case, monkeypatch, tmp_path):
    def train_with_learning_rate(learning_rate):
        monkeypatch.setenv("LEARNING_RATE", learning_rate)
        options = {"macs": 0.1, "recover": "finetune", "steps": 10, "samples": 320}
        return run_compress(trained_case, optimizer=create_optimizer, workdir=tmp_path, **options)

    def create_optimizer(parameters):
        return torch.optim.SGD(parameters, lr=float(os.environ["LEARNING_RATE"]))

    train_with_learning_rate("0.01")
    with pytest.warns(PrunusWarning, match="Restarting.*differs in its optimizer"):
        train_with_learning_rate("0.02")
