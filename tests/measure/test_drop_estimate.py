import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from prunus.data.batch import Batch
from prunus.measure.drop_estimate import DropEstimate, DropEstimator, estimate_accuracy_drop
from prunus.measure.score import Scorer
from prunus.tasks.classification import Classification
from prunus.tasks.speech import DecoderRecognition
from prunus.tasks.task import Task


def sample_margins(rng, sample_count, noise):
    before = rng.normal(3, 3, sample_count)
    return before, before + rng.normal(-(noise**2) / 2, noise, sample_count)


def count_accuracy_drop(before, after):
    return 100 * ((before > 0).mean() - (after > 0).mean())


@pytest.mark.parametrize("noise", [0.3, 0.8])
def test_kernel_estimate_matches_counting_with_lower_variance(noise):
    rng = np.random.default_rng(0)
    expected = count_accuracy_drop(*sample_margins(rng, 4_000_000, noise))
    samples = [sample_margins(rng, 500, noise) for _ in range(400)]
    estimates = [estimate_accuracy_drop(*sample) for sample in samples]
    drops = np.array([estimate.drop for estimate in estimates])
    assert drops.mean() == pytest.approx(expected, rel=0.15)
    assert drops.std() < 0.7 * np.std([count_accuracy_drop(*sample) for sample in samples])
    mean_error = np.mean([estimate.standard_error for estimate in estimates])
    assert mean_error == pytest.approx(drops.std(), rel=0.3)


def test_scaled_logits_have_zero_drop():
    before, _ = sample_margins(np.random.default_rng(0), 500, 0)
    assert estimate_accuracy_drop(before, 0.3 * before).drop == pytest.approx(0, abs=1e-9)


def test_errors_are_counted_when_the_original_has_none():
    before, after = np.ones(50), np.r_[-1, np.nan, np.ones(48)]
    assert estimate_accuracy_drop(before, after).drop == pytest.approx(4)
    assert estimate_accuracy_drop(before, before).upper_bound == pytest.approx(2)


@pytest.mark.parametrize("labelled", [True, False])
def test_lost_minority_class_exceeds_every_limit(labelled):
    labels = (torch.arange(500) < 10).long()
    logits = nn.functional.one_hot(labels).float()
    batches = [Batch((logits,), {}, labels if labelled else None, 500)]
    estimator = DropEstimator(Classification(2, labelled), nn.Identity(), batches, limit=5)
    estimate = estimator(lambda inputs: inputs + torch.tensor([2.0, 0.0]))
    assert (estimate.drop, estimate.upper_bound) == (pytest.approx(2), math.inf)
    assert estimator(nn.Identity()).upper_bound < 1


def test_constant_outputs_exceed_every_limit():
    outputs = 1000 + torch.arange(20.0).view(10, 2)
    estimator = DropEstimator(Task(), nn.Identity(), [Batch((outputs,), size=10)], limit=5)
    estimate = estimator(lambda inputs: inputs.mean(0).expand_as(inputs))
    assert estimate.drop < 1 and estimate.upper_bound == math.inf


@pytest.mark.parametrize(
    ("drop", "expected"), [(0.5, 2.5), (-2.5, 2.0), (-8.0, -1.0), (math.nan, math.inf)]
)
def test_only_a_significant_gain_offsets_the_standard_error(drop, expected):
    assert DropEstimate(drop, standard_error=2.0).upper_bound == pytest.approx(expected)


class SimulatedRecognizer(nn.Module):
    """Its logits are its input plus `noise`. Its `generate` can lose the last tokens."""

    config = generation_config = SimpleNamespace(max_target_positions=64)

    def __init__(self, noise=0.0, decoded_count=None):
        super().__init__()
        self.noise, self.decoded_count = noise, decoded_count

    def forward(self, features, **_):
        generator = torch.Generator().manual_seed(1)
        return features + self.noise * torch.randn(features.shape, generator=generator)

    def generate(self, features, **_):
        return self(features).argmax(-1)[:, : self.decoded_count]


def test_few_transcripts_are_judged_by_token_margins_and_by_decoding():
    pytest.importorskip("torchmetrics")
    torch.manual_seed(0)
    labels = torch.randint(2, (30, 20))
    features = 0.8 * nn.functional.one_hot(labels) + torch.randn(30, 20, 2)
    batches = [Batch((), {"features": features, "decoder_input_ids": labels}, labels, 30)]
    tokenizer = SimpleNamespace(
        all_special_ids=[],
        unk_token_id=None,
        decode=lambda ids, **_: " ".join(f"w{index}x{int(i)}" for index, i in enumerate(ids)),
    )
    original, rounded = SimulatedRecognizer(), SimulatedRecognizer(noise=0.15)
    task = DecoderRecognition(original, True, tokenizer)
    comparison = Scorer(task, original, batches).compare_model(rounded)
    assert comparison.after - comparison.before + (comparison.high - comparison.low) / 4 > 1
    estimator = DropEstimator(task, original, batches, limit=1)
    assert estimator(rounded).upper_bound < 1
    assert estimator(SimulatedRecognizer(noise=0.7)).upper_bound > 1
    assert estimator(SimulatedRecognizer(decoded_count=18)).upper_bound > 5
