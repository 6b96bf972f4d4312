"""transformers' key-value cache as flat tensors, under the names that Optimum uses.

An entry is named "3.key" in a causal model, and "3.decoder.key" or "3.encoder.key" in an
encoder-decoder. Its tensor is (batch, heads, tokens, head size), and layers may differ in heads.
"""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from prunus.errors import import_optional

PAST, PRESENT = "past_key_values.", "present."  # the prefixes of a graph's inputs and outputs


def import_transformers(module: str) -> Any:
    """Return the submodule `module` of transformers."""
    return import_optional(f"transformers.{module}", "text")


def get_cache_argument(generator: Any) -> str:
    """Return the name of the cache among the parameters of `generator.forward`."""
    return "cache" if "cache" in inspect.signature(generator.forward).parameters else PAST[:-1]


def select_entries(values: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Return the `values` whose names start with `prefix`, with that prefix removed."""
    return {name.removeprefix(prefix): v for name, v in values.items() if name.startswith(prefix)}


def create_cache(is_encoder_decoder: bool) -> Any:
    """Return an empty cache that keeps every token. A sliding window is left to the mask."""
    caches = import_transformers("cache_utils")
    if is_encoder_decoder:
        return caches.EncoderDecoderCache(caches.DynamicCache(), caches.DynamicCache())
    return caches.DynamicCache()


def read_cache(cache: Any) -> dict[str, Tensor]:
    """Return the entries of `cache`, in order of layer. An unused layer has none."""
    entries = {
        f"{index}.{attention}{kind}": tensor
        for attention, part in _get_attention_caches(cache).items()
        for index, layer in enumerate(part.layers)
        if layer.is_initialized
        for kind, tensor in (("key", layer.keys), ("value", layer.values))
    }
    return dict(sorted(entries.items(), key=lambda entry: int(entry[0].partition(".")[0])))


def write_cache(cache: Any, entries: Mapping[str, Tensor]) -> None:
    """Replace the layers of `cache` with `entries`, without copying them."""
    layer_class = import_transformers("cache_utils").DynamicLayer
    layer_count = 1 + max(int(name.partition(".")[0]) for name in entries)
    for attention, part in _get_attention_caches(cache).items():
        prefixes = [f"{index}.{attention}" for index in range(layer_count)]
        if not (used := [prefix for prefix in prefixes if f"{prefix}key" in entries]):
            continue
        part.layers = [layer_class() for _ in prefixes]
        for prefix, layer in zip(prefixes, part.layers, strict=True):
            # The cache's length is read from layer 0, even if that block was dropped.
            source = prefix if prefix in used else used[0]
            keys, values = entries[f"{source}key"], entries[f"{source}value"]
            layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values


def _get_attention_caches(cache: Any) -> dict[str, Any]:
    if hasattr(cache, "cross_attention_cache"):
        return {"decoder.": cache.self_attention_cache, "encoder.": cache.cross_attention_cache}
    return {"": cache}
