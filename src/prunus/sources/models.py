"""Open models by specification, with `weights_only` unpickling and without remote code."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_model as load_safetensors
from torch import nn

from prunus.data.sentence_files import attach_sentence_files
from prunus.errors import PrunusError, import_optional, wrap_errors
from prunus.serialization.loading import is_result_directory, load
from prunus.serialization.source_metadata import set_source_metadata
from prunus.sources.factories import call_factory, is_factory

_TORCHVISION_PREFIX = "torchvision:"


def open_model(spec: str, weights: str | None = None) -> nn.Module:
    """Return the model that `spec` (MODEL) and `weights` (--weights) name, in evaluation mode."""
    if is_factory(spec):
        model = call_factory(spec)
        if not isinstance(model, nn.Module):
            raise PrunusError(f"{spec}() returned a {type(model).__name__}, not a torch.nn.Module.")
        return (model if weights is None else _load_weights(model, weights)).eval()
    if weights is not None:
        raise PrunusError("--weights requires a MODEL of the form file.py:factory.")
    if is_result_directory(spec):
        return load(spec)
    if Path(spec).is_file():
        raise PrunusError(
            f"{spec} is a file, and weights do not define an architecture. "
            f"Use: file.py:factory --weights {spec}"
        )
    if Path(spec).is_dir() and not Path(spec, "config.json").is_file():
        results = sorted(str(path) for path in Path(spec).iterdir() if is_result_directory(path))
        advice = f" Name one of the results in it: {', '.join(results)}." if results else ""
        raise PrunusError(f"{spec} is not a model: it has no config.json or prunus.json.{advice}")
    with wrap_errors(f"Cannot open the model {spec}"):
        if spec.startswith(_TORCHVISION_PREFIX):
            models = import_optional("torchvision.models", "vision")
            model = models.get_model(spec.removeprefix(_TORCHVISION_PREFIX), weights="DEFAULT")
        else:
            model = _load_hub_model(spec)
    set_source_metadata(model, name=spec)
    return model.eval()


def get_torchvision_weights(name: str | None) -> Any:
    """Return the default weights enum member if `name` is `torchvision:NAME`, or else None."""
    if name is None or not name.startswith(_TORCHVISION_PREFIX):
        return None
    models = import_optional("torchvision.models", "vision")
    return models.get_model_weights(name.removeprefix(_TORCHVISION_PREFIX)).DEFAULT


def _load_weights(model: nn.Module, weights: str) -> nn.Module:
    if Path(weights).is_dir():
        return load(weights, model=model)
    with wrap_errors(f"Cannot load the weights {weights}"):
        if weights.lower().endswith(".safetensors"):
            missing, unexpected = load_safetensors(model, weights, strict=False)
        else:
            state = torch.load(weights, map_location="cpu", weights_only=True)
            missing, unexpected = model.load_state_dict(
                state.get("state_dict", state), strict=False
            )
        for problem, names in (("missing keys", missing), ("unexpected keys", unexpected)):
            if names:
                raise PrunusError(f"{problem} {', '.join(sorted(names)[:3])}")
    return model


def _load_hub_model(spec: str) -> nn.Module:
    is_local = Path(spec).is_dir()
    if is_local:
        config_path = Path(spec, "config.json")
    elif spec.startswith((".", "/", "~")):
        raise PrunusError("no such directory")
    else:
        config_path = Path(
            import_optional("huggingface_hub", "text").hf_hub_download(spec, "config.json")
        )
    config = json.loads(config_path.read_bytes())
    if "architecture" in config and "model_type" not in config:
        source = "local-dir" if is_local else "hf-hub"
        return import_optional("timm", "vision").create_model(f"{source}:{spec}", pretrained=True)

    transformers = import_optional("transformers", "text")
    architecture = (config.get("architectures") or ["AutoModel"])[0]
    model_class = getattr(transformers, architecture, None)
    is_builtin = isinstance(model_class, type) and issubclass(
        model_class, transformers.PreTrainedModel
    )
    if not is_builtin and architecture != "AutoModel":
        raise PrunusError(
            f"transformers has no {architecture}, and prunus runs no code from a model directory. "
            "Build it in your own file.py:factory"
        )
    assert model_class is not None
    model = model_class.from_pretrained(spec, trust_remote_code=False, weights_only=True)
    attach_sentence_files(model, spec)
    try:
        processor = transformers.AutoProcessor.from_pretrained(spec, trust_remote_code=False)
    except (OSError, ValueError):
        return model  # A data factory can still provide its batches.
    set_source_metadata(model, processor=processor)
    return model
