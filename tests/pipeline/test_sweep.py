import json

import pytest
import torch
from method_contexts import build_mlp, get_trained_model, load_digit_batches

import prunus
from prunus.pipeline import runner
from prunus.transforms import pruner


def get_digit_inputs():
    train, val = ([(b.args[0], b.target) for b in split] for split in load_digit_batches())
    return get_trained_model(build_mlp)[0], train, val


def count_calls(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *a, **k: calls.append(a) or function(*a, **k))
    return calls


@pytest.fixture(scope="module")
def sweep():
    model, train, val = get_digit_inputs()
    with pytest.MonkeyPatch.context() as patch:
        names = ((pruner, "analyze_structure"), (pruner, "collect_statistics"), (runner, "Scorer"))
        calls = [count_calls(patch, *name) for name in names]
        results = prunus.sweep_tradeoff(model, train, val=val, macs=[0.5, 0.3, 0.7], steps=20)
    assert list(map(len, calls)) == [1, 1, 1]
    return results


def test_results_meet_their_values_in_the_given_order(sweep):
    for value, result in zip([0.5, 0.3, 0.7], sweep, strict=True):
        assert result.met
        assert value - 0.1 < result.report.after.macs / result.report.before.macs <= value
    assert sweep.reference.report.precision == "int8"
    assert sweep.reference.report.after.macs == sweep[0].report.before.macs


def test_most_compressed_point_equals_its_own_job_and_the_others_train_less(sweep):
    model, train, val = get_digit_inputs()
    expected = prunus.compress(model, train, val=val, macs=0.3, steps=20)
    torch.testing.assert_close(sweep[1].model.state_dict(), expected.model.state_dict())
    step_counts = [result.report.history[-1].steps for result in sweep]
    assert step_counts[2] < step_counts[0] < step_counts[1]
    assert sum(step_counts) <= 0.6 * 3 * step_counts[1]


def test_saved_points_load_and_other_directories_are_not_replaced(sweep, tmp_path):
    sweep.save(tmp_path / "out")
    page = (tmp_path / "out/report.html").read_text()
    for name, result in [("macs-0.5", sweep[0]), ("macs-0.3", sweep[1]), ("int8", sweep.reference)]:
        loaded = prunus.load(tmp_path / "out" / name, build_mlp())
        assert prunus.evaluate(loaded, get_digit_inputs()[2])["score"] == result.report.after.score
        assert f"{name}/report.html" in page
    assert json.loads((tmp_path / "out/sweep.json").read_text())["goal"] == "macs"
    with pytest.raises(prunus.PrunusError, match="overwrite=True"):
        sweep.save(tmp_path / "out")
    with pytest.raises(prunus.PrunusError, match="not a prunus sweep"):
        sweep.save(tmp_path / "out/macs-0.5", overwrite=True)
    sweep.save(tmp_path / "out", overwrite=True)


@pytest.mark.parametrize(
    "goals",
    [
        {"speedup": [1.2, 1.6]},
        {"size": ["10kB", "7kB"]},
        {"max_drop": [3.0, 12.0]},
        {"sparsity": (0.4, 0.6), "params": 0.8},
    ],
    ids=lambda goals: next(iter(goals)),
)
def test_other_goals_can_be_swept(goals):
    model, train, val = get_digit_inputs()
    results = prunus.sweep_tradeoff(model, train[:8], val=val, recover="refit", **goals)
    assert results.met
    first, second = (result.report.after for result in results)
    assert second.params * (1 - second.sparsity) < first.params * (1 - first.sparsity)


@pytest.mark.parametrize(
    ("goals", "message"),
    [
        ({"macs": 0.5}, "exactly one goal"),
        ({"macs": []}, "exactly one goal"),
        ({"macs": [0.5], "params": [0.5]}, "exactly one goal"),
        ({"macs": [0.5, 0.5]}, "distinct"),
        ({"macs": [0.5, 2]}, "Invalid macs=2"),
    ],
)
def test_invalid_values_are_rejected_before_the_data_is_read(goals, message):
    with pytest.raises(prunus.PrunusError, match=message):
        prunus.sweep_tradeoff(build_mlp(), None, **goals)


def test_a_repeated_sweep_replays_its_workdir(tmp_path, monkeypatch):
    model, train, val = get_digit_inputs()
    options = {"val": val, "macs": [0.7, 0.5], "steps": 4, "workdir": tmp_path}
    expected = prunus.sweep_tradeoff(model, train[:4], **options)
    calls = count_calls(monkeypatch, pruner, "collect_statistics")
    actual = prunus.sweep_tradeoff(model, train[:4], **options)
    assert not calls
    torch.testing.assert_close(actual[0].model.state_dict(), expected[0].model.state_dict())
