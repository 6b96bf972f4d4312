from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset, WeightedRandomSampler

from prunus.data import streams
from prunus.data.reading import (
    has_overlapping_splits,
    read_batches,
    sample_splits,
    select_median_example,
)
from prunus.errors import PrunusError

MODEL = nn.Linear(1, 2)


class TokenModel(nn.Linear):
    def forward(self, input_ids, attention_mask):
        return super().forward(input_ids[..., None].float())


def create_id_dataset(sample_count):
    return TensorDataset(torch.arange(sample_count).float()[:, None])


def get_ids(batches):
    return [int(sample) for batch in batches for sample in batch.args[0]]


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.integers(3, 200), st.integers(2, 100), st.booleans())
def test_splits_are_disjoint_and_seeded(dataset_size, sample_count, as_list):
    loader = DataLoader(create_id_dataset(dataset_size), batch_size=7)
    batches = read_batches(list(loader) if as_list else loader, MODEL)
    train, holdouts = sample_splits(batches, sample_count=sample_count, seed=1, holdout_count=2)
    ids = get_ids(train) + get_ids(holdouts[0]) + get_ids(holdouts[1])
    assert len(ids) == len(set(ids)) and train and all(holdouts)
    assert len(ids) == min(dataset_size, sample_count + 2 * max(1, sample_count // 10))
    repeated, _ = sample_splits(batches, sample_count=sample_count, seed=1, holdout_count=2)
    assert get_ids(repeated) == get_ids(train)


@pytest.mark.parametrize("convert", [list, lambda loader: loader])
def test_sorted_data_is_shuffled_across_splits(convert, monkeypatch):
    monkeypatch.setattr(streams, "_RESERVOIR", replace(streams._RESERVOIR, max_scanned_samples=0))
    batches = read_batches(convert(DataLoader(create_id_dataset(2000), batch_size=50)), MODEL)
    train, [holdout] = sample_splits(batches, sample_count=400, seed=0, holdout_count=1)
    for split in (train[:1], holdout):
        assert {sample_id // 500 for sample_id in get_ids(split)} == {0, 1, 2, 3}


@pytest.mark.parametrize(
    "sampler", [SubsetRandomSampler(range(10)), WeightedRandomSampler([1] * 10 + [0] * 90, 10)]
)
def test_each_sample_of_sampler_is_read_once(sampler):
    loader = DataLoader(create_id_dataset(100), batch_size=4, sampler=sampler)
    assert get_ids(read_batches(loader, MODEL)) == list(range(10))


def test_overlap_is_detected_with_two_samples():
    batches = read_batches([torch.ones(2, 1)], MODEL)
    assert has_overlapping_splits(*sample_splits(batches, sample_count=9, seed=0, holdout_count=2))


def test_example_is_median_sample_without_padding():
    mask = torch.tensor([[1, 0, 0], [1, 1, 1], [1, 1, 0]])
    model = TokenModel(1, 2)
    batches = list(read_batches([{"input_ids": mask * 5, "attention_mask": mask}], model))
    assert select_median_example(batches, model).kwargs["input_ids"].tolist() == [[5, 5]]


def test_answer_span_becomes_target():
    ids = torch.ones(3, 4, dtype=torch.long)
    span = {"start_positions": torch.tensor([0, 1, 2]), "end_positions": torch.tensor([1, 3, 2])}
    [batch] = read_batches([{"input_ids": ids, "attention_mask": ids, **span}], TokenModel(1, 2))
    assert batch.target.tolist() == [[0, 1], [1, 3], [2, 2]]
    assert batch.kwargs.keys() == {"input_ids", "attention_mask"}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "empty"),
        (iter([]), "re-iterable"),
        ([(1, 2, 3)], "unpack"),
        ([{"input": 1, "b": 2}], "unpack"),
    ],
)
def test_invalid_data_raises_error_with_cause(data, message):
    with pytest.raises(PrunusError, match=message):
        list(read_batches(data, MODEL))


def test_two_images_stay_one_argument_of_an_unannotated_detector():
    class Detector(nn.Linear):
        def forward(self, images, targets=None):
            return [{"scores": image @ self.weight} for image in images]

    raw_batch = [torch.ones(3), torch.zeros(3)], [{"labels": torch.tensor([1])}] * 2
    [batch] = read_batches([raw_batch], Detector(3, 3))
    assert [len(argument) for argument in batch.args] == [2]
