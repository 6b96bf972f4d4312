"""Under max_drop, `val` selects the model and `test` is only scored."""

import pytest
import torch
from method_contexts import build_mlp, get_trained_model, load_digit_batches

import prunus

pytestmark = pytest.mark.filterwarnings("ignore::prunus.errors.PrunusWarning")


@pytest.fixture(scope="module")
def splits():
    """Return the training batches, and two halves of the samples that the model never saw."""
    train, (unseen,) = load_digit_batches()
    images, labels = unseen.args[0], unseen.target
    halves = ([(images[start::2], labels[start::2])] for start in (0, 1))
    return [(batch.args[0], batch.target) for batch in train], *halves


def compress_within_drop(data, **options):
    model = get_trained_model(build_mlp)[0]
    return prunus.compress(model, data, macs=0.02, max_drop=4, recover="refit", steps=0, **options)


def has_same_weights(first, second):
    pairs = zip(first.model.parameters(), second.model.parameters(), strict=True)
    return all(torch.equal(*pair) for pair in pairs)


def test_val_selects_and_test_is_only_scored(splits):
    train, val, test = splits
    result = compress_within_drop(train, val=val, test=test)
    scoring = result.report.scoring
    assert (scoring.selection_source, scoring.selection_rows) == ("val", 150)
    assert (scoring.source, scoring.rows) == ("test", 150)
    assert result.report.after.score == prunus.evaluate(result.model, test)["score"]
    assert has_same_weights(result, compress_within_drop(train, val=val, test=train[:2]))
    assert not has_same_weights(result, compress_within_drop(train, val=train, test=test))


@pytest.mark.parametrize("seed", range(3))
def test_without_test_the_drop_on_val_is_within_max_drop(splits, seed):
    train, val, _ = splits
    report = compress_within_drop(train, val=val, seed=seed).report
    assert report.scoring.source == report.scoring.selection_source == "val"
    assert report.before.score - report.after.score <= 4
    assert report.after.macs < report.before.macs


def test_labelled_val_selects_by_accuracy_for_unlabelled_data(splits):
    train, val, test = splits
    report = compress_within_drop([images for images, _ in train], val=val, test=test).report
    original_accuracy = prunus.evaluate(get_trained_model(build_mlp)[0], val)["score"]
    baselines = [entry.score - entry.score_change for entry in report.history]
    assert baselines == pytest.approx([original_accuracy] * len(baselines))
