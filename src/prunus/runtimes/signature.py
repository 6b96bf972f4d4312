"""Convert a model's nested arguments and outputs to and from flat, named tensors."""

import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_flatten_with_path, tree_unflatten

from prunus.data.batch import Batch


class InputSignature:
    """Names each input tensor after its parameter of `model.forward`."""

    def __init__(self, model: nn.Module) -> None:
        parameters = inspect.signature(model.forward).parameters.values()
        self._positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]

    def name_arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Return `args` and `kwargs` by name."""
        extra = (f"input_{index}" for index in range(len(self._positional), len(args)))
        return dict(zip([*self._positional, *extra], args, strict=False)) | dict(kwargs)

    def flatten_inputs(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Tensor]:
        """Return the tensors in `args` and `kwargs` by name."""
        arguments = self.name_arguments(args, kwargs)
        if all(isinstance(value, Tensor) for value in arguments.values()):
            return arguments
        return _flatten_with_names(arguments)


def flatten_outputs(output: Any) -> dict[str, Tensor]:
    """Return the tensors of `output` by key, or as "output", "output_0", ..., without caches."""
    return _flatten_with_names(output if isinstance(output, Mapping) else {"output": output})


def split_samples(args: Sequence[Any], kwargs: Mapping[str, Any], size: int = 1) -> list[Any]:
    """Return (args, kwargs) for each `size` samples, or nothing if the first axes differ."""
    leaves, structure = tree_flatten((args, kwargs))
    lengths = {len(leaf) for leaf in leaves if isinstance(leaf, Tensor) and leaf.ndim}

    def select_samples(leaf: Any, start: int) -> Any:
        return leaf[start : start + size] if isinstance(leaf, Tensor) and leaf.ndim else leaf

    starts = range(0, lengths.pop() if len(lengths) == 1 else 0, size)
    return [tree_unflatten([select_samples(x, i) for x in leaves], structure) for i in starts]


def _flatten_with_names(tree: Any) -> dict[str, Tensor]:
    return {
        "_".join(re.findall(r"\w+", " ".join(map(str, path)))): leaf
        for path, leaf in tree_flatten_with_path(tree, is_leaf=_is_cache)[0]
        if isinstance(leaf, Tensor)
    }


def _is_cache(value: Any) -> bool:
    return type(value).__name__.endswith("Cache")


class OutputSignature:
    """The structure, dtypes and devices of one real `output`."""

    def __init__(self, output: Any) -> None:
        leaves, self._structure = tree_flatten(output, is_leaf=_is_cache)
        self._leaves = [
            leaf.new_empty(0) if isinstance(leaf, Tensor) else None if _is_cache(leaf) else leaf
            for leaf in leaves
        ]

    def unflatten_outputs(self, tensors: Sequence[Tensor]) -> Any:
        """Return `tensors` in the recorded structure."""
        remaining = iter(tensors)
        leaves = [next(remaining).to(x) if isinstance(x, Tensor) else x for x in self._leaves]
        return tree_unflatten(leaves, self._structure)


class FlatModel(nn.Module):
    """`model` as a function of the tensors of `batch`, in order. Other arguments are fixed."""

    def __init__(self, model: nn.Module, batch: Batch) -> None:
        super().__init__()
        self.model = model
        leaves, self._structure = tree_flatten((batch.args, batch.kwargs))
        self._fixed = {i: leaf for i, leaf in enumerate(leaves) if not isinstance(leaf, Tensor)}

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        leaves: list[Any] = list(tensors)
        for index, value in self._fixed.items():
            leaves.insert(index, value)
        args, kwargs = tree_unflatten(leaves, self._structure)
        return tuple(flatten_outputs(self.model(*args, **kwargs)).values())
