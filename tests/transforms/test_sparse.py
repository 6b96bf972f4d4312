import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from method_contexts import Attention, Residual, build_context, build_digits_context, build_mlp
from torch import nn

from prunus.data.batch import Batch
from prunus.measure.size import compute_sparsity, find_prunable_weights
from prunus.search.training_schedule import TrainingSchedule
from prunus.transforms.admm import solve_sparse_least_squares
from prunus.transforms.masks import count_allowed_weights, flatten_tensors, mask_lowest_values
from prunus.transforms.pattern import compute_pattern_mask, satisfies_pattern
from prunus.transforms.sparse import SparsityTarget, sparsify_magnitude, sparsify_second_order
from prunus.transforms.structured import copy_original

SPARSIFIERS = [sparsify_magnitude, sparsify_second_order]


def apply_sparsifier(sparsify, context):
    target = SparsityTarget(context.config.goals.sparsity, context.config.goals.pattern)
    return sparsify(context, copy_original(context), target)


class MixedLayerModel(nn.Module):
    """Layers that are not dense matrix products, and one that is never called."""

    def __init__(self):
        super().__init__()
        self.up, self.grouped = nn.ConvTranspose1d(4, 8, 2), nn.Conv1d(8, 8, 3, groups=2)
        self.recurrent = nn.GRU(8, 8, batch_first=True)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.unused = nn.Linear(8, 8)

    def forward(self, x):
        return self.encoder(self.recurrent(self.grouped(self.up(x)).mT)[0])


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.integers(-2, 2), min_size=1, max_size=12), st.integers(0, 12))
def test_lowest_value_mask_has_exact_count_with_ties(values, count):
    values = torch.tensor(values)
    assert (
        sorted(values[mask_lowest_values(values, count)].tolist())
        == sorted(values.tolist())[:count]
    )


def test_the_allowed_count_is_exact():
    assert [count_allowed_weights(nn.Linear(10, 10), (), s) for s in (0.07, 0.9, 0.905)] == [
        93,
        10,
        9,
    ]


def test_pattern_keeps_highest_scores_of_each_input_group():
    scores = torch.tensor([[1.0, 4, 3, 2, 9, 8, 0, 1]])
    assert compute_pattern_mask(scores, (2, 4)).int().tolist() == [[0, 1, 1, 0, 1, 1, 0, 0]]
    assert compute_pattern_mask(scores, (2, 3)).all()


def test_magnitude_removes_the_smallest_weights_of_all_layers():
    context = build_digits_context(sparsity=0.7)
    before = flatten_tensors(find_prunable_weights(context.model)).abs()
    after = flatten_tensors(
        find_prunable_weights(apply_sparsifier(sparsify_magnitude, context).model)
    )
    assert before[after == 0].max() <= before[after != 0].min()


def test_weights_of_duplicate_inputs_are_merged():
    gram = torch.tensor([[1.0, 1, 0], [1, 1, 0], [0, 0, 1]])
    actual = solve_sparse_least_squares(
        torch.tensor([[2.0, 0.5, 1.0]]), gram, 2, None, torch.ones(1)
    )
    assert actual[0].tolist() == pytest.approx([2.5, 0, 1], abs=0.02)


@pytest.mark.parametrize("build", [build_mlp, Residual, Attention])
def test_second_order_outperforms_magnitude_without_labels(build):
    context = build_digits_context(build, labels=False, sparsity=0.85)
    baseline, fitted = (apply_sparsifier(sparsify, context).model for sparsify in SPARSIFIERS)
    assert 0.85 <= compute_sparsity(fitted) < 0.851
    assert context.evaluator.compute_score(fitted) > max(
        75, context.evaluator.compute_score(baseline) + 3
    )
    assert compute_sparsity(context.model) == 0


@pytest.mark.parametrize("sparsify", SPARSIFIERS)
def test_a_pattern_runs_along_input_channels_and_survives_training(sparsify):
    context = build_digits_context(Residual, pattern=(2, 4), steps=20)
    pruned = apply_sparsifier(sparsify, context)
    TrainingSchedule(context, "distill").run_round(pruned)
    model = pruned.model
    assert (model.block[0].weight.unflatten(1, (-1, 4)).count_nonzero(2) == 2).all()
    assert model.stem[0].weight.all()
    assert "stem.0.weight" in context.record.notes[0]
    assert satisfies_pattern(model, (2, 4))
    assert not satisfies_pattern(context.model, (2, 4))


@pytest.mark.parametrize("goals", [{"sparsity": 0.7}, {"sparsity": 0.7, "pattern": (2, 4)}])
@pytest.mark.parametrize("sparsify", SPARSIFIERS)
def test_every_layer_type_is_sparsified(sparsify, goals):
    torch.manual_seed(0)
    batches = [Batch((torch.randn(8, 4, 6),), size=8) for _ in range(4)]
    context = build_context(MixedLayerModel(), batches[1:], batches[:1], **goals)
    model = apply_sparsifier(sparsify, context).model
    assert 0.7 <= compute_sparsity(model) < 0.71
    assert all(weight.any() for weight in find_prunable_weights(model).values())
    assert satisfies_pattern(model, (2, 4)) == ("pattern" in goals)
