import numpy as np
import pytest
import tiny_chat
import torch
import torch.nn.functional as F

import prunus
from prunus.config.compression import CompressionConfig
from prunus.config.goals import Goals
from prunus.context.time_budget import TimeBudget
from prunus.data.prompts import extract_prompts
from prunus.errors import PrunusWarning
from prunus.measure.drop_estimate import DropEstimator
from prunus.measure.fidelity import describe_failures, find_failed_answers
from prunus.measure.score import Scorer
from prunus.pipeline.generated_samples import add_generated_samples
from prunus.pipeline.inputs import prepare_inputs, read_data
from prunus.pipeline.task_inference import resolve_task
from prunus.structure.edits import copy_model

CORPUS = [" ".join(tiny_chat.WORDS[index : index + 12][::-1]) for index in range(24)]


def create_scorer(data):
    model = tiny_chat.build_chat_model()
    batches = list(read_data(data, model))
    return Scorer(resolve_task(model, batches, None, None, None), model, batches)


def test_small_change_is_no_collapse_and_has_the_exact_divergence():
    scorer, model = create_scorer(tiny_chat.RECORDS), tiny_chat.build_chat_model()
    model.lm_head.weight.data *= 0.8
    comparison = scorer.compare_model(model)
    inputs = torch.cat([batch.kwargs["input_ids"] for batch in scorer.batches])
    # The answers and their end tokens are predicted from positions 5 to 11.
    actual, expected = (m(inputs).logits[:, 5:12].flatten(0, 1) for m in (model, scorer.original))
    divergence = F.kl_div(actual.log_softmax(-1), expected.softmax(-1), reduction="batchmean")
    assert comparison.kl_divergence == pytest.approx(divergence.item(), rel=1e-3)
    assert not comparison.collapsed and not comparison.is_unacceptable
    assert len(comparison.answers) == 4
    for prompt, before, after in comparison.answers:
        assert {"prompt": prompt, "completion": before} in tiny_chat.RECORDS and after == before


def test_model_that_never_ends_is_within_no_max_drop():
    scorer, model = create_scorer(tiny_chat.RECORDS), tiny_chat.build_chat_model()
    model.lm_head.weight.data[tiny_chat.END_ID] = 0
    comparison = scorer.compare_model(model)
    assert comparison.is_unacceptable and "do not end" in comparison.collapse_cause
    estimator = DropEstimator(scorer.task, scorer.original, scorer.batches, limit=1e9)
    assert estimator(model).upper_bound == np.inf


def test_training_on_the_scored_corpus_is_a_drop():
    original = tiny_chat.train_model(tiny_chat.build_chat_model(), CORPUS, 8)
    model = tiny_chat.train_model(copy_model(original), CORPUS, 20)
    batches = list(read_data(CORPUS, original))
    task = resolve_task(original, batches, None, None, None)
    comparison = Scorer(task, original, batches).compare_model(model)
    assert comparison.after < comparison.before
    assert comparison.implied_drop > 0.1 * comparison.before
    assert DropEstimator(task, original, batches, limit=0.01)(model).drop == comparison.implied_drop


def test_answer_failures():
    sentence, loop = list(range(10)), [1, 2, 3] * 8
    answers = [sentence, loop, list(range(24)), list(range(24)), [0]]
    references = [sentence, sentence, sentence, list(range(20)), sentence]
    assert find_failed_answers(answers, references, 24).tolist() == [0, 1, 1, 0, 1]
    assert find_failed_answers(answers, references, None).tolist() == [0, 1, 0, 0, 0]
    indices = np.arange(16)
    assert describe_failures(indices < 0, indices < 6).startswith("6 of 16")
    assert not describe_failures(indices < 0, indices < 0)
    assert not describe_failures(indices < 0, indices < 3)
    assert not describe_failures(indices < 7, indices >= 7)


def add_samples(data, seed=0):
    config = CompressionConfig(Goals(macs=0.8), steps=4, seed=seed)
    inputs = prepare_inputs(tiny_chat.build_chat_model(), data, config, is_one_shot=True)
    time_budget = TimeBudget(60, inputs.model, inputs.splits.train, binding=False)
    return inputs, add_generated_samples(inputs, time_budget)


def test_own_answers_are_added_to_a_corpus_by_seed():
    def list_tokens(inputs):
        return [b.kwargs["input_ids"].tolist() for b in inputs.splits.train if extract_prompts(b)]

    inputs, extended = add_samples(CORPUS)
    assert extract_prompts(extended.splits.train[0]) and extract_prompts(extended.splits.holdout[0])
    assert set(map(id, inputs.splits.train)) < set(map(id, extended.splits.train))
    assert extended.scored_batches is inputs.scored_batches
    assert list_tokens(extended) == list_tokens(add_samples(CORPUS)[1])
    assert list_tokens(extended) != list_tokens(add_samples(CORPUS, seed=1)[1])


def test_own_answers_are_added_only_to_chats_unlike_them():
    inputs, extended = add_samples(tiny_chat.RECORDS)
    assert extended is inputs
    inputs, extended = add_samples([r | {"completion": "w39 w0 w20"} for r in tiny_chat.RECORDS])
    assert len(extended.splits.train) > len(inputs.splits.train)


def test_badly_pruned_chat_model_is_not_met():
    model, records = tiny_chat.build_chat_model(), tiny_chat.RECORDS
    with pytest.warns(PrunusWarning, match="collapsed"):
        result = prunus.compress(model, records, val=records, sparsity=0.9, recover="none")
    assert not result.met and result.report.scoring.kl_divergence > 0.3
    assert result.report.scoring.answers and result.report.scoring.collapse_cause
