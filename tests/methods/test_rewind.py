from dataclasses import replace

import pytest
import torch
from method_contexts import (
    build_context,
    build_digits_context,
    build_mlp,
    get_trained_model,
    load_digit_batches,
)
from safetensors.torch import save_file
from torch import nn

from prunus import PrunusError
from prunus.measure.size import compute_sparsity, find_prunable_weights
from prunus.methods import Rewind
from prunus.methods.rewind.accuracy_gate import AccuracyGate
from prunus.methods.rewind.guide import GradientGuide
from prunus.methods.rewind.initial_weights import load_initial_weights
from prunus.methods.rewind.method import compute_importance


def run_rewind(**settings):
    return Rewind(**{"initial": get_trained_model(build_mlp)[1], "guide_steps": 80} | settings)


def build_guide(kind, rho, k):
    """θj = (3, −1, 9) and θ0 = (1, 5, 2) with the last masked, so D = (2, −6, 0)."""
    model = nn.Linear(3, 1, bias=False).requires_grad_(False)
    model.weight.data = torch.tensor([[3.0, -1.0, 9.0]])
    start, mask = torch.tensor([[1.0, 5.0, 2.0]]), torch.tensor([[True, True, False]])
    return model.weight[0], GradientGuide(model, {"weight": start}, {"weight": mask}, kind, rho, k)


def test_additive_guide_matches_closed_form():
    weight, guide = build_guide("additive", rho=0.5, k=2)
    assert weight.tolist() == [1, 5, 0]
    guide.apply_step(1 / 2)
    assert weight.tolist() == [1 + 0.375 * 2, 5 - 0.375 * 6, 0]
    guide.apply_step(2 / 2)
    assert weight.tolist() == [2, 2, 0]


def test_multiplicative_guide_matches_closed_form():
    weight, guide = build_guide("multiplicative", rho=4, k=2)
    weight[:2] -= 0.25
    guide.apply_step(1 / 2)  # G = 1 + 4 (2, 6) / 4
    assert weight.tolist() == [1 - 0.25 * 3, 5 - 0.25 * 7, 0]
    weight[:2] += 1
    guide.apply_step(2 / 2)  # G = 1 + (2, 6) / 4
    assert weight.tolist() == [0.25 + 1.5, 3.25 + 2.5, 0]


@pytest.mark.parametrize("kind", ["additive", "multiplicative"])
def test_zero_rho_equals_unguided_rewinding(kind):
    weight, guide = build_guide(kind, rho=0, k=None)
    weight[0] += 1
    guide.apply_step(0.5)
    assert weight.tolist() == [2, 5, 0]


def test_importance_matches_closed_form():
    actual = compute_importance(
        torch.tensor([3.0, -1.0]), torch.tensor([1.0, 5.0]), mu=2, sigma=0.5
    )
    assert actual.tolist() == [7, 5]


def test_guide_reaches_target_in_fewer_steps_than_unguided_rewinding():
    def count_steps(**settings):
        def build_optimizer(parameters):
            return torch.optim.SGD(parameters, lr=0.1, momentum=0.9)

        context = build_digits_context(
            sparsity=0.3, steps=3000, recover="none", optimizer=build_optimizer
        )
        assert (
            compute_sparsity(run_rewind(target=90, **settings).compress_model(context).model) >= 0.3
        )
        assert [round(entry["sparsity"], 2) for entry in context.record.history] == [0, 0.2, 0.3]
        assert all(entry["score"] >= 90 for entry in context.record.history)
        return sum(entry["steps"] for entry in context.record.history)

    assert count_steps() < count_steps(rho=0) / 2


def test_the_multiplicative_guide_reaches_the_goal():
    context = build_digits_context(sparsity=0.2, steps=800)
    assert (
        compute_sparsity(
            run_rewind(guide="multiplicative", target=90).compress_model(context).model
        )
        >= 0.2
    )
    assert all(entry["score"] >= 90 for entry in context.record.history)


@pytest.mark.parametrize("compare", ["importance", "weight"])
def test_scalar_threshold_is_inclusive(compare):
    dense, initial = get_trained_model(build_mlp)
    context = build_digits_context(
        sparsity=0.01, steps=20, recover="none", optimizer=lambda p: torch.optim.SGD(p, 0)
    )
    method = run_rewind(threshold=0.1, compare=compare, score="previous", target=0, k=1e6)
    for name, weight in find_prunable_weights(method.compress_model(context).model).items():
        before = dense.get_parameter(name)
        scores = compute_importance(before, initial[name], 1, 1 if compare == "importance" else 0)
        assert torch.equal(weight != 0, scores >= 0.1)


def test_the_previous_rounds_weights_can_be_scored_instead_of_the_newest():
    seen = []

    def record_importance(model, batches):
        seen.append(torch.equal(model[0].weight, get_trained_model(build_mlp)[0][0].weight))
        return {name: weight.abs() for name, weight in find_prunable_weights(model).items()}

    for score in ("previous", "newest"):
        run_rewind(score=score, importance=record_importance, target=0).compress_model(
            build_digits_context(sparsity=0.1, steps=20)
        )
    assert seen == [True, False]


def test_comparing_weights_reaches_exactly_the_requested_sparsity():
    context = build_digits_context(sparsity=0.3, steps=40, recover="none")
    model = run_rewind(compare="weight", target=0).compress_model(context).model
    assert compute_sparsity(model) == pytest.approx(0.3, abs=1e-3)


def test_a_threshold_matrix_from_a_file_and_a_round_that_removes_nothing(tmp_path):
    dense, initial = get_trained_model(build_mlp)
    thresholds = {name: torch.zeros_like(w) for name, w in find_prunable_weights(dense).items()}
    thresholds["2.weight"][3] = 1e9
    save_file(thresholds, tmp_path / "thresholds.safetensors")
    torch.save(initial, tmp_path / "initial.pt")
    context = build_digits_context(sparsity=0.5, steps=100)
    files = {
        "initial": str(tmp_path / "initial.pt"),
        "threshold": tmp_path / "thresholds.safetensors",
    }
    for name, weight in find_prunable_weights(
        run_rewind(target=0, **files).compress_model(context).model
    ).items():
        assert torch.equal(weight == 0, thresholds[name] > 0)
    assert "no remaining weight" in context.record.notes[0]


def test_a_missed_target_returns_the_last_model_that_met_it():
    context = build_digits_context(sparsity=0.999, steps=400)
    model = run_rewind(target=90, ratio=0.5).compress_model(context).model
    assert (
        context.record.history[-1]["score"]
        < 90
        <= context.evaluator.compute_score(model)
        == context.record.history[-2]["score"]
    )
    assert compute_sparsity(model) == context.record.history[-2]["sparsity"] > 0
    assert "missed" in context.record.notes[-1]


def test_default_target_is_binding():
    context = build_digits_context(sparsity=0.98, steps=200)
    model = run_rewind(ratio=0.5).compress_model(context).model
    evaluator = context.evaluator
    assert evaluator.compute_score(model) >= evaluator.get_scorer().baseline - 1 - 1e-6
    assert compute_sparsity(model) < 0.98
    assert context.record.obstacle == "a round missed the target score"


def test_target_is_checked_on_the_selection_split_of_max_drop():
    dense, (train, unseen) = get_trained_model(build_mlp)[0], load_digit_batches()
    context = build_context(dense, train, unseen, sparsity=0.5, max_drop=2)
    expected = context.evaluator.get_scorer().baseline - 2
    memorized = replace(context, splits=replace(context.splits, holdout=train[:5]))
    assert AccuracyGate(memorized, dense, None).target_score == pytest.approx(expected)


def test_dense_model_is_not_described_as_meeting_an_unreachable_target():
    context = build_digits_context(sparsity=0.5, steps=20)
    assert compute_sparsity(run_rewind(target=101).compress_model(context).model) == 0
    assert "the result is the dense model" in context.record.notes[-1]


def test_missing_initial_tensors_are_initialized_from_the_seed():
    dense, initial = get_trained_model(build_mlp)
    body = {name: tensor for name, tensor in initial.items() if not name.startswith("4.")}
    first, same, other = (load_initial_weights(body, dense, seed)[0] for seed in (0, 0, 1))
    assert torch.equal(first["0.weight"], initial["0.weight"])
    assert torch.equal(first["4.weight"], same["4.weight"])
    assert not torch.equal(first["4.weight"], other["4.weight"])
    context = build_digits_context(sparsity=0.1, steps=10)
    run_rewind(initial=body, target=0).compress_model(context)
    assert "initial lacks 4.weight, 4.bias" in context.record.notes[0]


def test_initial_weights_load_from_a_base_checkpoint_directory(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.DistilBertConfig(
        vocab_size=50, dim=8, n_layers=1, n_heads=2, hidden_dim=16, max_position_embeddings=8
    )
    base = transformers.DistilBertModel(config)
    base.save_pretrained(tmp_path)
    model = transformers.DistilBertForSequenceClassification(config)
    initial, missing = load_initial_weights(str(tmp_path), model, 0)
    assert {name.partition(".")[0] for name in missing} == {"pre_classifier", "classifier"}
    for name, parameter in base.named_parameters():
        assert torch.equal(initial[f"distilbert.{name}"], parameter)
    repeated, _ = load_initial_weights(tmp_path, model, 0)
    assert torch.equal(initial["classifier.weight"], repeated["classifier.weight"])


def test_initial_weights_load_by_torchvision_name(tmp_path, monkeypatch):
    models = pytest.importorskip("torchvision.models")
    pretrained, model = models.squeezenet1_1(num_classes=5), models.squeezenet1_1(num_classes=3)
    file_name = models.SqueezeNet1_1_Weights.DEFAULT.url.rpartition("/")[2]
    monkeypatch.setattr(torch.hub, "get_dir", lambda: tmp_path)
    (tmp_path / "checkpoints").mkdir()
    torch.save(pretrained.state_dict(), tmp_path / "checkpoints" / file_name)
    initial, missing = load_initial_weights("torchvision:squeezenet1_1", model, 0)
    assert missing == ["classifier.1.weight", "classifier.1.bias"]
    assert torch.equal(initial["features.0.weight"], pretrained.features[0].weight)


def test_an_untrained_model_is_trained_first():
    torch.manual_seed(0)
    context = build_context(build_mlp(), *load_digit_batches(), sparsity=0.5, steps=1200)
    model = Rewind(untrained=True, guide_steps=80).compress_model(context).model
    assert context.evaluator.get_scorer().baseline < 20
    assert context.evaluator.compute_score(model) > 92
    assert compute_sparsity(model) >= 0.5


@pytest.mark.parametrize(
    ("initial", "message"),
    [
        (lambda: None, "needs the weights"),
        (lambda: {}, "has no '0.weight'"),
        (lambda: "missing.pt", "cannot read"),
        (lambda: "missing_directory", "neither a weights file nor a directory"),
        (lambda: get_trained_model(build_mlp)[0].state_dict(), "deepcopy"),
    ],
)
def test_missing_or_invalid_initial_weights_are_rejected(initial, message):
    with pytest.raises(PrunusError, match=message):
        Rewind(initial=initial()).compress_model(build_digits_context(sparsity=0.5))


def test_rewinding_needs_labels():
    with pytest.raises(PrunusError, match="labels"):
        run_rewind().compress_model(build_digits_context(labels=False, sparsity=0.5))
