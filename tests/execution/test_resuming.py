import copy
import errno
import random
import signal
from functools import cache

import pytest
import torch
from long_jobs import (
    JOBS,
    PROCESS_CONTEXT,
    CallCounter,
    run_compression,
    run_until_killed,
    start_process,
)
from method_contexts import Attention, get_trained_model, load_digit_batches

import prunus
from prunus.errors import PrunusWarning
from prunus.execution import journal
from prunus.execution.digest import compute_digest
from prunus.execution.workdir import open_workdir
from prunus.recovery import refit


@cache
def run_uninterrupted(name):
    get_trained_model(JOBS[name][0])
    with CallCounter() as counter:
        return run_compression(name), counter


def assert_identical(result, expected):
    assert result.kept == expected.kept
    rounds = [[(r.macs, r.score, r.steps) for r in x.report.history] for x in (result, expected)]
    assert rounds[0] == rounds[1]
    torch.testing.assert_close(
        result.model.state_dict(), expected.model.state_dict(), rtol=0, atol=0
    )


@pytest.mark.parametrize("seed", range(len(JOBS) + 1))
def test_killed_job_resumes_to_identical_weights(seed, tmp_path):
    name, generator = [*JOBS, "auto"][seed], random.Random(seed)
    expected, full_run = run_uninterrupted(name)
    steps = PROCESS_CONTEXT.Value("i", 0, lock=False)
    kill_point = generator.randint(1, int(0.9 * full_run.call_count)), generator.uniform(0, 0.01)
    process = start_process(run_until_killed, name, tmp_path, *kill_point, steps)
    process.join(120)
    assert process.exitcode == -signal.SIGKILL
    with CallCounter() as resumed_run:
        assert_identical(run_compression(name, workdir=tmp_path), expected)
    assert steps.value + resumed_run.step_count - full_run.step_count in (
        0,
        1,
    )  # A checkpoint follows every step.


def test_interrupted_refit_repeats_one_layer(tmp_path, monkeypatch):
    expected, solved, ridge_fit = run_uninterrupted("refit")[0], [], refit.solve_ridge

    def count_fit(x, *args):
        solved.append(x.shape)
        if len(solved) == interrupt_index:
            raise KeyboardInterrupt
        return ridge_fit(x, *args)

    monkeypatch.setattr(refit, "solve_ridge", count_fit)
    interrupt_index = None
    run_compression("refit")
    layers, solved, interrupt_index = len(solved), [], 2
    with pytest.raises(KeyboardInterrupt):
        run_compression("refit", workdir=tmp_path)
    assert_identical(run_compression("refit", workdir=tmp_path), expected)
    assert len(solved) == layers + 1


class RescaledAttention(Attention):
    def forward(self, x):
        return super().forward(x / 2)


def test_changed_job_restarts(tmp_path):
    original = get_trained_model(Attention)[0]
    perturbed, subclassed = copy.deepcopy(original), copy.deepcopy(original)
    perturbed.q.bias[0] += 1e-3
    subclassed.__class__ = RescaledAttention
    changes = {
        "model": {"model": perturbed},
        "outputs": {"model": subclassed},
        "data": {"data": load_digit_batches()[0][1:11]},
        "settings": {"macs": 0.7},
    }
    for component, change in changes.items():
        run_compression("refit", workdir=tmp_path / component)
        with pytest.warns(PrunusWarning, match=f"differs in its .*{component}"):
            result = run_compression("refit", workdir=tmp_path / component, **change)
        assert_identical(result, run_compression("refit", **change))


def test_function_digest_covers_code_and_closure():
    def create_sgd_factory(learning_rate):
        return lambda parameters: torch.optim.SGD(parameters, lr=learning_rate)

    first, second, third = (compute_digest(create_sgd_factory(lr)) for lr in (0.1, 0.1, 0.2))
    assert first == second != third
    assert compute_digest(lambda x: x + 1) != compute_digest(lambda x: x + 2)


def test_clock_does_not_advance_between_runs(tmp_path, monkeypatch):
    now = [100.0]
    monkeypatch.setattr(journal.time, "monotonic", lambda: now[0])
    with journal.record_steps(tmp_path):
        start_time = journal.sync_clock()
        journal.run_step("work", lambda: now.__setitem__(0, 130.0))
    now[0] = 5.0  # A reboot resets the monotonic clock.
    with journal.record_steps(tmp_path):
        assert journal.sync_clock() == start_time
        journal.run_step("work", pytest.fail)
        now[0] += 2
        assert journal.sync_clock() - start_time == 32


def test_full_disk_only_disables_journal(tmp_path, monkeypatch):
    expected, save, remaining_writes = run_uninterrupted("auto")[0], torch.save, iter(range(8))

    def save_until_disk_full(value, file):
        if next(remaining_writes, None) is None:
            file.write(b"half")
            raise OSError(errno.ENOSPC, "No space left on device")
        save(value, file)

    with monkeypatch.context() as patch, pytest.warns(PrunusWarning, match="No space"):
        patch.setattr(torch, "save", save_until_disk_full)
        assert_identical(run_compression("auto", workdir=tmp_path), expected)
    assert_identical(run_compression("auto", workdir=tmp_path), expected)


def test_corrupt_step_is_named_in_error(tmp_path):
    run_compression("refit", workdir=tmp_path)
    next(tmp_path.glob("*/steps/refit-1.pt")).write_bytes(b"corrupt")
    with pytest.raises(prunus.PrunusError, match=r"refit-1\.pt.*start over"):
        run_compression("refit", workdir=tmp_path)


def test_concurrent_identical_job_is_rejected(tmp_path):
    expect_error = pytest.raises(prunus.PrunusError, match="already running")
    with open_workdir(tmp_path, dict), expect_error, open_workdir(tmp_path, dict):
        pass
