import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from prunus.data.batch import Batch
from prunus.recovery import distill
from prunus.recovery.augment import Augmentation, select_augmentation
from prunus.recovery.distill import Distillation
from prunus.recovery.features import capture_features, compute_feature_error, select_feature_modules
from prunus.recovery.forward import DataParallelForward
from prunus.tasks.classification import Classification
from prunus.tasks.custom import CustomTask
from prunus.tasks.language import LanguageModeling
from prunus.tasks.task import Task


class Block(nn.Module):
    def __init__(self, outputs=4):
        super().__init__()
        self.up, self.down = nn.Linear(4, 8), nn.Linear(8, outputs)

    def forward(self, x):
        return self.down(self.up(x).relu())


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


def test_feature_modules_are_evenly_spaced_and_include_last_block():
    assert select_feature_modules(nn.Sequential(*[Block() for _ in range(3)])) == ["0", "1", "2"]
    names = select_feature_modules(nn.Sequential(*[Block() for _ in range(64)]))
    assert names == [str(index) for index in range(1, 64, 2)]
    assert select_feature_modules(nn.Sequential(nn.Linear(2, 2), nn.ReLU())) == []


def test_features_are_matched_by_kept_channels():
    original, student = nn.Sequential(Block()), nn.Sequential(Block(2))
    kept = {"0.down.weight": {0: [1, 3]}, "0.down.bias": {0: [1, 3]}}
    student.load_state_dict(
        {n: t[[1, 3]] if n in kept else t for n, t in original.state_dict().items()}
    )
    batch = Batch((torch.randn(5, 4),), size=5)
    with (
        capture_features(original, ["0"]) as references,
        capture_features(student, ["0"]) as features,
    ):
        batch.call_model(original), batch.call_model(student)
    wrong = {name: {0: [0, 2]} for name in kept}
    assert compute_feature_error(features, references, original, kept, batch) < 1e-10
    assert compute_feature_error(features, references, original, wrong, batch) > 0.1
    assert not any(module._forward_hooks for module in [*original.modules(), *student.modules()])


def test_feature_error_excludes_padding():
    batch = Batch((), {"attention_mask": torch.tensor([[1, 0]])})
    feature, reference = torch.tensor([[[3.0], [99.0]]]), torch.tensor([[[2.0], [5.0]]])
    assert compute_feature_error(
        {"a": feature}, {"a": reference}, nn.Module(), {}, batch
    ) == pytest.approx(0.25)


def test_outlier_channel_does_not_dominate_feature_error():
    reference = torch.randn(4, 50, 9) * torch.tensor([1000.0] + [1.0] * 8)
    feature = reference * torch.tensor([1.0] + [0.0] * 8)
    assert compute_feature_error({"a": feature}, {"a": reference}, nn.Module(), {}, Batch(())) > 0.7


def test_loss_gradient_equals_gradient_of_logarithms():
    original, student = nn.Sequential(Block()), nn.Sequential(Block())
    batch, task = Batch((torch.randn(5, 4),)), Task()
    weight = student[0].down.weight
    loss = Distillation(
        task, original, Augmentation(), DataParallelForward()
    ).compute_training_loss(student, batch, {})
    # The one block's output is the model's, so both terms are this error.
    error = task.compute_distillation_loss(
        batch.call_model(student), batch.call_model(original), batch
    )
    expected = torch.autograd.grad((1 + task.output_weight) * error.log(), weight)
    torch.testing.assert_close(torch.autograd.grad(loss, weight), expected, rtol=0.01, atol=0)


@pytest.mark.parametrize(("cache_bytes", "call_count"), [(2**20, 1), (0, 3)])
def test_teacher_output_is_cached_within_memory_limit(monkeypatch, cache_bytes, call_count):
    monkeypatch.setattr(distill, "_MAX_CACHE_BYTES", cache_bytes)
    original, calls = nn.Sequential(Block()), []
    student = copy.deepcopy(original)
    original.register_forward_hook(lambda *_: calls.append(1))
    distillation, batch = (
        Distillation(Task(), original, Augmentation(), DataParallelForward()),
        Batch((torch.randn(5, 4),)),
    )
    assert [distillation.compute_training_loss(student, batch, {}).item() for _ in range(3)] == [
        0,
        0,
        0,
    ]
    assert len(calls) == call_count


def test_label_loss_has_weight_one_half():
    model, labels = nn.Linear(4, 3), torch.tensor([0, 2])
    batch = Batch((torch.randn(2, 4),), {}, labels, 2)
    loss = Distillation(
        Classification(3, True), model, Augmentation(), DataParallelForward()
    ).compute_training_loss(model, batch, {})
    expected = nn.functional.cross_entropy(batch.call_model(model), labels) / 2
    assert loss.item() == pytest.approx(expected.item(), abs=1e-5)


class MeanColor(nn.Module):
    def forward(self, x):
        return x.mean((2, 3))


class EdgePixels(nn.Module):
    def forward(self, x):
        return x[:, 0, :, [0, -1]].mean(1)


def test_augmentation_requires_invariant_original():
    task = Classification(2, False)
    colors = [Batch((torch.randn(32, 3, 1, 1) + 0.1 * torch.randn(32, 3, 20, 20),), size=32)]
    assert select_augmentation(task, MeanColor(), colors, 0) == Augmentation(
        shift=True, mirror=True
    )
    halves = [
        Batch((torch.randn(32, 1, 1, 2).repeat_interleave(10, 3).repeat(1, 1, 20, 1),), size=32)
    ]
    assert select_augmentation(task, EdgePixels(), halves, 0) == Augmentation(
        shift=True, mirror=False
    )
    table = [Batch((torch.randn(32, 20),), size=32)]
    assert select_augmentation(task, nn.Linear(20, 2), table, 0) == Augmentation()


def test_spatial_labels_disable_augmentation():
    masks = [Batch((torch.ones(4, 3, 20, 20),), {}, torch.zeros(4, 20, 20).long(), 4)]
    task = Classification(3, True, axis=1)
    assert select_augmentation(task, nn.Identity(), masks, 0) == Augmentation()


def test_flipping_invalidates_labels():
    x = torch.randn(2, 3, 16, 16)
    augmented = [Augmentation(mirror=True)(Batch((x,), size=2)) for _ in range(10)]
    assert {labels_valid for _, labels_valid in augmented} == {True, False}
    assert all(torch.equal(b.args[0], x if is_valid else x.flip(-1)) for b, is_valid in augmented)


def create_text_batch(lengths):
    """Sample r is_valid token 1, the tokens 100 (r + 1) + index, token 2, and padding."""
    rows = [[1, *range(100 * r + 101, 100 * r + 101 + n), 2] for r, n in enumerate(lengths)]
    ids = nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True)
    return Batch((), {"input_ids": ids, "attention_mask": ids > 0}, size=len(ids))


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.lists(st.integers(2, 20), min_size=2, max_size=6))
def test_splicing_keeps_special_tokens_and_invalidates_labels(lengths):
    batch = create_text_batch(lengths)
    augment = select_augmentation(Classification(2, True), nn.Module(), [batch], 0)
    ids, outcomes = batch.kwargs["input_ids"].clone(), set()
    for _ in range(30):
        augmented, labels_valid = augment(batch)
        new = augmented.kwargs["input_ids"]
        assert torch.equal(new % 100, ids % 100) and torch.equal(new < 100, ids < 100)
        assert labels_valid == torch.equal(new, ids)
        outcomes.add(labels_valid)
    assert outcomes == {True, False}
    assert torch.equal(augment.perturb_batch(batch).kwargs["input_ids"], ids)


def test_language_models_and_multimodal_inputs_are_not_spliced():
    batch, model = create_text_batch([3, 3]), nn.Module()
    language = LanguageModeling("causal-lm", 999, shift=True)
    for task in (language, CustomTask(language, nn.CrossEntropyLoss(), None)):
        assert select_augmentation(task, model, [batch], 0) == Augmentation()
    boxed = Batch((), batch.kwargs | {"bbox": torch.zeros(2, 5, 4)}, size=2)
    assert select_augmentation(Task(), model, [boxed], 0) == Augmentation()


def test_feature_gradient_keeps_memory_format():
    original = nn.Sequential(nn.Conv2d(1, 4, 1))
    reference = torch.randn(2, 4, 3, 3).contiguous(memory_format=torch.channels_last)
    feature = (2 * reference[:, [0, 3]]).contiguous(memory_format=torch.channels_last)
    kept = {"0.bias": {0: [0, 3]}}
    error = compute_feature_error(
        {"0": feature.requires_grad_()}, {"0": reference}, original, kept, Batch(())
    )
    assert error.item() == pytest.approx(1)
    assert torch.autograd.grad(error, feature)[0].stride() == feature.stride()
