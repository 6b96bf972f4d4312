"""Source code that builds the inputs of a saved result, with its preprocessing."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from prunus.data.batch import Batch
from prunus.data.sentence_files import INPUT_CONFIG_FILE, MODEL_CONFIG_FILE, get_sentence_config
from prunus.errors import import_optional
from prunus.report.schema import Report
from prunus.runtimes.deployed import DeployedModel
from prunus.runtimes.signature import InputSignature
from prunus.serialization.manifest import Manifest
from prunus.tasks.libraries import get_config_value, get_library_class_name

_MODALITIES = {
    "input_ids": "text",
    "pixel_values": "image",
    "input_values": "audio",
    "input_features": "audio",
}
_IMAGE_LINE = "image = ImageOps.exif_transpose(Image.open('photo.jpg')).convert('RGB')"
_IMAGE_IMPORT = "from PIL import Image, ImageOps"
_TORCHVISION_PREFIX = "torchvision:"


@dataclass(frozen=True)
class Code:
    """Import statements, and the `lines` that need them."""

    imports: tuple[str, ...] = ()
    lines: tuple[str, ...] = ()


@dataclass(frozen=True)
class SavedResult:
    """What a snippet is written for. `deployed` is None if the snippet runs in PyTorch."""

    model: nn.Module
    report: Report
    manifest: Manifest
    example: Batch | None
    deployed: DeployedModel | None
    directory: str

    @property
    def input_shapes(self) -> dict[str, list[int | None]]:
        """The inputs of the exported file, with None for each dynamic axis."""
        return getattr(getattr(self.deployed, "session", None), "input_shapes", {})

    @property
    def is_standard_checkpoint(self) -> bool:
        """Whether `from_pretrained` loads the directory."""
        return any(edit.edit == "checkpoint" for edit in self.manifest.edits)

    @property
    def dtype(self) -> torch.dtype:
        """The type of floating-point inputs."""
        tensors = self.example.tree[:2] if self.example and not self.deployed else ((), {})
        values = [*tensors[0], *tensors[1].values()]
        dtypes = (x.dtype for x in values if isinstance(x, Tensor) and x.is_floating_point())
        return next(dtypes, torch.float32)

    @property
    def modality(self) -> str | None:
        """One of "text", "image" and "audio", or None unless the processor gives the inputs."""
        if not self.manifest.processor_files:
            return None
        names = self.example.kwargs if self.example else ()
        if len({_MODALITIES[name] for name in names if name in _MODALITIES}) > 1:
            return None
        return _MODALITIES.get(getattr(self.model, "main_input_name", ""))


def format_processor_inputs(saved: SavedResult) -> Code:
    """Return code that sets `processor`, and the mapping `inputs` for one sample."""
    tensor_type = "np" if saved.deployed else "pt"
    class_name = "AutoTokenizer" if saved.modality == "text" else "AutoProcessor"
    imports = [f"from transformers import {class_name}"]
    lines = [f"processor = {class_name}.from_pretrained({saved.directory!r})"]
    shape = saved.input_shapes.get(getattr(saved.model, "main_input_name", ""), [None, None])
    repeat = f" * {shape[0]}" if (shape[0] or 1) > 1 else ""
    options: dict[str, Any] = {}
    if len(shape) == 2 and shape[1]:
        options = {"padding": "max_length", "truncation": True, "max_length": shape[1]}
    if saved.modality == "image":
        imports.append(_IMAGE_IMPORT)
        lines.append(_IMAGE_LINE)
        arguments = f"images=[image]{repeat}"
    elif saved.modality == "audio":
        imports += ["import soundfile", "from scipy.signal import resample_poly"]
        lines += [
            "rate = getattr(processor, 'feature_extractor', processor).sampling_rate",
            "channels, file_rate = soundfile.read('audio.wav', dtype='float32', always_2d=True)",
            "audio = resample_poly(channels.mean(1), rate, file_rate)",
        ]
        arguments = f"[audio]{repeat}, sampling_rate=rate"
    elif saved.report.task == "causal-lm" and "chat_template.jinja" in (
        saved.manifest.processor_files
    ):
        lines += [
            "messages = [{'role': 'user', 'content': 'Your question.'}]",
            "text = processor.apply_chat_template(messages, tokenize=False, "
            "add_generation_prompt=True)",
        ]
        arguments = f"[text]{repeat}, add_special_tokens=False"
    else:
        config = get_sentence_config(saved.model, MODEL_CONFIG_FILE)
        default_prompt = (config.get("prompts") or {}).get(config.get("default_prompt_name"))
        prefix = saved.report.settings.get("prefix") or default_prompt
        lines.append(f"text = {f'{prefix!r} + ' if prefix else ''}'Your text'")
        arguments = f"[text]{repeat}"
        if saved.report.task in ("question-answering", "reranking"):
            lines[-1:] = ["question, context = 'Your question?', 'The text with the answer.'"]
            arguments = f"[question]{repeat}, [context]{repeat}"
        options = _get_truncation_options(saved) | options
    keywords = "".join(f", {name}={value!r}" for name, value in options.items())
    cast = "" if saved.dtype == torch.float32 else f".to({saved.dtype})"
    lines.append(f"inputs = processor({arguments}{keywords}, return_tensors={tensor_type!r}){cast}")
    return Code((*imports, *(["import torch"] if cast else [])), tuple(lines))


def _get_truncation_options(saved: SavedResult) -> dict[str, Any]:
    """Return the tokenizer's options. Without `max_length`, it uses its own limit if it has one."""
    if saved.report.task == "causal-lm":  # Truncation would remove the end of the prompt.
        return {}
    sentence_limit = get_sentence_config(saved.model, INPUT_CONFIG_FILE).get("max_seq_length")
    requested = saved.report.settings.get("max_length") or sentence_limit
    position_count = get_config_value(saved.model, "max_position_embeddings")
    if requested and position_count and requested < position_count:
        return {"truncation": True, "max_length": requested}
    return {"truncation": True}


def format_transform_inputs(saved: SavedResult) -> Code | None:
    """Return code that sets the tensor `pixels`, if timm or torchvision defines the transform."""
    model, name = saved.model, saved.manifest.name or ""
    arguments = saved.example.args if saved.example else ()
    if len(arguments) != 1 or getattr(arguments[0], "ndim", 0) != 4:
        return None
    if name.startswith(_TORCHVISION_PREFIX):
        import_line = "from torchvision.models import get_model_weights"
        weights = f"get_model_weights({name.removeprefix(_TORCHVISION_PREFIX)!r}).DEFAULT"
        transform = f"{weights}.transforms()"
    elif get_library_class_name(model, "timm.models") and hasattr(model, "pretrained_cfg"):
        config = import_optional("timm.data", "vision").resolve_model_data_config(model)
        if tuple(config["input_size"]) != arguments[0].shape[1:] or config["input_size"][0] != 3:
            return None  # The data had a transform of its own.
        import_line = "from timm.data import create_transform"
        keywords = "".join(f"    {key}={value!r},\n" for key, value in config.items())
        transform = f"create_transform(\n{keywords})"
    else:
        return None
    batch_size = next(iter(saved.input_shapes.values()), [None])[0] or 1
    pixels = f"transform(image).repeat({batch_size}, 1, 1, 1)"
    lines = (
        "# The model's default transform. If your data used another, use that one.",
        f"transform = {transform}",
        _IMAGE_LINE,
        f"pixels = {pixels if batch_size > 1 else 'transform(image).unsqueeze(0)'}"
        + ("" if saved.dtype == torch.float32 else f".to({saved.dtype})"),
    )
    return Code((import_line, _IMAGE_IMPORT), lines)


def format_example_arguments(example: Batch) -> str:
    """Return the arguments of a call with the structure, shapes and types of `example`."""
    keywords = [f"{name}={_format_value(x)}" for name, x in example.kwargs.items()]
    if not all(name.isidentifier() for name in example.kwargs):
        keywords = [f"**{_format_value(example.kwargs)}"]
    return ", ".join([*map(_format_value, example.args), *keywords])


def format_example_feed(saved: SavedResult, example: Batch) -> list[str]:
    """Return the lines that set `feed` to arrays with the shapes and types of `example`."""
    tensors = InputSignature(saved.model).flatten_inputs(example.args, example.kwargs)
    lines = ["feed = {"]
    for name in saved.input_shapes:
        tensor = tensors[name]
        dtype = str(torch.float32 if tensor.is_floating_point() else tensor.dtype)
        array = f"numpy.ones({tuple(tensor.shape)}, {dtype.removeprefix('torch.')!r})"
        lines.append(f"    {name!r}: {array},")
    return [*lines, "}"]


def _format_value(value: Any) -> str:
    """Return an expression like `value`. It holds no tensor's or string's content."""
    if isinstance(value, Tensor):
        dtype = "" if value.dtype == torch.float32 else f", dtype={value.dtype}"
        return f"torch.ones({tuple(value.shape)}{dtype})"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {_format_value(x)}" for key, x in value.items()) + "}"
    if type(value) in (list, tuple):
        items = ", ".join(map(_format_value, value))
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    return repr(value) if value is None or type(value) in (bool, int, float) else "..."
