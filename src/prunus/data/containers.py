"""Objects that hold a batch's tensors as attributes, such as PyTorch Geometric's `Data`."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import GetAttrKey, register_pytree_node, tree_is_leaf


def is_tensor_container(value: Any) -> bool:
    """Return whether `value` is an object, other than a collection or module, with tensors."""
    if isinstance(value, Tensor | Mapping | list | tuple | nn.Module | type):
        return False
    return any(isinstance(item, Tensor) for store in _get_stores(value) for item in store.values())


def register_container(container: Any) -> None:
    """Make the class of `container` a pytree node, so that its tensors are moved and traced."""
    if tree_is_leaf(container):
        register_pytree_node(
            type(container), _flatten, _unflatten, flatten_with_keys_fn=_flatten_with_keys
        )


def _get_stores(value: Any) -> list[Mapping[str, Any]]:
    """Return the attribute mappings of `value`. PyTorch Geometric has one per node or edge type."""
    if hasattr(type(value), "stores"):
        return list(value.stores)
    if hasattr(value, "__dict__"):
        return [vars(value)]
    names = [field.name for field in fields(value)] if is_dataclass(value) else []
    return [{name: getattr(value, name) for name in names}]


def _copy_with_values(container: Any, names: list[tuple[int, str]], values: Iterable[Any]) -> Any:
    result = copy.copy(container)
    for (store_index, name), value in zip(names, values, strict=True):
        if hasattr(type(result), "stores"):
            result.stores[store_index][name] = value
        else:
            object.__setattr__(result, name, value)  # also sets a frozen dataclass's fields
    return result


def _flatten(container: Any) -> tuple[list[Any], Any]:
    stores = _get_stores(container)
    names = [(index, name) for index, store in enumerate(stores) for name in store]
    template = _copy_with_values(container, names, [None] * len(names))
    return [stores[index][name] for index, name in names], (template, names)


def _flatten_with_keys(container: Any) -> tuple[list[tuple[Any, Any]], Any]:
    values, context = _flatten(container)
    keys = [GetAttrKey(f"{name}_{index}" if index else name) for index, name in context[1]]
    return list(zip(keys, values, strict=True)), context


def _unflatten(values: Iterable[Any], context: Any) -> Any:
    template, names = context
    return _copy_with_values(template, names, values)
