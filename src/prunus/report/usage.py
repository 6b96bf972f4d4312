"""The snippet that runs a saved result. Text from the user enters it only through `repr`."""

import math
from dataclasses import replace

from torch import nn

from prunus.data.batch import Batch
from prunus.data.sentence_files import MODULES_FILE, get_sentence_config
from prunus.report.schema import Report
from prunus.report.usage_inputs import (
    Code,
    SavedResult,
    format_example_arguments,
    format_example_feed,
    format_processor_inputs,
    format_transform_inputs,
)
from prunus.runtimes.deployed import DeployedModel
from prunus.runtimes.registry import get_runtime
from prunus.serialization.manifest import REPORT_JSON_FILE, Manifest
from prunus.tasks.libraries import get_config_value, has_transformers_head

_MAX_INLINE_NAMES_LENGTH = 90
_MAX_NEW_TOKENS = 200
_PLACEHOLDER_COMMENT = "# Replace these inputs with your own, preprocessed like your data."


def format_usage(
    model: nn.Module,
    report: Report,
    manifest: Manifest,
    example: Batch | None,
    deployed: DeployedModel | None,
    directory: str,
) -> str:
    """Return a program that runs `model`, saved in `directory`, in the runtime of `deployed`."""
    saved = SavedResult(model, report, manifest, example, deployed, directory)
    generates = getattr(model, "can_generate", bool)()
    if generates or not manifest.export:  # Then the inputs are tensors, and not arrays.
        saved = replace(saved, deployed=None)
    is_sentence_model = report.task == "embedding" and get_sentence_config(model, MODULES_FILE)
    if is_sentence_model and saved.is_standard_checkpoint and not manifest.export:
        return (
            "from sentence_transformers import SentenceTransformer\n\n"
            f"model = SentenceTransformer({directory!r})\n"
            "print(model.encode('Your text'))"
        )
    if generates and saved.modality:
        parts = [format_processor_inputs(saved), _format_generation(saved)]
    elif saved.modality:
        parts = [format_processor_inputs(saved), _format_prediction(saved, has_processor=True)]
    elif transform := format_transform_inputs(saved):
        parts = [transform, _format_prediction(saved, has_processor=False)]
    else:
        parts = [_format_example_call(saved)]
    parts.insert(0, _format_loading(saved))
    imports = {line for part in parts for line in part.imports}
    blocks = [
        sorted(imports, key=lambda line: (line.startswith("from"), line.lower())),
        *(part.lines for part in parts),
    ]
    return "\n\n".join("\n".join(block) for block in blocks if block)


def _format_loading(saved: SavedResult) -> Code:
    manifest, directory = saved.manifest, saved.directory
    comment = f"# `original` is an unpruned instance of the class {manifest.class_name!r}."
    if saved.deployed:
        import_line, *lines = get_runtime(saved.deployed.runtime).format_usage(directory)
        return Code((import_line,), tuple(lines))
    if manifest.export:
        model_argument = "" if manifest.origin else ", model=original"
        line = f"model = prunus.load_deployed_model({directory!r}{model_argument})"
        return Code(("import prunus",), (line,) if manifest.origin else (comment, line))
    if saved.is_standard_checkpoint and manifest.origin:
        name = manifest.origin.architecture
        line = f"model = {name}.from_pretrained({directory!r})"
        return Code((f"from transformers import {name}",), (line,))
    if manifest.origin:
        return Code(("import prunus",), (f"model = prunus.load({directory!r})",))
    return Code(
        ("import prunus",), (comment, f"model = prunus.load({directory!r}, model=original)")
    )


def _format_generation(saved: SavedResult) -> Code:
    position_count = get_config_value(saved.model, "max_position_embeddings") or math.inf
    options = f"max_new_tokens={int(min(_MAX_NEW_TOKENS, position_count / 2))}"
    if getattr(getattr(saved.model, "generation_config", None), "is_multilingual", False):
        options += f", language={saved.report.settings.get('language', 'en')!r}"
    # A decoder-only model repeats its prompt.
    is_prompt_repeated = not get_config_value(saved.model, "is_encoder_decoder")
    index = "0, inputs['input_ids'].shape[1] :" if is_prompt_repeated else "0"
    lines = (
        f"tokens = model.generate(**inputs, {options})",
        f"print(processor.decode(tokens[{index}], skip_special_tokens=True))",
    )
    return Code((), lines)


def _format_prediction(saved: SavedResult, has_processor: bool) -> Code:
    """Return code that runs the model on `inputs` or `pixels`, and prints the prediction."""
    outputs, decoding = _format_decoding(saved, has_processor)
    variable = outputs or "outputs"
    if saved.deployed:
        names = list(saved.input_shapes)
        feed = f"{{name: inputs[name] for name in {names!r}}}"
        output = outputs and (outputs if has_processor else "output")
        lines = [
            f"feed = {feed if has_processor else f'{{{names[0]!r}: pixels.numpy()}}'}",
            f"{variable} = {get_runtime(saved.deployed.runtime).format_call(output)}",
        ]
        return Code(decoding.imports, (*lines, *decoding.lines))
    call = (
        f"model(**inputs){f'.{outputs}' if outputs else ''}" if has_processor else "model(pixels)"
    )
    lines = ["with torch.no_grad():", f"    {variable} = {call}"]
    return Code(("import torch", *decoding.imports), (*lines, *decoding.lines))


def _format_decoding(saved: SavedResult, has_processor: bool) -> tuple[str | None, Code]:
    """Return the name of the output that the task reads, and code that decodes it.

    The code is valid for both a tensor and an array.
    """
    task, model = saved.report.task, saved.model
    if task == "speech-recognition":
        return "logits", Code((), ("print(processor.decode(logits[0].argmax(-1)))",))
    if task == "embedding" and saved.modality == "text" and has_transformers_head(model, "Model"):
        return "last_hidden_state", _format_pooling(saved)
    if task == "question-answering":
        lines: tuple[str, ...] = (
            "start = int(outputs[0][0].argmax())",
            "end = start + int(outputs[1][0][start:].argmax())",
            "print(processor.decode(inputs['input_ids'][0][start : end + 1]))",
        )
        return None, Code((), lines)
    class_count = get_config_value(model, "num_labels") or getattr(model, "num_classes", None)
    has_logits = not has_processor or has_transformers_head(model, "Classification")
    if task not in ("classification", "multi-label") or not has_logits or class_count == 1:
        return None, Code((), ("print(outputs)",))
    names = _format_class_names(saved, class_count or 0)
    label = "labels[index]" if names.lines else "index"
    if task == "multi-label":
        lines = (f"print([{label} for index, logit in enumerate(logits[0]) if logit > 0])",)
    elif has_transformers_head(model, "TokenClassification"):
        lines = (
            "for token, index in zip(inputs.tokens(0), logits[0].argmax(-1).tolist()):",
            f"    print(token, {label})",
        )
    else:
        lines = ("index = int(logits[0].argmax())", f"print({label})")
    return "logits", Code(names.imports, (*names.lines, *lines))


def _format_pooling(saved: SavedResult) -> Code:
    """Return code that prints the embedding, from sentence-transformers' modules or the mean."""
    entries = get_sentence_config(saved.model, MODULES_FILE)
    modules = [(entry["type"].rpartition(".")[2], entry["path"]) for entry in list(entries)[1:]]
    if not modules or not all(name.isidentifier() for name, _ in modules):
        lines = [
            "vector = (last_hidden_state * inputs['attention_mask'][..., None])[0].sum(0)",
            "print(vector / (vector**2).sum() ** 0.5)",
        ]
        return Code((), tuple(lines))
    lines = [
        "features = {",
        "    'token_embeddings': torch.as_tensor(last_hidden_state).float(),",
        "    'attention_mask': torch.as_tensor(inputs['attention_mask']),",
        "}",
        *(
            f"features = modules.{name}.load({saved.directory!r}, subfolder={path!r})(features)"
            for name, path in modules
        ),
        "print(features['sentence_embedding'][0].detach())",
    ]
    imports = ("import torch", "from sentence_transformers.sentence_transformer import modules")
    return Code(imports, tuple(lines))


def _format_class_names(saved: SavedResult, class_count: int) -> Code:
    """Return code that sets `labels`, or none unless all `class_count` classes have names."""
    names = saved.report.class_names
    if not names or len(names) < class_count:
        return Code()
    if len(repr(names)) <= _MAX_INLINE_NAMES_LENGTH:
        return Code((), (f"labels = {names!r}",))
    path = f"{saved.directory}/{REPORT_JSON_FILE}"
    lines = (f"with open({path!r}) as file:", "    labels = json.load(file)['class_names']")
    return Code(("import json",), lines)


def _format_example_call(saved: SavedResult) -> Code:
    """Return a call on constant inputs, for a model whose preprocessing is unknown."""
    if saved.example is None:
        return Code()
    if saved.deployed:
        call = get_runtime(saved.deployed.runtime).format_call(None)
        lines = [*format_example_feed(saved, saved.example), f"outputs = {call}"]
    else:
        arguments = format_example_arguments(saved.example)
        lines = ["with torch.no_grad():", f"    outputs = model({arguments})"]
    import_line = "import numpy" if saved.deployed else "import torch"
    return Code((import_line,), (_PLACEHOLDER_COMMENT, *lines, "print(outputs)"))
