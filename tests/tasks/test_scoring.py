import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from sklearn.metrics import f1_score, jaccard_score
from torch import nn

from prunus.data import batch_store
from prunus.data.batch import Batch
from prunus.errors import PrunusError
from prunus.measure.score import Scorer
from prunus.tasks.detection import Detection
from prunus.tasks.entities import extract_entities, parse_entity_tags
from prunus.tasks.infer import infer_task
from prunus.tasks.speech import CtcRecognition
from prunus.tasks.text_metrics import compute_rouge_l, count_word_errors

IDENTITY = nn.Identity()
LABELS = torch.arange(100) % 2
LOGITS = F.one_hot(LABELS).float() * 4 - 1


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


def create_scorer(inputs, target, model=IDENTITY, **options):
    batches = [Batch((inputs,), {}, target, len(inputs))]
    return Scorer(infer_task(model, batches, **options), model, batches)


def negate_first_ten(logits):
    return torch.cat([-logits[:10], logits[10:]])


def test_accuracy_and_paired_interval():
    result = create_scorer(LOGITS, LABELS).compare_model(negate_first_ten)
    assert (result.before, result.after, result.sample_count) == pytest.approx((100, 90, 100))
    assert result.high + 10 == pytest.approx(1.984 * math.sqrt(100 * 9 / 99 + 1), abs=1e-2)
    assert result.worst_classes[0] == ("0", 100, 90, 50)
    assert not result.collapsed


@pytest.mark.parametrize(
    ("minority_count", "error_count", "is_lost"), [(20, 20, True), (20, 6, False), (1, 1, False)]
)
def test_lost_minority_class_is_a_collapse(minority_count, error_count, is_lost):
    labels = (torch.arange(1000) < minority_count).long()
    signs = torch.where(torch.arange(1000) < error_count, -1, 1)[:, None]
    result = create_scorer(F.one_hot(labels) * 4.0 - 1, labels).compare_model(lambda x: x * signs)
    assert result.after >= 98
    assert (result.collapsed, result.is_unacceptable) == (is_lost, is_lost)
    assert result.lost_classes == ["1"] * is_lost


def test_predicting_only_the_larger_class_is_a_collapse():
    labels = (torch.arange(1000) < 400).long()
    logits = F.one_hot(labels * (torch.arange(1000) < 120)) * 4.0 - 1
    result = create_scorer(logits, labels).compare_model(lambda x: x + torch.tensor([9, 0]))
    assert (result.before, result.after, result.lost_classes) == (72, 60, ["1"])


def test_constant_prediction_of_noisy_targets_is_a_collapse():
    signal = torch.randn(500, 1)
    scorer = create_scorer(signal + 10, signal + 10 + torch.randn(500, 1))
    constant = scorer.compare_model(lambda x: torch.full_like(x, 10))
    assert constant.after < 1.6 * constant.before and constant.collapsed
    assert not scorer.compare_model(lambda x: x + 0.4).collapsed


def test_constant_embedding_collapses_despite_high_similarity():
    vectors = torch.randn(100, 16) + 3
    scorer = create_scorer(vectors, None, task="embedding")
    constant = scorer.compare_model(torch.ones_like)
    expected = 100 * F.cosine_similarity(vectors, torch.ones(1, 16)).mean().item()
    assert constant.secondary_scores["similarity"][1] == pytest.approx(expected) and expected > 90
    assert constant.after < 20 and constant.collapsed
    assert not scorer.compare_model(lambda x: 2 * x + 0.5).collapsed


def test_logits_are_found_after_features():
    def run_model(logits):
        return logits.repeat(1, 4).roll(1, dims=1), logits

    model = nn.Identity()
    model.forward = run_model
    scorer = create_scorer(LOGITS, LABELS, model)
    assert (scorer.baseline, scorer.task.class_count) == (100, 2)


def test_torchmetrics_fraction_is_scaled_to_percent():
    metric = torchmetrics.Accuracy("multiclass", num_classes=2)
    scorer = create_scorer(LOGITS, LABELS, metric=metric)
    assert scorer.compare_model(negate_first_ten).after == pytest.approx(90)
    assert scorer.task.get_point_size(50) == 1
    with pytest.raises(PrunusError, match="higher_is_better"):
        create_scorer(LOGITS, LABELS, metric=lambda output, target: 0)


@pytest.mark.parametrize("name", ["accuracy", "hit_rate"])
def test_point_size_is_independent_of_metric_name(name):
    def metric(output, target):
        return 0.5

    metric.__name__, metric.higher_is_better = name, True
    assert create_scorer(LOGITS, LABELS, metric=metric).task.get_point_size(0.5) == 0.005


def test_relative_error_collapses_despite_constant_offset():
    scorer = create_scorer(LOGITS + 1000, None)
    assert scorer.compute_score(lambda x: 1.1 * x) == pytest.approx(10, abs=1e-3)
    constant = scorer.compare_model(lambda x: x.mean(0).expand_as(x))
    assert constant.after < 1 and constant.collapsed
    assert not scorer.compare_model(lambda x: x + 0.1).collapsed


def test_missing_regression_targets_are_excluded():
    targets = LOGITS + 2
    targets[:10] = math.nan
    scorer = create_scorer(LOGITS, targets)
    assert scorer.baseline == pytest.approx(2)
    assert scorer.task.compute_loss(LOGITS, scorer.batches[0]).item() == pytest.approx(4)


def test_non_finite_score_is_unacceptable():
    result = create_scorer(LOGITS, LOGITS + 2).compare_model(lambda x: x * math.nan)
    assert result.collapsed and result.is_unacceptable
    scorer = create_scorer(LOGITS, LOGITS + math.inf)
    assert scorer.compare_model(IDENTITY).is_unacceptable
    assert scorer.task.compute_drop(scorer.baseline, 0) == math.inf


def test_multi_label_f1_matches_scikit_learn():
    logits = torch.randn(400, 6) - 1.5
    labels = logits + 0.3 * torch.randn(400, 6) > 0
    scorer = create_scorer(logits, labels.float())
    result = scorer.compare_model(lambda x: x - 0.2)
    expected = [100 * f1_score(labels, logits > t, average="micro") for t in (0, 0.2)]
    assert [result.before, result.after] == pytest.approx(expected)
    assert -30 < result.low < result.after - result.before < result.high < 30
    assert scorer.compare_model(lambda x: x - 9 * (torch.arange(6) == 2)).lost_classes == ["2"]


@pytest.mark.parametrize("scale", [1, 2])
def test_mean_iou_matches_scikit_learn(scale):
    logits = torch.randn(12, 3, 6, 6)
    resized = F.interpolate(logits, scale_factor=scale, mode="bilinear")
    labels = (resized + torch.randn_like(resized)).argmax(1)
    labels[:, 0] = 255
    scorer = create_scorer(logits, labels)
    predictions = resized.argmax(1)[:, 1:].flatten()
    expected = jaccard_score(labels[:, 1:].flatten(), predictions, average="macro")
    assert scorer.baseline == pytest.approx(100 * expected)
    result = scorer.compare_model(torch.neg)
    assert result.collapsed and -100 < result.low < result.high < 0
    expected_loss = F.cross_entropy(resized, labels, ignore_index=255)
    assert scorer.task.compute_loss(logits, scorer.batches[0]) == pytest.approx(expected_loss)


def test_binary_masks_are_scored_by_mean_iou():
    masks = torch.zeros(4, 1, 4, 4)
    masks[..., 0] = 1
    result = create_scorer(masks * 4 - 2, masks).compare_model(lambda x: x - 9)
    assert (result.before, result.after) == (100, 37.5)


def test_entity_boundaries_follow_conll():
    tags = ["B-A", "I-A", "B-A", "O", "I-B", "I-A", "E-A", "S-A"]
    expected = {("A", 0, 2), ("A", 2, 3), ("B", 4, 5), ("A", 5, 7), ("A", 7, 8)}
    assert extract_entities(tags) == expected


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["o", "b-per", "i_per", "X", "[CLS]"], ["O", "B-per", "I-per", "O", "O"]),
        (["O", "PER-B", "PER-M", "PER-E"], ["O", "B-PER", "I-PER", "E-PER"]),
        (["X", "NOUN", "B"], None),
    ],
)
def test_entity_tag_spellings(names, expected):
    assert parse_entity_tags(names) == expected


def test_entity_f1_requires_exact_boundaries():
    model = nn.Identity()
    model.config = SimpleNamespace(id2label={0: "O", 1: "B-PER", 2: "I-PER"})
    labels = torch.tensor([[1, -100, 2, 0, 1, 0]] * 8)
    logits = F.one_hot(torch.tensor([[1, 0, 2, 0, 1, 2]] * 8)).float() * 4
    scorer = create_scorer(logits, labels, model)
    assert (scorer.task.metric_name, scorer.baseline) == ("entity F1", 50)
    result = scorer.compare_model(lambda x: x + torch.tensor([9.0, 0, 0]))
    assert (result.after, result.lost_classes) == (0, ["PER"])


class SpanModel(nn.Module):
    """Predicts the span from the token 1 to the token 2."""

    def forward(self, input_ids):
        return {"start_logits": (input_ids == 1) * 5.0, "end_logits": (input_ids == 2) * 5.0}


def test_question_answering_f1_and_exact_match():
    input_ids = torch.tensor([[7, 1, 8, 2, 9]] * 3)
    spans = torch.tensor([[1, 3], [1, 1], [9, 9]])  # Exact, partial and truncated answers.
    scorer = create_scorer(input_ids, spans, SpanModel())
    assert (scorer.baseline, scorer.secondary_baselines) == (75, {"exact match": 50})
    output = SpanModel()(input_ids)
    losses = [F.cross_entropy(x[:2], spans[:2, i]) for i, x in enumerate(output.values())]
    assert scorer.task.compute_loss(output, scorer.batches[0]) == pytest.approx(sum(losses) / 2)


@pytest.mark.parametrize(
    ("text", "reference", "error_count", "word_count"),
    [
        ("Don’t stop, now!", "don't stop now", 0, 3),
        ("दिन है", "दान है।", 1, 2),
        ("我爱你", "我恨你。", 1, 3),
        ("กินข้าว", "กันข้าว", 1, 5),
        ("cafe\u0301", "caf\u00e9", 0, 1),
    ],
)
def test_text_metrics_in_several_scripts(text, reference, error_count, word_count):
    assert count_word_errors([text], [reference]) == ([error_count], [word_count])
    assert compute_rouge_l(text, reference) == pytest.approx(1 - error_count / word_count)


def test_baseline_near_chance_is_refused():
    with pytest.raises(PrunusError, match="look wrong"):
        create_scorer(LOGITS, torch.arange(100) // 50).check_baseline()


def test_samples_stay_paired_when_the_data_is_shuffled():
    class ShuffledBatches:
        def __iter__(self):
            yield Batch((LOGITS[torch.randperm(100)],), size=100)

    task = infer_task(IDENTITY, ShuffledBatches(), task="classification")
    assert Scorer(task, IDENTITY, ShuffledBatches()).compute_score(IDENTITY) == 100


def test_ctc_merges_repeats_and_drops_blanks():
    frames = F.one_hot(torch.tensor([[1, 1, 0, 1, 2, 2]])).float()
    batches = [Batch((frames,), {}, torch.tensor([[1, 1, 2, 2, -100]]))]
    assert Scorer(CtcRecognition(True, None, 0), IDENTITY, batches).baseline == 25


def test_map_counts_a_missed_class():
    boxes = torch.tensor([[0.0, 0, 9, 9], [20, 20, 30, 30]])
    detections = {"boxes": boxes[:1], "scores": torch.ones(1), "labels": torch.tensor([0])}
    batches = [Batch(([detections],), {}, [{"boxes": boxes, "labels": torch.tensor([0, 1])}])]
    assert Scorer(Detection(True), IDENTITY, batches).baseline == pytest.approx(50)


def test_score_and_loss_share_one_pass_over_an_offloaded_batch(monkeypatch):
    monkeypatch.setattr(batch_store, "MAX_RESIDENT_BYTES", 0)
    batches, model, calls = (
        [batch_store.BatchStore()(Batch((LOGITS,), {}, LABELS, 100))],
        nn.Identity(),
        [],
    )
    scorer = Scorer(infer_task(model, batches), model, batches)
    model.register_forward_hook(lambda *_: calls.append(1))
    assert scorer.compute_score_and_values(model, lambda output, _: float(output.sum())) == (
        100,
        [200],
    )
    assert len(calls) == 1
