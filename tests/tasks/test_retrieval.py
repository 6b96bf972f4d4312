import itertools
import json
import random

import numpy as np
import pytest
import tiny_sources as tiny
import torch
import transformers as hf
from scipy.spatial.distance import cdist
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import prunus
from prunus.data.batch import Batch
from prunus.errors import PrunusError
from prunus.measure.score import Scorer
from prunus.pipeline.inputs import copy_for_evaluation, read_data
from prunus.pipeline.task_inference import resolve_task
from prunus.sources.models import open_model
from prunus.tasks.embedding import Embedding
from prunus.tasks.reranking import Reranking

TEXTS = ["bad", "a film", "a good film", "a good good bad film " * 3]
PROMPTS = {"query": "good , ", "document": "bad bad , "}


def build_sentence_model(directory, pooling_mode="cls", include_prompt=True, **options):
    path = tiny.save_text_model(directory / "bert", hf.BertModel, initializer_range=0.3)
    layers = [
        modules.Transformer(path, max_seq_length=12),
        modules.Pooling(16, pooling_mode, include_prompt),
        modules.Dense(16, 8),
    ]
    return SentenceTransformer(modules=layers, prompts=PROMPTS, device="cpu", **options)


@torch.no_grad()
def compute_predictions(model, data):
    batches = list(read_data(data, model))
    task = resolve_task(model, batches, None, None, None)
    return task, torch.cat([task.compute_predictions(model, batch) for batch in batches])


@pytest.mark.parametrize(
    ("pooling_mode", "include_prompt", "similarity"),
    [("cls", True, "cosine"), ("mean", False, "dot"), ("lasttoken", True, "cosine")],
)
def test_embeddings_equal_the_librarys(tmp_path, pooling_mode, include_prompt, similarity):
    library_model = build_sentence_model(
        tmp_path, pooling_mode, include_prompt, similarity_fn_name=similarity
    )
    library_model.save(str(tmp_path / "saved"), create_model_card=False)
    options = {"normalize_embeddings": similarity == "cosine", "convert_to_tensor": True}
    expected = torch.cat(
        [
            library_model.encode_query(TEXTS[:1], **options),
            library_model.encode_document(TEXTS[1:], **options),
        ]
    )
    for model in (copy_for_evaluation(library_model), open_model(str(tmp_path / "saved"))):
        _, actual = compute_predictions(model, [{"query": TEXTS[0], "passages": TEXTS[1:]}])
        torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)


def test_unknown_modules_are_refused(tmp_path):
    build_sentence_model(tmp_path).save(str(tmp_path / "saved"), create_model_card=False)
    path = tmp_path / "saved" / "modules.json"
    entries = json.loads(path.read_text())
    path.write_text(json.dumps([*entries[:2], entries[2] | {"type": "custom.Head"}]))
    with pytest.raises(PrunusError, match="got Transformer, Pooling, Head"):
        compute_predictions(open_model(str(tmp_path / "saved")), TEXTS)
    path.write_text(json.dumps([entries[0], entries[1] | {"path": "../bert"}]))
    with pytest.raises(PrunusError, match="module path"):
        open_model(str(tmp_path / "saved"))


def test_recall_matches_a_direct_search():
    vectors = torch.randn(200, 16, generator=torch.Generator().manual_seed(0))
    batches = [Batch((chunk,), size=len(chunk)) for chunk in vectors.split(64)]
    comparison = Scorer(Embedding(), lambda x: x, batches).compare_model(torch.tanh)
    before, after = (cdist(v, v, "cosine").argsort(1)[:, 1:11] for v in (vectors, vectors.tanh()))
    expected = 10 * np.mean([len({*a} & {*b}) for a, b in zip(before, after, strict=True)])
    assert comparison.before == 100 and comparison.after == pytest.approx(expected)
    assert comparison.low < expected - 100 < comparison.high < 0


def test_duplicate_texts_do_not_lower_recall():
    vectors = torch.randn(5, 16, generator=torch.Generator().manual_seed(0)).repeat(20, 1)
    scorer = Scorer(Embedding(), lambda x: x, [Batch((vectors,), size=100)])
    assert scorer.compute_score(lambda x: x + 1e-3 * torch.randn_like(x)) == 100


def test_rank_agreement_is_within_each_query():
    token_ids = torch.tensor([[2, query, 3, p] for query in (5, 6) for p in range(4)])
    batches = [Batch((), {"input_ids": token_ids}, size=8)]
    scorer = Scorer(Reranking(3), lambda input_ids: input_ids[:, 3:].float(), batches)

    def compute_agreement(scores):
        return scorer.compute_score(lambda input_ids: torch.tensor(scores).float()[:, None])

    assert compute_agreement([0, 1, 2, 3, 10, 11, 12, 13]) == 100
    assert compute_agreement([1, 0, 2, 3, 0, 1, 2, 3]) == pytest.approx(100 * 11 / 12)
    assert compute_agreement([0] * 8) == 50


def test_cross_encoder_scores_equal_the_librarys(tmp_path):
    config = hf.BertConfig(
        vocab_size=11, intermediate_size=16, num_labels=1, initializer_range=0.3, **tiny.SIZES
    )
    tokenizer = hf.BertTokenizer(vocab={word: index for index, word in enumerate(tiny.WORDS)})
    path = tiny.save_model(tmp_path, hf.BertForSequenceClassification, config, tokenizer)
    library_model = CrossEncoder(path, activation_fn=torch.nn.Identity(), device="cpu")
    pairs = [("film", text) for text in TEXTS]
    task, actual = compute_predictions(copy_for_evaluation(library_model), pairs)
    assert task.metric_name == "rank agreement" and len(actual[:, 1].unique()) == 1
    np.testing.assert_allclose(actual[:, 0], library_model.predict(pairs), atol=1e-5)
    with pytest.raises(PrunusError, match="a query and a passage"):
        compute_predictions(copy_for_evaluation(library_model), TEXTS)


def test_sentence_transformer_is_compressed_within_max_drop(tmp_path):
    texts = [" ".join(words) for words in itertools.product(tiny.WORDS[5:9], repeat=4)]
    random.Random(0).shuffle(texts)
    model = build_sentence_model(tmp_path, "mean")
    result = prunus.compress(model, texts[:150], val=texts[150:], macs=0.8, max_drop=25, steps=4)
    report = result.report
    assert report.scoring.metric == "recall at 10" and report.met
    assert 75 <= report.after.score < 100
    before = model.encode(texts[150:])
    model[0].model = result.model
    after = model.encode(texts[150:])
    neighbors = (cdist(v, v, "cosine").argsort(1)[:, 1:11] for v in (before, after))
    recall = 10 * np.mean([len({*a} & {*b}) for a, b in zip(*neighbors, strict=True)])
    assert report.after.score == pytest.approx(recall, abs=0.5)
