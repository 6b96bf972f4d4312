import pytest
import torch
import torch.nn.functional as F
from torch import nn

import prunus
from prunus.data.batch import Batch
from prunus.errors import PrunusError
from prunus.measure.score import Scorer
from prunus.tasks.infer import infer_task, infer_task_pair

IDENTITY = nn.Identity()
LOGITS = 3 * torch.randn(120, 3, generator=torch.Generator().manual_seed(0))
LABELS = LOGITS.argmax(1)
SCORES = LOGITS[:, :1]


def split_batches(outputs, labels=None):
    return [
        Batch((outputs[i : i + 8],), {}, None if labels is None else labels[i : i + 8], 8)
        for i in range(0, len(outputs), 8)
    ]


def evaluate_outputs(outputs, labels=None, **options):
    batches = split_batches(outputs, labels)
    task = infer_task(IDENTITY, batches, **options)
    return task.metric_name, Scorer(task, IDENTITY, batches).baseline


LABEL_FORMS = {
    "indices": (LOGITS, LABELS, "accuracy"),
    "float indices": (LOGITS, LABELS.float(), "accuracy"),
    "one-hot": (LOGITS, F.one_hot(LABELS), "accuracy"),
    "smoothed": (LOGITS, 0.9 * F.one_hot(LABELS) + 0.1 / 3, "accuracy"),
    "smoothed, sum above 1": (LOGITS, 0.8 * F.one_hot(LABELS) + 0.1, "accuracy"),
    "soft": (LOGITS, LOGITS.softmax(1), "accuracy"),
    "from -1": (LOGITS, LABELS - 1, "accuracy"),
    "ignored -1": (LOGITS, LABELS.where(LOGITS[:, 0] < 2, -1), "accuracy"),
    "binary": (SCORES, SCORES > 0, "accuracy"),
    "binary signs": (SCORES, SCORES.sign(), "accuracy"),
    "binary smoothed": (SCORES, 0.9 * (SCORES > 0) + 0.05, "accuracy"),
    "binary soft": (SCORES, SCORES.sigmoid(), "accuracy"),
    "multi-label": (LOGITS, (LOGITS > 0).float(), "F1"),
    "multi-label with NaN": (LOGITS, (LOGITS > 0).float().where(LOGITS < 3, torch.nan), "F1"),
    "dense": (LOGITS.view(120, 3, 1, 1).expand(-1, -1, 2, 2), LABELS.view(-1, 1, 1), "mIoU"),
}


@pytest.mark.parametrize("form", LABEL_FORMS)
def test_label_forms_are_read_in_any_order(form):
    outputs, labels, metric_name = LABEL_FORMS[form]
    labels = labels.expand(-1, 2, 2) if form == "dense" else labels
    order = outputs.flatten(1)[:, 0].argsort()
    for indices in (torch.arange(120), order, order.flip(0)):
        assert evaluate_outputs(outputs[indices], labels[indices]) == (metric_name, 100)


@pytest.mark.parametrize("form", LABEL_FORMS)
def test_losses_are_differentiable_in_float64(form):
    outputs, labels, _ = LABEL_FORMS[form]
    labels = labels.expand(-1, 2, 2) if form == "dense" else labels
    batches = split_batches(outputs.double(), labels)
    task, batch, generator = infer_task(IDENTITY, batches), batches[0], torch.Generator()
    output = batch.args[0].clone().requires_grad_()
    assert task.compute_loss(output, batch) < task.compute_loss(-output, batch)
    for loss in (
        task.compute_loss(output, batch),
        task.compute_distillation_loss(output, output / 2, batch),
        task.compute_sensitivity_loss(output, batch, generator.manual_seed(0)),
    ):
        assert loss.dtype == torch.float64
        assert 0 < torch.autograd.grad(loss, output)[0].norm() < torch.inf


def test_soft_labels_train_with_their_probabilities():
    batches = split_batches(LOGITS, (LOGITS / 2).softmax(1))
    loss = infer_task(IDENTITY, batches).compute_loss(LOGITS[:8], batches[0])
    assert loss == pytest.approx(F.cross_entropy(LOGITS[:8], batches[0].target))


def test_regression_with_leading_zero_targets():
    targets = (SCORES / 9).clamp(0, 0.99).sort(0).values
    assert evaluate_outputs(targets + 0.01, targets) == ("RMSE", pytest.approx(0.01, rel=1e-3))


def test_least_squares_fit_to_binary_targets_is_regression():
    targets = (SCORES > 0).float()
    assert evaluate_outputs(targets + 0.1, targets) == ("RMSE", pytest.approx(0.1))


def test_errors_on_the_class_minus_one_are_counted():
    logits = torch.tensor([[0.0, 2.0]] * 120)
    assert evaluate_outputs(logits, torch.tensor([1, 1, 1, -1] * 30)) == ("accuracy", 75)


@pytest.mark.parametrize(
    ("outputs", "labels"), [(LOGITS, torch.full((120,), -1)), (SCORES, LABELS - 1)]
)
def test_ambiguous_negative_labels_are_refused(outputs, labels):
    with pytest.raises(PrunusError, match=r"-1.* ambiguous"):
        evaluate_outputs(outputs, labels)


def test_splits_share_one_label_encoding():
    logits = torch.tensor([[0.0, 2.0]] * 8)
    train, validation = (split_batches(logits, torch.full((8,), label)) for label in (1, -1))
    _, task = infer_task_pair(IDENTITY, train, validation)
    assert Scorer(task, IDENTITY, validation).baseline == 0


def test_validation_labels_identify_the_unlabelled_task():
    tasks = infer_task_pair(IDENTITY, split_batches(LOGITS), split_batches(LOGITS, LABELS))
    assert [task.metric_name for task in tasks] == ["agreement", "accuracy"]


def test_unlabelled_model_is_a_classifier_only_on_evidence():
    assert evaluate_outputs(LOGITS)[0] == "relative error"
    assert evaluate_outputs(LOGITS, task="classification")[0] == "agreement"
    assert evaluate_outputs(LOGITS.softmax(1))[0] == "agreement"
    assert evaluate_outputs(LOGITS.log_softmax(1))[0] == "agreement"


def test_labels_may_be_a_list_of_numbers():
    model = nn.Linear(3, 3)
    labels = model(LOGITS).argmax(1).tolist()
    assert prunus.evaluate(model, [(LOGITS, labels)])["score"] == 100
