"""Opt-outs from the requests that dependencies send without being asked."""

import os
import sys

_ENVIRONMENT_VARIABLES = {
    # transformers: asks the Hub to convert a checkpoint that has no safetensors file.
    "DISABLE_SAFETENSORS_CONVERSION": "1",
    # huggingface_hub: usage events, and library versions in the user agent.
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # datasets: a request to a download counter on every load.
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "NNCF_CI": "1",
    # Read before every event, so it also covers an OpenVINO or NNCF that was imported earlier.
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    # Read on import only, so `runtimes` also calls `disable_telemetry_events`.
    "ORT_DISABLE_TELEMETRY": "1",
}

# These modules copy their environment variable into a constant on import.
_MODULE_CONSTANTS = (
    ("huggingface_hub.constants", "HF_HUB_DISABLE_TELEMETRY", True),
    ("datasets.config", "HF_UPDATE_DOWNLOAD_COUNTS", False),
)


def disable_telemetry() -> None:
    """Apply the opt-outs to this process, for libraries imported both earlier and later."""
    os.environ.update(_ENVIRONMENT_VARIABLES)
    for module_name, constant_name, value in _MODULE_CONSTANTS:
        if module := sys.modules.get(module_name):
            setattr(module, constant_name, value)
