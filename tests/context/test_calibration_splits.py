import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from prunus.config.compression import CompressionConfig
from prunus.config.goals import Goals
from prunus.context.calibration_splits import draw_by_token, draw_calibration_splits
from prunus.data.batch import Batch, compute_mean_token_count


def make_text_batch(length, size=4):
    return Batch((), {"attention_mask": torch.ones(size, length)}, size=size)


def test_equal_length_batches_are_drawn_in_order_and_reused_when_exhausted():
    batches = [Batch((index,), size=4) for index in range(4)]
    subsets = draw_by_token(batches, [5, 0, 99])
    assert [[batch.args[0] for batch in subset] for subset in subsets] == [
        [0, 1],
        [2],
        [3, 0, 1, 2],
    ]


def test_tokens_are_drawn_with_equal_probability():
    batches = [make_text_batch(length) for _ in range(500) for length in (2, 18)]
    (subset,) = draw_by_token(batches, [400])
    assert sum(batch.mean_token_count == 18 for batch in subset) / len(subset) == pytest.approx(
        0.9, abs=0.03
    )


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.integers(1, 50), min_size=1, max_size=30), st.floats(0.01, 0.99))
def test_subset_is_minimal_for_requested_token_count(lengths, fraction):
    batches = list(map(make_text_batch, lengths))
    (subset,) = draw_by_token(batches, [fraction * 4 * len(batches)])
    tokens = [batch.mean_token_count for batch in subset]
    assert sum(tokens[:-1]) - 1e-6 < fraction * sum(lengths) <= sum(tokens) + 1e-6


def test_padding_adds_no_length():
    padded = Batch((), {"attention_mask": torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0]])}, size=2)
    assert compute_mean_token_count([padded, make_text_batch(6, size=1)]) == 4


def count_refit_samples(pass_count, **options):
    config, train = CompressionConfig(Goals(macs=0.5), **options), [make_text_batch(1)] * 4000
    splits = draw_calibration_splits(train, config, lambda _: pass_count)
    return sum(batch.size for batch in splits.refit)


def test_more_time_gives_the_refit_more_samples_up_to_a_bound():
    counts = [count_refit_samples(pass_count) for pass_count in (100, 3000, 9000, 10**8, 10**9)]
    assert 0 < counts[0] < counts[1] < counts[2] < counts[3] == counts[4] < 16_000


def test_fixed_steps_do_not_increase_refit_sample_count():
    assert count_refit_samples(10**9, steps=10) < count_refit_samples(10**9)
