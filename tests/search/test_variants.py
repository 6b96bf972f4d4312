"""The split of a budget between pruning and a lower resolution, merged tokens or skipped tokens."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from wrapped_models import build_bert, build_vit, make_batch

import prunus
from prunus.calibration.autocast import NO_AUTOCAST
from prunus.data.batch import Batch
from prunus.methods import Auto
from prunus.recovery.augment import Augmentation
from prunus.search import variants
from prunus.structure.edits import get_edits
from prunus.tasks.infer import infer_task
from prunus.transforms import pruner
from prunus.transforms.variant_error import VariantErrorEstimator


def build_pooled_cnn():
    """Return a network whose channels are not redundant, and which has no padding artifacts."""
    torch.manual_seed(0)
    convolutions = [nn.Conv2d(3, 12, 1), nn.ReLU(), nn.Conv2d(12, 12, 1), nn.ReLU()]
    model = nn.Sequential(*convolutions, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(12, 6))
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.5 * (parameter.ndim > 1))
    return model.eval()


def make_images(is_smooth):
    """Return batches of gradients, or of checkerboards that any resizing averages away."""
    torch.manual_seed(1)
    if is_smooth:
        return list(F.interpolate(torch.randn(96, 3, 2, 2), 32, mode="bilinear").split(16))
    signs = (-1.0) ** (torch.arange(32) + torch.arange(32)[:, None])
    return list((torch.randn(96, 3, 1, 1) * signs).split(16))


def compress_images(is_smooth=True, **options):
    defaults = {"recover": "refit", "task": "outputs"}
    return prunus.compress(build_pooled_cnn(), make_images(is_smooth), **defaults | options)


def get_wrapper_tags(result):
    return {wrapper.edit for wrapper in get_edits(result.model).wrappers}


@torch.no_grad()
def compute_error(result):
    images = make_images(is_smooth=True)[0]
    return float((result.model(images) - build_pooled_cnn()(images)).norm())


def test_smooth_images_are_resized_with_less_error_than_pruning():
    resized = compress_images(macs=0.4)
    pruned = compress_images(macs=0.4, method=Auto(resolution=False))
    assert resized.met and pruned.met
    assert get_wrapper_tags(resized) == {"resize_input"} and not get_wrapper_tags(pruned)
    assert compute_error(resized) < 0.2 * compute_error(pruned)


def test_resolution_is_kept_where_detail_matters():
    result = compress_images(is_smooth=False, macs=0.7)
    assert result.met and result.kept and not get_wrapper_tags(result)


@pytest.mark.parametrize(("gain", "is_resized"), [(1, True), (1e9, False)])
def test_training_favors_pruning_over_resizing(monkeypatch, gain, is_resized):
    monkeypatch.setattr(variants, "estimate_training_gain", lambda _: gain)
    assert bool(get_wrapper_tags(compress_images(macs=0.7))) == is_resized


@pytest.mark.parametrize("options", [{"params": 0.6}, {"macs": 0.6, "method": "magnitude"}])
def test_resolution_is_kept_by_storage_goals_and_other_methods(options):
    assert not get_wrapper_tags(compress_images(**options))


def test_resizing_and_pruning_share_one_calibration_and_resume(monkeypatch, tmp_path):
    calls, collect = [], pruner.collect_statistics
    monkeypatch.setattr(
        pruner, "collect_statistics", lambda *a, **k: calls.append(1) or collect(*a, **k)
    )
    options = {"macs": 0.18, "recover": "distill", "steps": 4, "workdir": tmp_path}
    first, second = (compress_images(**options) for _ in range(2))
    assert first.met and first.kept and get_wrapper_tags(first) == {"resize_input"}
    assert first.report.after.macs > 0.15 * first.report.before.macs
    assert len(calls) == 1
    torch.testing.assert_close(first.model.state_dict(), second.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("goal", [{"speedup": 1.5}, {"max_drop": 1}])
def test_latency_goals_resize(goal):
    result = compress_images(**goal)
    assert result.met and get_wrapper_tags(result) == {"resize_input"}


def test_max_drop_returns_a_variant_without_calibration_when_time_is_up(monkeypatch):
    monkeypatch.setattr(pruner, "collect_statistics", None)
    result = compress_images(max_drop=1, time_budget=1e-3)
    assert result.met and not result.kept
    assert result.report.after.macs < 0.5 * result.report.before.macs


@pytest.mark.parametrize("is_enabled", [True, False])
def test_dead_computation_meets_a_goal_without_pruning(is_enabled):
    torch.manual_seed(0)
    data = [make_batch("bert", 8).kwargs for _ in range(4)]
    method = Auto(dead_computation=is_enabled)
    model = build_bert().eval()
    result = prunus.compress(model, data, macs=0.8, recover="refit", method=method, task="outputs")
    assert result.met
    assert ("first_token_layer" in get_wrapper_tags(result)) == is_enabled == (not result.kept)


@pytest.mark.parametrize("is_enabled", [True, False])
def test_duplicate_tokens_are_merged(is_enabled):
    torch.manual_seed(0)
    model = build_vit(pos_embed="none", global_pool="avg", class_token=False).eval()
    data = list(torch.randn(32, 3, 4, 4).repeat(1, 1, 8, 8).split(8))
    method = Auto(token_merging=is_enabled, resolution=False)
    result = prunus.compress(model, data, macs=0.4, steps=2, method=method, task="outputs")
    assert result.report.after.macs <= 0.4 * result.report.before.macs and result.kept
    assert ("merge_tokens" in get_wrapper_tags(result)) == is_enabled


def measure_variant_error(original, variant, augmentation, task="outputs"):
    torch.manual_seed(0)
    batches = [Batch((x,), size=len(x)) for x in torch.randn(8, 32, 1, 16, 16)]
    task = infer_task(original, batches, task=task)
    estimator = VariantErrorEstimator(task, original, batches, augmentation, NO_AUTOCAST, 0)
    return estimator.measure_error(variant)


class PixelReader(nn.Module):
    def __init__(self, column, scale=1.0):
        super().__init__()
        self.column, self.scale = column, nn.Parameter(torch.tensor(scale))

    def forward(self, x):
        return self.scale * x[:, 0, :, self.column]


def test_variant_error_is_the_squared_change_less_the_noise_of_augmentation():
    models = PixelReader(0), PixelReader(1)
    # 16 outputs of unit variance each change by a variance of 2.
    error = measure_variant_error(*models, Augmentation())
    assert error == pytest.approx(32, rel=0.2)
    assert measure_variant_error(*models, Augmentation(mirror=True)) < 0.3 * error


@pytest.mark.parametrize(("task", "is_free"), [("classification", True), ("outputs", False)])
def test_variant_error_ignores_the_scale_of_logits_only(task, is_free):
    error = measure_variant_error(PixelReader(0), PixelReader(0, 2.0), Augmentation(), task)
    assert (error < 1e-6) == is_free
