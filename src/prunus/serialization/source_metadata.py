"""The name and the tokenizer or processor that are saved with a model."""

import json
import logging
import tempfile
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from torch import Tensor, nn

from prunus.data.batch import Batch
from prunus.errors import PrunusWarning, import_optional, wrap_errors
from prunus.serialization.paths import strip_paths

logger = logging.getLogger(__name__)

_METADATA_ATTRIBUTE = "_prunus_origin"
_PROCESSOR_CONFIGS = ("processor_config.json", "preprocessor_config.json")
_TOKENIZER_CONFIG = "tokenizer_config.json"
_CONFIG_SUFFIXES = ("config.json", "special_tokens_map.json")
_SPECIAL_TOKEN_IDS = ("pad_token_id", "bos_token_id", "eos_token_id")
_FILE_KEY_SUFFIXES = ("_file", "_files", "_path", "_spm")
_CODE_KEY_SUFFIXES = ("auto_map", "init_inputs", "remote_code")


@dataclass(frozen=True)
class _SourceMetadata:
    name: str | None = None
    processor: Any = None
    files: dict[str, bytes] = field(default_factory=dict)
    # The model's token settings when `processor` or `files` was attached.
    token_settings: dict[str, Any] | None = None
    max_token_id: int = -1
    is_left_padded: bool = False

    def __deepcopy__(self, memo: Any) -> Self:
        return self


def set_source_metadata(
    model: nn.Module,
    *,
    name: str | None = None,
    processor: Any = None,
    files: dict[str, bytes] | None = None,
) -> None:
    """Attach `name`, and a `processor` or its saved `files`, to `model` and its future copies.

    An absolute path in `name` is reduced to its last component.
    """
    metadata = _get_metadata(model)
    if processor is not None or files is not None:
        token_settings = _read_token_settings(getattr(model, "config", None))
        metadata = _SourceMetadata(metadata.name, processor, files or {}, token_settings)
    name = strip_paths(name, "model") if name else metadata.name
    vars(model)[_METADATA_ATTRIBUTE] = replace(metadata, name=name)


def record_tokenization(model: nn.Module, batches: Iterable[Batch]) -> None:
    """Record on `model` how `batches` were tokenized, for saving to compare with the tokenizer."""
    max_token_id, is_left_padded = -1, False
    for batch in batches if hasattr(model, "config") else ():
        inputs = batch.kwargs
        if isinstance(token_ids := inputs.get("input_ids"), Tensor) and token_ids.numel():
            max_token_id = max(max_token_id, int(token_ids.max()))
            mask = inputs.get("attention_mask")
            is_left_padded |= isinstance(mask, Tensor) and mask.ndim == 2 and not mask[:, 0].all()
    if max_token_id >= 0:
        vars(model)[_METADATA_ATTRIBUTE] = replace(
            _get_metadata(model), max_token_id=max_token_id, is_left_padded=is_left_padded
        )


def get_model_name(model: nn.Module) -> str | None:
    """Return the name that `model` was opened by, or None."""
    return _get_metadata(model).name


def get_processor(model: nn.Module) -> Any:
    """Return the tokenizer or processor of `model`, or None. Nothing is downloaded."""
    metadata = _get_metadata(model)
    if metadata.processor is not None:
        return metadata.processor
    if metadata.files:
        return _load_processor_files(metadata.files)
    if source := getattr(getattr(model, "config", None), "_name_or_path", None):
        # `from_pretrained` sets this name, but its processor may never have been downloaded.
        with suppress(Exception):
            hub = import_optional("transformers.utils", "text")
            for name in (*_PROCESSOR_CONFIGS, _TOKENIZER_CONFIG):
                if hub.has_file(source, name, local_files_only=True):
                    return _load_processor(source, tokenizer_only=name == _TOKENIZER_CONFIG)
    return None


def serialize_processor(model: nn.Module) -> dict[str, bytes]:
    """Return the processor files of `model` by name. An outdated tokenizer causes a warning."""
    metadata, processor = _get_metadata(model), get_processor(model)
    if not hasattr(processor, "save_pretrained"):
        return {}
    tokenizer = getattr(processor, "tokenizer", processor)
    if hasattr(tokenizer, "get_vocab"):
        changes = _find_changed_token_settings(model)
        if mismatch := _find_vocabulary_mismatch(tokenizer, changes, metadata):
            _warn_about_tokenizer(f"was not saved: {mismatch}")
            return {}
        if mismatch := _find_settings_mismatch(tokenizer, changes, metadata):
            _warn_about_tokenizer(f"was saved, but is outdated: {mismatch}")
    files = metadata.files
    if not files:
        logger.info("Saving the %s of the model's source checkpoint.", type(processor).__name__)
        with tempfile.TemporaryDirectory() as directory:
            processor.save_pretrained(directory)
            paths = sorted(Path(directory).iterdir())
            files = {path.name: path.read_bytes() for path in paths if path.is_file()}
            # llama.cpp reads the SentencePiece model, which transformers no longer writes.
            vocabulary = Path(getattr(tokenizer, "vocab_file", None) or "")
            if vocabulary.suffix == ".model" and vocabulary.is_file():
                files.setdefault(vocabulary.name, vocabulary.read_bytes())
            if subdirectories := [path.name for path in paths if path.is_dir()]:
                _warn_about_tokenizer(f"was saved without its subdirectories {subdirectories}")
    return {name: _strip_config_paths(name, content) for name, content in files.items()}


def _get_metadata(model: nn.Module) -> _SourceMetadata:
    return vars(model).get(_METADATA_ATTRIBUTE, _SourceMetadata())


def _read_token_settings(config: Any) -> dict[str, Any]:
    if not hasattr(config, "get_text_config"):
        return {}
    text_config = config.get_text_config()
    return {name: getattr(text_config, name, None) for name in ("vocab_size", *_SPECIAL_TOKEN_IDS)}


def _find_changed_token_settings(model: Any) -> dict[str, int]:
    """Return the token settings of `model` that differ from those of its tokenizer's source."""
    config, original = getattr(model, "config", None), _get_metadata(model).token_settings
    if original is None and config is not None:
        with suppress(OSError, ValueError):  # The source has a tokenizer but no readable config.
            source_config = config.from_pretrained(config._name_or_path, local_files_only=True)
            original = _read_token_settings(source_config)
    return {
        name: value
        for name, value in _read_token_settings(config).items()
        if original and isinstance(value, int) and value != original[name]
    }


def _find_vocabulary_mismatch(
    tokenizer: Any, changes: dict[str, int], metadata: _SourceMetadata
) -> str | None:
    token_count = max(tokenizer.get_vocab().values(), default=-1) + 1
    if metadata.max_token_id >= token_count:
        return f"it has {token_count:,} tokens, but the data has the id {metadata.max_token_id:,}"
    if changes.get("vocab_size", token_count) != token_count:
        return f"it has {token_count:,} tokens, but vocab_size is now {changes['vocab_size']:,}"
    return None


def _find_settings_mismatch(
    tokenizer: Any, changes: dict[str, int], metadata: _SourceMetadata
) -> str | None:
    for name in _SPECIAL_TOKEN_IDS:
        if name in changes and changes[name] != getattr(tokenizer, name):
            return f"its {name} is {getattr(tokenizer, name)}, but the model's is {changes[name]}"
    if metadata.is_left_padded and tokenizer.padding_side != "left":
        return "its padding_side is 'right', but the data is padded on the left"
    return None


def _warn_about_tokenizer(problem: str) -> None:
    warnings.warn(
        f"The tokenizer of the model's source checkpoint {problem}. "
        "Call tokenizer.save_pretrained(path) with your own tokenizer on the saved directory.",
        PrunusWarning,
        stacklevel=5,
    )


def _strip_config_paths(file_name: str, content: bytes) -> bytes:
    """Return `content` without absolute paths, if `file_name` is a JSON config."""
    if not file_name.endswith(_CONFIG_SUFFIXES):
        return content
    config = json.loads(content)
    # transformers finds a vocabulary file in the directory only if the config does not name it.
    stripped = {
        key: value
        for key, value in strip_paths(config).items()
        if value == config[key] or not _is_file_key(key)
    }
    return content if stripped == config else json.dumps(stripped, indent=2).encode()


def _is_file_key(key: str) -> bool:
    return key.endswith(_FILE_KEY_SUFFIXES) or key in ("vocab", "merges")


def _drop_external_references(config: dict[str, Any]) -> dict[str, Any]:
    """Return `config` without the keys that direct transformers to other files or remote code."""
    return {
        key: value
        for key, value in config.items()
        if not _is_file_key(key) and not key.endswith(_CODE_KEY_SUFFIXES)
    }


def _load_processor_files(files: dict[str, bytes]) -> Any:
    with (
        wrap_errors("Cannot load the saved tokenizer or processor"),
        tempfile.TemporaryDirectory() as directory,
    ):
        for name, content in files.items():
            if name.endswith(_CONFIG_SUFFIXES):
                config = json.loads(content, object_hook=_drop_external_references)
                content = json.dumps(config).encode()
            Path(directory, name).write_bytes(content)
        tokenizer_only = files.keys().isdisjoint(_PROCESSOR_CONFIGS)
        return _load_processor(directory, tokenizer_only=tokenizer_only)


def _load_processor(source: str, *, tokenizer_only: bool) -> Any:
    transformers = import_optional("transformers", "text")
    auto_class = transformers.AutoTokenizer if tokenizer_only else transformers.AutoProcessor
    return auto_class.from_pretrained(source, local_files_only=True, trust_remote_code=False)
