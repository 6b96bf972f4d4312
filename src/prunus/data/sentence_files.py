"""The files that sentence-transformers stores beside a transformers checkpoint.

They define the pooling, the normalization and the prompts, and are attached to the model as bytes.
"""

import json
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from prunus.errors import PrunusError, import_optional, wrap_errors

MODULES_FILE = "modules.json"
MODEL_CONFIG_FILE = "config_sentence_transformers.json"
INPUT_CONFIG_FILE = "sentence_bert_config.json"
_MODULE_FILES = ("config.json", "model.safetensors", "pytorch_model.bin")
_MODULE_PATH = re.compile(r"(\d+_\w+)?")
_FILES_ATTRIBUTE = "_prunus_sentence_files"


def get_sentence_files(model: nn.Module) -> Mapping[str, bytes]:
    """Return the sentence-transformers files of `model` by relative path. Most models have none."""
    return vars(model).get(_FILES_ATTRIBUTE, {})


def get_sentence_config(model: nn.Module, file_name: str) -> Any:
    """Return the parsed JSON file `file_name` of `model`, or an empty dict if it has none."""
    return json.loads(get_sentence_files(model).get(file_name, b"{}"))


def attach_sentence_files(model: nn.Module, source: str | Path) -> None:
    """Attach the sentence-transformers files of the directory or Hub name `source` to `model`."""
    with wrap_errors(f"Cannot read the sentence-transformers files of {source}"):
        if (modules := _read_file(source, MODULES_FILE)) is None:
            return
        names = [MODEL_CONFIG_FILE, INPUT_CONFIG_FILE]
        for module in json.loads(modules):
            if not _MODULE_PATH.fullmatch(path := module["path"]):
                raise PrunusError(f"a module path must be a name such as 1_Pooling; got {path!r}")
            if path and not module["type"].endswith(".Transformer"):
                names += [f"{path}/{name}" for name in _MODULE_FILES]
        files = {MODULES_FILE: modules} | {name: _read_file(source, name) for name in names}
    vars(model)[_FILES_ATTRIBUTE] = {name: data for name, data in files.items() if data is not None}


def attach_object_files(model: nn.Module, sentence_model: Any) -> None:
    """Attach the files of the `SentenceTransformer` or `CrossEncoder` object to `model`."""
    with tempfile.TemporaryDirectory() as directory:
        sentence_model.save(directory, create_model_card=False)
        attach_sentence_files(model, directory)


def write_sentence_files(model: nn.Module, directory: Path) -> None:
    """Write the sentence-transformers files of `model`, if any, into `directory`."""
    for name, content in get_sentence_files(model).items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_bytes(content)


def _read_file(source: str | Path, name: str) -> bytes | None:
    if Path(source).is_dir():
        return Path(source, name).read_bytes() if Path(source, name).is_file() else None
    hub = import_optional("huggingface_hub", "text")
    try:
        return Path(hub.hf_hub_download(str(source), name)).read_bytes()
    except hub.errors.EntryNotFoundError:
        return None
