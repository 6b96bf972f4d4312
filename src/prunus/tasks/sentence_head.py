"""The modules that a sentence-transformers model applies to the output of its transformer."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from prunus.data.batch import Batch
from prunus.data.outputs import find_padding_mask
from prunus.data.sentence_files import (
    MODEL_CONFIG_FILE,
    MODULES_FILE,
    get_sentence_config,
    write_sentence_files,
)
from prunus.errors import PrunusError, import_optional, wrap_errors

# Any other class name could refer to code in the model's directory.
_HEAD_CLASSES = ("Pooling", "Dense", "Normalize", "LayerNorm", "Dropout")


@dataclass(frozen=True, eq=False)
class SentenceHead:
    """Converts token states to sentence embeddings with the frozen `modules`."""

    modules: nn.Sequential
    similarity_name: str
    dimension_count: int | None  # the leading dimensions that are kept
    excluded_prompts: list[list[int]]  # the token ids of prompts that pooling ignores

    def compute_embeddings(self, states: Tensor, batch: Batch) -> Tensor:
        """Return one vector for each sample of `batch`, from the `states` of its tokens."""
        mask = find_padding_mask(states.shape, batch)
        mask = torch.ones_like(states[..., 0]).bool() if mask is None else mask.clone()
        if self.excluded_prompts:
            for row_mask, token_ids in zip(mask, batch.kwargs["input_ids"], strict=True):
                ids = token_ids[row_mask].tolist()
                length = max(len(p) * (ids[: len(p)] == p) for p in self.excluded_prompts)
                row_mask &= row_mask.cumsum(0) > length
        features = {"token_embeddings": states, "attention_mask": mask.long()}
        features = self.modules.to(states)(features)
        return features["sentence_embedding"][:, : self.dimension_count]

    def compute_similarities(self, queries: Tensor, documents: Tensor) -> Tensor:
        """Return the model's similarity of each of `queries` to each of `documents`."""
        functions = import_optional("sentence_transformers", "text").SimilarityFunction
        return functions.to_similarity_fn(self.similarity_name)(queries, documents)


def build_sentence_head(model: nn.Module, tokenizer: Any) -> SentenceHead | None:
    """Return the head that the sentence-transformers files of `model` define, if it has any."""
    entries = get_sentence_config(model, MODULES_FILE)
    if len(entries) < 2:
        return None
    class_names = [entry["type"].rpartition(".")[2] for entry in entries]
    if class_names[:2] != ["Transformer", "Pooling"] or set(class_names[1:]) - set(_HEAD_CLASSES):
        raise PrunusError(
            f"The sentence-transformers modules must be a Transformer, a Pooling and any of "
            f"{', '.join(_HEAD_CLASSES[1:])}; got {', '.join(class_names)}. "
            'Pass task="outputs" to compare the token states.'
        )
    library = import_optional("sentence_transformers.sentence_transformer.modules", "text")
    with (
        wrap_errors("Cannot load the sentence-transformers modules"),
        tempfile.TemporaryDirectory() as directory,
    ):
        write_sentence_files(model, Path(directory))
        modules = nn.Sequential()
        for name, entry in zip(class_names[1:], entries[1:], strict=True):
            options = {"subfolder": entry["path"], "local_files_only": True}
            modules.append(getattr(library, name).load(directory, **options))
    config = get_sentence_config(model, MODEL_CONFIG_FILE)
    excluded_prompts = []
    if tokenizer is not None and not modules[0].include_prompt:
        for prompt in filter(None, (config.get("prompts") or {}).values()):
            ids = tokenizer(prompt.rstrip())["input_ids"]
            excluded_prompts.append(ids[:-1] if ids[-1] in tokenizer.all_special_ids else ids)
    return SentenceHead(
        modules.eval().requires_grad_(False),
        config.get("similarity_fn_name") or "cosine",
        config.get("truncate_dim"),
        excluded_prompts,
    )
