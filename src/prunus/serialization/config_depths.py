"""The fields of a transformers config that set the lengths of its stacks of layers."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from prunus.serialization.config_fields import Changes, ConfigFields, FieldPath
from prunus.structure.edits import Dropped


@dataclass(frozen=True)
class Depth:
    """The config `field` that sets the length of the list `stack`, and its per-layer lists."""

    field: FieldPath
    stack: str
    layer_fields: Mapping[FieldPath, list[Any]]
    is_decoder: bool = False  # of an encoder-decoder model that generates
    layer_runs: tuple[tuple[str, ...], ...] = ()  # each can be dropped as a whole

    def compute_changes(self, model: nn.Module) -> Changes:
        """Return the fields' values for the layers of `model` that are not `Dropped`."""
        return self.truncate_fields(len(self._list_kept_indices(model)))

    def truncate_fields(self, layer_count: int) -> Changes:
        """Return the fields' values for the first `layer_count` layers."""
        lists = {path: items[:layer_count] for path, items in self.layer_fields.items()}
        return {self.field: layer_count, **lists}

    def preserves_layer_types(self, model: nn.Module) -> bool:
        """Return whether each layer of `model` has the same per-layer values after renumbering."""
        pairs = list(enumerate(self._list_kept_indices(model)))
        return all(x[new] == x[old] for x in self.layer_fields.values() for new, old in pairs)

    def _list_kept_indices(self, model: nn.Module) -> list[int]:
        layers = model.get_submodule(self.stack).children()
        return [index for index, layer in enumerate(layers) if not isinstance(layer, Dropped)]


def find_depth_fields(config: ConfigFields, model: Any) -> Iterator[Depth]:
    """Yield a depth for each field of `config` that sets the length of one stack of `model`."""
    lengths = _get_stack_lengths(model)
    has_decoder = model.can_generate() and getattr(model.config, "is_encoder_decoder", False)
    decoder_modules = set(model.get_decoder().modules() if has_decoder else ())
    for path, count in config.list_integer_fields().items():
        if count not in lengths.values():
            continue
        depth, shortened = Depth(path, "", config.list_layer_fields(path)), []
        with suppress(Exception):
            shorter = _get_stack_lengths(config.build_probe_model(depth.truncate_fields(count - 1)))
            shortened = [name for name, n in shorter.items() if n != lengths.get(name, n)]
        if len(shortened) == 1:
            is_decoder = model.get_submodule(shortened[0]) in decoder_modules
            yield replace(depth, stack=shortened[0], is_decoder=is_decoder)


def is_cache_sufficient(config: ConfigFields, depths: Iterable[Depth], changes: Changes) -> bool:
    """Return whether `generate` caches every decoder layer, with `changes` to all of `depths`.

    It reads the cache's layer count from `num_hidden_layers`, which in T5 is the encoder's depth.
    """
    counts = [changes[depth.field] for depth in depths if depth.is_decoder]
    if not counts:
        return True
    decoder_config = config.build_config(changes).get_text_config(decoder=True)
    return max(counts) <= getattr(decoder_config, "num_hidden_layers", max(counts))


def _get_stack_lengths(model: nn.Module) -> dict[str, int]:
    return {name: len(m) for name, m in model.named_modules() if isinstance(m, nn.ModuleList)}
