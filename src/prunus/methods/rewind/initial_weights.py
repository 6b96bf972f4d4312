"""θ0 from a state dict, a weights file or a pretrained checkpoint."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from prunus.errors import PrunusError, import_optional, wrap_errors
from prunus.execution.seeding import use_seed
from prunus.methods.rewind.tensor_files import TensorSource, match_tensors, read_tensors
from prunus.structure.edits import copy_model

_WEIGHTS_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")
_CHECKPOINT_FILES = ("model.safetensors", "pytorch_model.bin")
_TORCHVISION_PREFIX = "torchvision:"
_MAX_MISSING_FRACTION = 0.5  # of the parameter count; above it the source is of another model


def load_initial_weights(
    source: TensorSource, model: nn.Module, seed: int
) -> tuple[dict[str, Tensor], list[str]]:
    """Return θ0 for each parameter of `model`, and the names that `source` lacks.

    Those, such as a new classifier's, are initialized by their modules from `seed`.
    """
    parameters = dict(model.named_parameters())
    with use_seed(seed):
        state, initialized = _read_source(source, model)
        initial = match_tensors(state, model)
        missing = [name for name in parameters if name in initialized or name not in initial]
        missing_count = sum(parameters[name].numel() for name in missing)
        if missing_count > _MAX_MISSING_FRACTION * sum(p.numel() for p in parameters.values()):
            raise PrunusError(
                f"initial has no {missing[0]!r} of shape {tuple(parameters[missing[0]].shape)}, "
                "and lacks most of the model's parameters."
            )
        for name in missing:
            if name not in initial:
                initial[name] = _initialize_parameter(model, name)
    return initial, missing


def _read_source(source: TensorSource, model: Any) -> tuple[Mapping[str, Tensor], set[str]]:
    """Return the tensors of `source`, and the names of those that its library initialized."""
    if not isinstance(source, str | Path):
        return read_tensors("initial", source), set()
    path, name = Path(source), str(source)
    if path.is_file() or path.suffix in _WEIGHTS_SUFFIXES:
        return read_tensors("initial", path), set()
    with wrap_errors(f"initial: cannot read the checkpoint {name}"):
        if name.startswith(_TORCHVISION_PREFIX):
            models = import_optional("torchvision.models", "vision")
            weights = models.get_model_weights(name.removeprefix(_TORCHVISION_PREFIX)).DEFAULT
            return weights.get_state_dict(weights_only=True), set()
        if hasattr(model, "from_pretrained") and hasattr(model, "base_model_prefix"):
            # transformers maps a base model's names to those of a model with a head.
            loaded, info = type(model).from_pretrained(
                name,
                config=model.config,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                weights_only=True,
            )
            mismatched = (k if isinstance(k, str) else k[0] for k in info["mismatched_keys"])
            return loaded.state_dict(), {*info["missing_keys"], *mismatched}
        if hasattr(model, "pretrained_cfg") and not path.is_dir():
            timm = import_optional("timm", "vision")
            timm_name = f"hf-hub:{name}" if "/" in name else name
            return timm.create_model(timm_name, pretrained=True).state_dict(), set()
    if files := [path / file for file in _CHECKPOINT_FILES if (path / file).is_file()]:
        return read_tensors("initial", files[0]), set()
    raise PrunusError(
        f"initial: cannot read {name}, which is neither a weights file nor a directory with "
        f"{' or '.join(_CHECKPOINT_FILES)}. Only transformers and timm models take a hub name."
    )


@torch.no_grad()
def _initialize_parameter(model: nn.Module, name: str) -> Tensor:
    """Return a value for the parameter `name` from the `reset_parameters` of its module."""
    module_name, _, attribute = name.rpartition(".")
    module: Any = copy_model(model.get_submodule(module_name))
    if not hasattr(module, "reset_parameters"):
        raise PrunusError(
            f"initial has no {name!r} of shape {tuple(model.get_parameter(name).shape)}, and "
            f"{type(module).__name__} has no reset_parameters() to initialize it with."
        )
    module.reset_parameters()
    return module.get_parameter(attribute).detach()
