from dataclasses import replace

import pytest
import torch
from method_contexts import build_mlp, get_trained_model, load_digit_batches
from tiny_chat import WORDS, build_chat_model
from torch import nn

import prunus
from prunus.data.batch import Batch
from prunus.pipeline.teacher import match_feature_channels
from prunus.quantization.int8 import find_quantizable_layers, quantize_modules
from prunus.recovery.distill import Distillation
from prunus.runtimes.onnx_runtime import OnnxRuntime
from prunus.runtimes.shape_check import ShapeChecker
from prunus.structure.edits import copy_model


@pytest.fixture(scope="module")
def case():
    train, val = ([(b.args[0], b.target) for b in split] for split in load_digit_batches())
    teacher = get_trained_model(build_mlp)[0]
    first = prunus.compress(teacher, train, val=val, macs=0.4, recover="refit")
    return teacher, first, {"data": train[:8], "val": val}


def test_no_goal_distils_from_the_teacher_and_keeps_the_widths(case, monkeypatch):
    teacher, first, data = case
    teachers, initialize = [], Distillation.__init__
    monkeypatch.setattr(
        Distillation, "__init__", lambda *a, **k: teachers.append(a[2]) or initialize(*a, **k)
    )
    report = prunus.compress(first.model, **data, teacher=teacher, steps=60).report
    torch.testing.assert_close(teachers[0].state_dict(), teacher.state_dict())
    assert report.before.score == first.report.before.score
    assert report.before.macs == first.report.before.macs
    assert report.after.macs == first.report.after.macs
    assert report.after.score > first.report.after.score


@pytest.mark.parametrize("goal", ["macs", "speedup", "max_drop"])
def test_goals_refer_to_the_teacher(case, goal):
    teacher, first, data = case
    before, after = first.report.before, first.report.after
    value = {
        "macs": 0.3,
        "speedup": 1.2 * before.latency_ms / after.latency_ms,
        "max_drop": before.score - after.score + 5,
    }[goal]
    result = prunus.compress(first.model, **data, teacher=teacher, recover="refit", **{goal: value})
    assert result.met and result.report.before.params == before.params
    assert 0.1 * before.macs < result.report.after.macs < after.macs


@pytest.mark.filterwarnings("ignore::prunus.errors.PrunusWarning")
def test_further_training_preserves_sparsity(case):
    teacher, _, data = case
    sparse = prunus.compress(
        teacher, **data, sparsity=0.8, method="magnitude", recover="none"
    ).model
    trained = prunus.compress(sparse, **data, teacher=teacher, steps=14).model
    assert not torch.equal(trained[0].weight, sparse[0].weight)
    assert torch.equal(trained[0].weight == 0, sparse[0].weight == 0)


class Block(nn.Module):
    def __init__(self, inputs):
        super().__init__()
        self.up, self.down = nn.Linear(inputs, 32), nn.Linear(32, 12)

    def forward(self, x):
        return self.down(self.up(x).relu())


@pytest.mark.filterwarnings("ignore::prunus.errors.PrunusWarning")
def test_feature_channels_are_recovered_from_activations():
    torch.manual_seed(0)
    teacher, inputs = nn.Sequential(Block(16), nn.Linear(12, 4)), torch.randn(256, 16)
    result = prunus.compress(
        teacher, inputs, params=0.9, method="magnitude", recover="none", keep="0.up"
    )
    actual = match_feature_channels(teacher, result.model, [Batch((inputs,), size=256)])
    assert actual == {"0.down.bias": result.kept["0.down.bias"]}


@pytest.mark.parametrize(
    ("teacher", "message"),
    [
        ("original", "Invalid teacher"),
        (nn.Linear(64, 10), "must be the original"),
        (nn.Sequential(nn.Linear(64, 3)), "output shape"),
        (nn.Sequential(nn.Linear(5, 10)), "does not accept"),
    ],
)
def test_unrelated_teacher_is_rejected(case, teacher, message):
    with pytest.raises(prunus.PrunusError, match=message):
        prunus.compress(case[1].model, **case[2], teacher=teacher)


def test_export_keeps_int4_weights_and_takes_no_goal():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 128))
    inputs = torch.randn(64, 128)
    packed = prunus.compress(model, inputs, precision="int4", task="outputs").model
    result = prunus.export(packed, inputs, runtime="torch", task="outputs")
    assert result.report.precision == "int4"
    torch.testing.assert_close(result.model.state_dict(), packed.state_dict())
    with pytest.raises(prunus.PrunusError, match="takes no goal; got macs"):
        prunus.export(packed, inputs, runtime="torch", macs=0.5)


def test_export_keeps_the_int8_layers_unless_a_precision_is_given(case):
    _, first, data = case
    layer_names = find_quantizable_layers(first.model)[:1]
    quantized = quantize_modules(copy_model(first.model), layer_names)
    result = prunus.export(quantized, **data, runtime="torch")
    assert (result.report.precision, result.deployed.int8_layers) == ("int8", layer_names)
    result = prunus.export(quantized, **data, runtime="torch", precision="original")
    assert (result.report.precision, result.deployed.int8_layers) == ("original", [])


def test_export_scores_the_runtime_against_pytorch(case, monkeypatch):
    _, first, data = case
    open_session = OnnxRuntime.open_session

    def open_lossy_session(*arguments):
        session = open_session(*arguments)
        return replace(session, run=lambda feed: [1.005 * array for array in session.run(feed)])

    monkeypatch.setattr(OnnxRuntime, "open_session", open_lossy_session)
    monkeypatch.setattr(ShapeChecker, "select_constraints", lambda *_: [])
    report = prunus.export(first.model, **data, runtime="onnxruntime", task="outputs").report
    assert (report.before.score, report.after.score) == pytest.approx((0, 0.5), abs=0.01)


def test_export_of_a_chat_model_generates_no_calibration_samples():
    result = prunus.export(build_chat_model(), [" ".join(WORDS[:8])] * 16, runtime="torch")
    assert not any("own answers" in note for note in result.report.notes)
