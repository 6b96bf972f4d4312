"""Loading of settings that hold one tensor per model parameter."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from prunus.errors import PrunusError, summarize_error

TensorSource = str | Path | Mapping[str, Tensor]


def read_tensors(setting: str, source: TensorSource) -> Mapping[str, Tensor]:
    """Return the tensors of `source`, a state dict or a weights file, which `setting` names."""
    state = _read_weights_file(setting, Path(source)) if isinstance(source, str | Path) else source
    if not isinstance(state, Mapping):
        raise PrunusError(f"{setting} must be a state dict or a file that holds one.")
    return state


def match_tensors(state: Mapping[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """Return copies of the tensors of `state` that have the name and shape of a parameter."""
    # A file may hold a tied parameter under any one of its names.
    by_parameter = {
        p: state[n] for n, p in model.named_parameters(remove_duplicate=False) if n in state
    }
    return {
        name: tensor.detach().to(parameter, copy=True)
        for name, parameter in model.named_parameters()
        if isinstance(tensor := by_parameter.get(parameter), Tensor)
        and tensor.shape == parameter.shape
    }


def _read_weights_file(setting: str, path: Path) -> object:
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise PrunusError(f"{setting}: cannot read {path} ({summarize_error(error)}).") from error
