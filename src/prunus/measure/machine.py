"""The hardware and library versions that a measurement depends on."""

import os
import platform
from contextlib import suppress
from importlib import metadata
from typing import Any

import torch

_LIBRARIES = ("prunus", "torch", "transformers", "timm", "torchvision", "onnxruntime", "openvino")


def get_installed_versions() -> dict[str, str]:
    """Return the versions of Python and of the installed libraries that affect results."""
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def find_active_devices() -> list[torch.device]:
    """Return the accelerator devices on which this process holds memory.

    Other devices are excluded, because synchronizing one would create a context on it.
    """
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return []
    backend = torch.get_device_module(accelerator)
    return [
        torch.device(accelerator.type, index)
        for index in range(backend.device_count())
        # MPS has one device and no `memory_reserved`.
        if not hasattr(backend, "memory_reserved") or backend.memory_reserved(index)
    ]


def describe_hardware() -> dict[str, str]:
    """Return the processor, instruction set, core count, operating system and active GPUs."""
    capabilities: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    hardware = {
        "processor": str(capabilities.get("cpu_name") or platform.machine()),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "cores": str(os.cpu_count()),
        "system": platform.system(),
    }
    gpu_names = {
        torch.get_device_module(device).get_device_name(device)
        for device in find_active_devices()
        if device.type in ("cuda", "xpu")
    }
    if gpu_names:
        hardware["gpu"] = ", ".join(sorted(gpu_names))
    return hardware
