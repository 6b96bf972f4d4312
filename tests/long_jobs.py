"""Small jobs that cover every stage, and helpers to run them in child processes."""

import multiprocessing
import os
import signal
import threading
import warnings

import torch
from method_contexts import Attention, Residual, build_mlp, get_trained_model, load_digit_batches
from torch.nn.modules.module import register_module_forward_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

import prunus
from prunus.measure import latency
from prunus.methods import Rewind
from prunus.recovery import checkpoints
from prunus.recovery.optimizers import Muon

JOBS = {
    "auto": (Residual, {"macs": 0.5, "steps": 125}),
    "refit": (Attention, {"macs": 0.6, "recover": "refit", "steps": 0}),
    "sparse": (build_mlp, {"sparsity": 0.7, "recover": "finetune", "steps": 30}),
    "saliency": (build_mlp, {"macs": 0.6, "method": "saliency", "steps": 40}),
    "exact-l0": (Residual, {"macs": 0.6, "method": "exact-l0", "steps": 40}),
    "rewind": (build_mlp, {"sparsity": 0.5, "steps": 60, "recover": "none"}),
}

PROCESS_CONTEXT = multiprocessing.get_context("forkserver")
PROCESS_CONTEXT.set_forkserver_preload(["prunus.api", "sklearn.datasets", "torch._dynamo"])


def run_compression(name, model=None, **overrides):
    """Return the result of the job `name`, with `overrides` applied to its arguments."""
    build, options = JOBS[name]
    original, initial = get_trained_model(build)
    if name == "rewind":
        options = options | {"method": Rewind(initial=initial, guide="multiplicative", ratio=0.3)}
    train, validation = load_digit_batches()
    options = {"data": train[:10], "val": validation, "threads": 1} | options | overrides
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "A goal was not met")
        return prunus.compress(model or original, **options)


def start_process(target, *args):
    """Return a started child process that calls `target(*args)`."""
    process = PROCESS_CONTEXT.Process(
        target=_run_child, args=(target, torch.get_num_threads(), args)
    )
    process.start()
    return process


def _run_child(target, threads, args):
    torch.set_num_threads(threads)  # Trained weights depend on the thread count.
    latency._CALLS_PER_TURN, latency._MAX_ROUNDS, checkpoints.CHECKPOINT_INTERVAL_SECONDS = 1, 5, 0
    target(*args)


class CallCounter:
    """Counts module calls and optimizer steps. May send SIGKILL after call `kill_call_index`."""

    def __init__(self, kill_call_index=None, delay=0.0, on_step=lambda: None):
        self.call_count = self.step_count = 0
        self.kill_call_index, self.delay, self.on_step = kill_call_index, delay, on_step

    def __enter__(self):
        self.hooks = [
            register_module_forward_hook(self._count_call),
            register_optimizer_step_post_hook(self._count_step),
        ]
        return self

    def __exit__(self, *_):
        for hook in self.hooks:
            hook.remove()

    def _count_call(self, *_):
        self.call_count += 1
        if self.call_count == self.kill_call_index:
            threading.Timer(self.delay, os.kill, (os.getpid(), signal.SIGKILL)).start()

    def _count_step(self, optimizer, *_):
        if not isinstance(optimizer, Muon):  # Each Muon step has a matching Adam step.
            self.step_count += 1
            self.on_step()


def run_until_killed(name, workdir, kill_call_index, delay, steps):
    get_trained_model(JOBS[name][0])
    with CallCounter(kill_call_index, delay, lambda: setattr(steps, "value", steps.value + 1)):
        run_compression(name, workdir=workdir)
    # Latency measurement makes a variable number of calls, so `kill_call_index` may not be reached.
    os.kill(os.getpid(), signal.SIGKILL)


def run_as_rank(rank, directory, names, overrides, kill_call_index=None):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group(
        "gloo", f"file://{directory}/rendezvous", rank=rank, world_size=2
    )
    for name in names:
        get_trained_model(JOBS[name][0])
        try:
            with CallCounter(kill_call_index) as counter:
                result = run_compression(name, **overrides)
        except prunus.PrunusError as error:
            (directory / f"error-{rank}").write_text(str(error))
            return
        result.save(directory / f"{name}-saved-by-{rank}")
        outputs = (
            result.kept,
            result.model.state_dict(),
            result.report.after.score,
            counter.call_count,
        )
        torch.save(outputs, directory / f"{name}-{rank}.pt")
