import json
import os
import subprocess
import sys
from unittest.mock import Mock

import pytest
import torch
from long_jobs import JOBS, CallCounter, run_as_rank, run_compression, start_process
from method_contexts import get_trained_model, load_digit_batches

from prunus.execution import ranks

FACTORY_SOURCE = """
import torch

def build_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.ReLU(), torch.nn.Linear(64, 3))

def load_data():
    return torch.randn(400, 8, generator=torch.Generator().manual_seed(1)).split(32)
"""


def run_two_ranks(*arguments_by_rank):
    processes = [
        start_process(run_as_rank, rank, *args) for rank, args in enumerate(arguments_by_rank)
    ]
    try:
        for process in processes:
            process.join(240)
        return [process.exitcode for process in processes]
    finally:
        for process in processes:
            process.kill()


@pytest.fixture(scope="module")
def rank_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    # Adam would normalize a rounding error in a gradient to a full step.
    arguments = (
        directory,
        list(JOBS),
        {"optimizer": torch.optim.SGD, "workdir": directory / "work"},
    )
    assert run_two_ranks(arguments, arguments) == [0, 0]
    assert not [path.read_text() for path in directory.glob("error-*")]
    return directory


@pytest.mark.parametrize("name", JOBS)
def test_two_ranks_match_single_process(rank_directory, name):
    get_trained_model(JOBS[name][0])
    with CallCounter() as counter:
        expected = run_compression(name, optimizer=torch.optim.SGD)
    for rank in (0, 1):
        kept, weights, score, call_count = torch.load(rank_directory / f"{name}-{rank}.pt")
        assert kept == expected.kept
        torch.testing.assert_close(weights, expected.model.state_dict(), rtol=1e-3, atol=1e-3)
        assert score == pytest.approx(expected.report.after.score)
    assert call_count < counter.call_count
    assert [path.name[-1] for path in rank_directory.glob(f"{name}-saved-by-*")] == ["0"]


def test_killed_rank_raises_error_on_other_rank(tmp_path):
    assert run_two_ranks((tmp_path, ["auto"], {}), (tmp_path, ["auto"], {}, 300)) == [0, -9]
    assert "Another process" in (tmp_path / "error-0").read_text()


@pytest.mark.parametrize(
    ("argument", "cause"), [("data", "their data"), ("val", "different samples")]
)
def test_ranks_with_different_data_are_rejected(tmp_path, argument, cause):
    run_two_ranks(
        *((tmp_path, ["refit"], {argument: load_digit_batches()[0][rank::2]}) for rank in (0, 1))
    )
    assert all(cause in (tmp_path / f"error-{rank}").read_text() for rank in (0, 1))


def test_cli_runs_under_torchrun(tmp_path):
    (tmp_path / "factories.py").write_text(FACTORY_SOURCE)
    launch = "-m torch.distributed.run --nproc-per-node 2 --local-addr 127.0.0.1"
    launch += " --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    job = "-m prunus compress factories.py:build_model --data factories.py:load_data"
    job += " --macs 0.8 --steps 20 -o out --json"
    process = subprocess.run(
        [sys.executable, *launch.split(), *job.split()],
        cwd=tmp_path,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        timeout=240,
    )
    assert process.returncode == 0, process.stderr.decode()
    assert json.loads(process.stdout)["settings"]["processes"] == 2
    assert {path.name for path in tmp_path.iterdir()} - {"__pycache__"} == {"factories.py", "out"}


@pytest.mark.parametrize(
    ("device", "backend", "cuda_indices"),
    [
        ("cpu", "gloo", []),
        (torch.device("cpu"), "gloo", []),
        (None, "cpu:gloo,cuda:nccl", [1]),
        ("cuda:3", "cpu:gloo,cuda:nccl", [3]),
    ],
)
def test_backend_follows_device(monkeypatch, device, backend, cuda_indices):
    for name, value in {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    selected_indices, init_process_group = [], Mock()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", selected_indices.append)
    monkeypatch.setattr(torch.distributed, "init_process_group", init_process_group)
    with ranks.enable_distributed(device):
        init_process_group.assert_called_once_with(backend)
    assert selected_indices == cuda_indices
