"""The memory that a job needs, so that one that cannot fit is refused before it starts."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil
import torch
from torch import nn

from prunus.config.compression import CompressionConfig
from prunus.errors import PrunusError
from prunus.execution import ranks

# The sum of the bounds on Gram matrices, paused activations and one layer's regression.
_MAX_WORKING_BYTES = 4 * 2**30
_WORKING_BYTES_PER_WEIGHT_BYTE = 16
_CGROUP_ROOT, _CGROUP_MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def estimate_required_bytes(model: nn.Module, trains: bool) -> int:
    """Return the bytes beyond `model`: two pruned copies, and a refit or, if it `trains`, that."""
    weight_bytes = sum(p.nbytes for p in model.parameters())
    working_bytes = min(_MAX_WORKING_BYTES, _WORKING_BYTES_PER_WEIGHT_BYTE * weight_bytes)
    # Training holds the best weights, the gradients and Adam's two moments. 16-bit weights also
    # have float32 copies with their own gradients.
    state_bytes = sum(p.numel() * (8 + 8 * (p.element_size() < 4)) for p in model.parameters())
    training_bytes = 2 * weight_bytes + state_bytes + working_bytes // 2
    return 2 * weight_bytes + max(working_bytes, trains * training_bytes)


def measure_free_bytes(device: torch.device) -> int:
    """Return the bytes that this process can still allocate on `device`."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    resident = psutil.Process().memory_info().rss
    cgroup_free = (limit - resident for limit in _read_cgroup_limits())
    return min([psutil.virtual_memory().available, *cgroup_free])


def _read_cgroup_limits() -> Iterator[int]:
    """Yield the memory limits of this process's cgroup and its ancestors, in v1 and v2."""
    if not _CGROUP_MEMBERSHIP.exists():
        return
    for line in _CGROUP_MEMBERSHIP.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        file_name = "memory.limit_in_bytes" if controllers else "memory.max"
        group = Path(path.lstrip("/"))
        # A container mounts its own group as the root, so the path may not exist below it.
        for directory in (group, *group.parents):
            with suppress(OSError, ValueError):  # v2 writes "max" for no limit
                yield int((_CGROUP_ROOT / controllers / directory / file_name).read_text())


def fit_to_memory(
    model: nn.Module, config: CompressionConfig, *, is_one_shot: bool
) -> tuple[CompressionConfig, list[str]]:
    """Return `config` and no notes if the job fits in memory, or raise a `PrunusError`.

    If the method `is_one_shot` and only its default training does not fit, return a configuration
    that refits instead, with a note.
    """
    device = next(model.parameters()).device
    free_bytes = min(ranks.gather_values(measure_free_bytes(device)))
    trains = config.trains or not is_one_shot
    required_bytes = estimate_required_bytes(model, trains)
    if required_bytes <= free_bytes:
        return config, []
    shortage = (
        f"about {required_bytes / 1e9:.1f} GB more memory, and {free_bytes / 1e9:.1f} GB is free"
    )
    refit_fits = is_one_shot and estimate_required_bytes(model, trains=False) <= free_bytes
    if not refit_fits or config.recover is not None or config.steps is not None:
        advice = ' method="auto" with recover="refit" needs less.' if trains else ""
        raise PrunusError(f"This job needs {shortage} on {device}.{advice}")
    note = f"The model was refitted and not trained: training needs {shortage}."
    return replace(config, recover="refit"), [note]
