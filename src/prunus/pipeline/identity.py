"""The values that decide whether a job may resume from a work directory."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import nn

from prunus.config.types import OptimizerFactory
from prunus.data.batch import Batch
from prunus.data.outputs import collect_tensors, run_model_checked
from prunus.execution import ranks
from prunus.execution.dependencies import compute_dependency_digests
from prunus.execution.digest import compute_digest
from prunus.execution.seeding import use_seed
from prunus.measure.machine import get_installed_versions
from prunus.measure.score import Scorer
from prunus.structure.edits import copy_model
from prunus.structure.rules.registry import RULES
from prunus.tasks.task import Task

# Increment when the layout of a work directory changes.
JOURNAL_FORMAT = 2

_PROBE_BATCH_COUNT = 2


def build_job_identity(
    model: nn.Module,
    task: Task,
    batches: Sequence[Batch],
    example: Batch,
    settings: Any,
    optimizer: OptimizerFactory | None = None,
) -> dict[str, Any]:
    """Return, by name, everything that determines the result of compressing `model`.

    `batches` are all the sampled batches. `settings` holds the arguments, including the method
    and the user's callables. `optimizer` is called to compare its hyperparameters.
    """
    identity = {
        # The journal saves classes by import path, so it is valid for one prunus source only.
        "format": (JOURNAL_FORMAT, sorted(Path(__file__).parents[1].rglob("*.py"))),
        "model": model,
        "data": (batches, example),
        # Computed before the probes, which may advance a counter in a callable's closure.
        "settings": compute_digest((settings, type(task), task.metric_name)),
        "environment": (
            get_installed_versions(),
            next(model.parameters()).device.type,
            torch.get_num_threads(),
            torch.get_default_dtype(),
            ranks.get_world_size(),
        ),
    }
    if optimizer:
        parameters = list(copy_model(model, share_weights=True).parameters())
        identity["optimizer"] = _compute_result_digest(
            lambda: [group | {"params": None} for group in optimizer(parameters).param_groups]
        )
    stride = max(len(batches) // _PROBE_BATCH_COUNT, 1)
    probes = [example, *batches[::stride][:_PROBE_BATCH_COUNT]]
    # Ranks may differ in rounding and in globals such as the local rank, so rank 0 decides.
    return identity | ranks.run_on_rank_zero(
        partial(_compute_behavior_digests, model, task, probes, settings)
    )


def _compute_behavior_digests(
    model: nn.Module, task: Task, probes: list[Batch], settings: Any
) -> dict[str, str]:
    """Return digests of the reachable user code and of its results on `probes`.

    The code digest covers branches that no probe takes. The probes cover what inspection cannot
    reach, such as a file that the loss reads.
    """
    roots = {"model": model, "task": task, "settings": settings, "rules": RULES}
    tensors = list(chain(model.parameters(), model.buffers()))
    # The first run triggers lazy imports and fills caches, which later inspections then see.
    results = _run_probes(model, task, probes[1:])
    before = compute_dependency_digests(roots, tensors)
    results += _run_probes(model, task, probes[:1])
    after = compute_dependency_digests(roots, tensors)
    # A variable that the probes modify, such as a call counter, is state and not configuration.
    code = sorted((key[1], value) for key, value in after.items() if before.get(key) == value)
    return {"code": compute_digest(code), "outputs": compute_digest(results)}


def _run_probes(model: nn.Module, task: Task, probes: list[Batch]) -> list[str]:
    """Return digests of the outputs and loss on each of `probes`, and of the score on the first."""
    model_copy, results = copy_model(model, share_weights=True), []
    with use_seed(0), torch.no_grad():
        for probe in probes:
            batch = probe.map_tensors(torch.clone)
            output = run_model_checked(model_copy, batch)
            results.append(compute_digest(collect_tensors(output)))
            results.append(_compute_result_digest(partial(task.compute_loss, output, batch)))
        scored = [probe.map_tensors(torch.clone) for probe in probes[:1]]
        results.append(_compute_result_digest(lambda: Scorer(task, model_copy, scored).baseline))
    return results


def _compute_result_digest(compute: Callable[[], Any]) -> str:
    try:
        return compute_digest(compute())
    except Exception as error:  # For example, a loss without labels, which the job never calls.
        return type(error).__name__
