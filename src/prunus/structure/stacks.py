"""Stacks of layers, in which removing a layer renumbers the later ones."""

from collections.abc import Mapping

from torch import nn

from prunus.structure.edits import Dropped, is_inside_modules, qualify_name

_SOURCE_NAME_ATTRIBUTE = "_prunus_source_name"


def find_renumbered_layers(model: nn.Module) -> dict[str, str]:
    """Map each layer of a stack with `Dropped` layers to its name after those are removed."""
    names: dict[str, str] = {}
    for path, stack in model.named_modules():
        if isinstance(stack, nn.ModuleList) and any(isinstance(m, Dropped) for m in stack):
            kept = (index for index, layer in enumerate(stack) if not isinstance(layer, Dropped))
            names |= {f"{path}.{old}": f"{path}.{new}" for new, old in enumerate(kept)}
    return names


def rename_path(path: str, names: Mapping[str, str]) -> str:
    """Return the dotted `path` with the prefix that is a key of `names` replaced by its value."""
    prefixes = (path[:end] for end, char in enumerate(f"{path}.") if char == ".")
    return next((names[p] + path[len(p) :] for p in prefixes if p in names), path)


def record_source_names(source: nn.Module, target: nn.Module, names: Mapping[str, str]) -> None:
    """Record on the layers of `target` their names in `source`, which `names` maps to them."""
    identities = _get_layer_identities(source)
    for path, identity in identities.items():
        if not isinstance(source.get_submodule(path), Dropped):
            vars(target.get_submodule(rename_path(path, names)))[_SOURCE_NAME_ATTRIBUTE] = identity


def _get_layer_identities(model: nn.Module) -> dict[str, str]:
    """Map each element of a `ModuleList` in `model` to its name before any renumbering."""
    return {
        qualify_name(path, key): vars(layer).get(_SOURCE_NAME_ATTRIBUTE, qualify_name(path, key))
        for path, stack in model.named_modules()
        if isinstance(stack, nn.ModuleList)
        for key, layer in stack.named_children()
    }


def _match_layers(original: nn.Module, compressed: nn.Module) -> dict[str, str | None]:
    names = {identity: name for name, identity in _get_layer_identities(compressed).items()}
    return {name: names.get(identity) for name, identity in _get_layer_identities(original).items()}


def list_removed_layers(original: nn.Module, compressed: nn.Module) -> list[str]:
    """Return the names of the layers of `original` that `compressed` has no placeholder for."""
    absent = [name for name, match in _match_layers(original, compressed).items() if match is None]
    dropped = {name for name, module in compressed.named_modules() if isinstance(module, Dropped)}
    return [name for name in absent if not is_inside_modules(name, {*absent, *dropped})]


def map_module_names(original: nn.Module, compressed: nn.Module) -> dict[str, str]:
    """Map the name of each module of `original` to its name in `compressed`, unless removed."""
    matches = _match_layers(original, compressed)
    names = {name: match for name, match in matches.items() if match}
    removed = matches.keys() - names.keys()
    paths = (path for path, _ in original.named_modules())
    return {p: rename_path(p, names) for p in paths if not is_inside_modules(f"{p}.", removed)}
