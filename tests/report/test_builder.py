import copy
from itertools import count

import pytest
import torch
from torch import nn
from wrapped_models import build_wrapped_model, make_batch

import prunus
from prunus.data.batch import Batch
from prunus.measure.latency import Latency
from prunus.measure.score import Scorer
from prunus.pipeline.result import Result
from prunus.report import builder
from prunus.report.schema import SpeedupFactors
from prunus.runtimes.deployed import DeployedModel
from prunus.tasks.task import Task


@pytest.fixture(autouse=True)
def return_distinct_timings(monkeypatch):
    """Simulate noise: successive measurements give 1 ms, 2 ms, 3 ms and so on."""
    milliseconds = count(1)

    def time_calls(calls, **_):
        return [Latency(*[next(milliseconds)] * 3) for _ in calls]

    monkeypatch.setattr(builder, "measure_interleaved_latencies", time_calls)


def create_model(hidden_width=8):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, hidden_width), nn.ReLU(), nn.Linear(hidden_width, 2)).eval()


@pytest.mark.parametrize(
    ("hidden_width", "is_quantized", "expected"),
    [
        (8, False, SpeedupFactors(1, 1, 1)),
        (8, True, SpeedupFactors(1, 1, 1 / 2)),
        (4, False, SpeedupFactors(1, 1 / 2, 1)),
        (4, True, SpeedupFactors(1, 1 / 2, 2 / 3)),
    ],
)
def test_only_changed_stages_are_timed(hidden_width, is_quantized, expected):
    result = DeployedModel(create_model(hidden_width))
    nn.init.zeros_(result.model[0].weight)
    if is_quantized:
        float_result, result = result, copy.copy(result)
        result.float_model = float_result
    example = Batch((torch.ones(1, 4),))
    before, after, gain = builder._measure_latencies(
        DeployedModel(create_model()), result, example, None
    )
    assert gain == expected
    assert before.median_ms / after.median_ms == pytest.approx(gain.pruning * gain.precision)


def test_unchanged_model_has_identical_latencies():
    model, inputs = create_model(), torch.randn(64, 4)
    report = prunus.compress(model, inputs, task="outputs", params=1.0, recover="none").report
    assert report.after.latency_ms == report.before.latency_ms
    assert [layer.ms_after for layer in report.layers] == [
        layer.ms_before for layer in report.layers
    ]


def test_larger_int8_file_is_not_described_as_smaller():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Conv1d(1, 1, 1) for _ in range(3))).eval()
    options = {"task": "outputs", "macs": 1.0, "precision": "int8", "recover": "none"}
    result = prunus.compress(model, torch.randn(64, 1, 8), **options)
    assert result.report.after.bytes > result.report.before.bytes
    assert "int8 is 2.00x slower" in str(result)
    assert "larger" in str(result) and "smaller" not in str(result)


@pytest.mark.parametrize(
    ("runtime", "expected"), [("torch", "original"), ("onnxruntime", "float32")]
)
def test_precision_of_a_half_precision_model_is_that_of_its_file(runtime, expected):
    model, inputs = create_model().bfloat16(), torch.randn(64, 4).bfloat16()
    options = {"task": "outputs", "params": 1.0, "recover": "none", "runtime": runtime}
    report = prunus.compress(model, inputs, **options).report
    assert report.precision == expected
    assert any("bfloat16 weights" in note for note in report.notes) == (expected == "float32")


@pytest.mark.parametrize(
    ("name", "tag", "template"),
    [
        ("cnn", "resize_input", "resizes its input from 48x48 to {size[0]}x{size[1]}."),
        ("vit", "merge_tokens", "Token merging: 65 tokens become"),
        ("bert", "first_token_block", "{module} returns only the first token"),
    ],
)
def test_edit_that_changes_no_weight_is_timed_and_shown(name, tag, template):
    original, edited = map(DeployedModel, build_wrapped_model(name))
    batch, task = make_batch(name, 2), Task()
    comparison = Scorer(task, original, [batch]).compare_model(edited)
    report = builder.build_report(original, edited, batch, task, comparison)
    assert report.gain.pruning == 1 / 2
    edit = next(edit for edit in report.to_dict()["edits"] if edit["edit"] == tag)
    result = Result(edited.model, {}, report)
    assert template.format(**edit) in str(result)
    assert template.format(**edit) in result._repr_html_()
    assert builder.build_report(edited, edited, batch, task, comparison).edits == []
