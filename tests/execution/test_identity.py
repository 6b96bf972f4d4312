import importlib
import sys

import pytest
import torch

from prunus.data.batch import Batch
from prunus.execution.digest import compute_digest
from prunus.execution.journal import run_step
from prunus.execution.workdir import open_workdir
from prunus.methods import Rewind
from prunus.pipeline import identity
from prunus.pipeline.task_inference import resolve_task

HELPER_SOURCE = """
import functools

OPTIONS = dict(momentum={momentum})

@functools.cache
def get_learning_rate():
    return {learning_rate}

def clip_inputs(inputs):
    return inputs.clamp(max={limit})

class Schedule:
    FACTOR = {factor}
"""
JOB_SOURCE = """
import logging, pathlib, torch
import identity_helpers
from identity_helpers import Schedule, clip_inputs

logger, calls = logging.getLogger(__name__), []

class Model(torch.nn.Linear):
    def forward(self, inputs):
        calls.append(1)
        logger.debug("forward")
        return super().forward(clip_inputs(inputs))

def compute_loss(outputs, targets):
    weight = float(pathlib.Path("weight.txt").read_text())
    return weight * torch.nn.functional.cross_entropy(outputs, targets)

def compute_metric(outputs, targets):
    return float(pathlib.Path("score.txt").read_text())

compute_metric.higher_is_better = True

def create_optimizer(parameters):
    from identity_lazy import DECAY
    lr = identity_helpers.get_learning_rate()
    return torch.optim.SGD(parameters, lr, weight_decay=DECAY, **identity_helpers.OPTIONS)

def adjust_ratio(ratio):
    return [ratio * Schedule.FACTOR for _ in range(1)][0]
"""
DEFAULTS = {"momentum": 0.9, "learning_rate": 0.1, "limit": 100, "factor": 2}
DEFAULTS |= {"weight": 1, "decay": 0, "score": 1}
MODULE_NAMES = ("identity_job", "identity_helpers")


@pytest.fixture
def compute_identity(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def compute_digests(prior_call_count=0, method=None, **overrides):
        values = DEFAULTS | overrides
        (tmp_path / "identity_helpers.py").write_text(HELPER_SOURCE.format(**values))
        (tmp_path / "identity_job.py").write_text(JOB_SOURCE)
        (tmp_path / "identity_lazy.py").write_text(f"DECAY = {values['decay']}")
        (tmp_path / "weight.txt").write_text(str(values["weight"]))
        (tmp_path / "score.txt").write_text(str(values["score"]))
        importlib.invalidate_caches()
        job = importlib.import_module("identity_job")
        job.calls += [1] * prior_call_count
        torch.manual_seed(0)
        model = job.Model(4, 3).eval()
        batches = [Batch((torch.randn(6, 4),), {}, torch.arange(6) % 3, 6) for _ in range(3)]
        task = resolve_task(model, batches, None, job.compute_loss, job.compute_metric)
        settings = (job.compute_loss, job.create_optimizer, job.adjust_ratio, method)
        components = identity.build_job_identity(model, task, batches, batches[0], settings)
        for name in MODULE_NAMES:
            del sys.modules[name]
        return {name: compute_digest(value) for name, value in components.items()}

    return compute_digests


def list_differences(first, second):
    return [name for name in first if first[name] != second[name]]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"prior_call_count": 5}, []),
        ({"momentum": 0.5}, ["code"]),
        ({"learning_rate": 0.2}, ["code"]),
        ({"decay": 0.1}, ["code"]),
        ({"factor": 3}, ["code"]),
        ({"limit": 200}, ["code"]),
        ({"limit": 0}, ["code", "outputs"]),
        ({"weight": 2}, ["outputs"]),
        ({"score": 2}, ["outputs"]),
    ],
)
def test_identity_covers_indirect_dependencies(compute_identity, overrides, expected):
    assert list_differences(compute_identity(), compute_identity(**overrides)) == expected


def test_identity_covers_file_named_by_method(compute_identity):
    method = Rewind(initial="weight.txt")
    before, after = (compute_identity(method=method, weight=weight) for weight in (1, 2))
    assert "settings" in list_differences(before, after)


def test_other_journal_format_restarts(compute_identity, monkeypatch, tmp_path):
    with open_workdir(tmp_path / "work", compute_identity):
        run_step("value", lambda: "old")
    monkeypatch.setattr(identity, "JOURNAL_FORMAT", identity.JOURNAL_FORMAT + 1)
    with (
        pytest.warns(match="differs in its format"),
        open_workdir(tmp_path / "work", compute_identity),
    ):
        assert run_step("value", lambda: "new") == "new"
