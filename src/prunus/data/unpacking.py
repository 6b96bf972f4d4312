"""Converting a loader's raw batches to `Batch` objects that match the model's signature."""

import inspect
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_map, tree_map_only

from prunus.data.batch import Batch
from prunus.data.containers import is_tensor_container, register_container
from prunus.data.decoding import add_decoder_inputs
from prunus.data.layout_inference import LayoutInference
from prunus.errors import PrunusError, summarize_error

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
UnpackedBatch = tuple[tuple[Any, ...], dict[str, Any], Any]
Unpack = Callable[[Any], UnpackedBatch]

_LABEL_NAMES = ("labels", "label")
_SPAN_NAMES = ("start_positions", "end_positions")
_UNPACK_HINT = "Pass unpack=lambda batch: (args, kwargs, target) to specify its format."


class Unpacker:
    """Converts raw batches for `model`, by `unpack` if given, to its dtype and to `device`."""

    def __init__(
        self, model: nn.Module, unpack: Unpack | None, device: torch.device | str | None
    ) -> None:
        self.model = model
        self.unpack = unpack
        self.signature = inspect.signature(model.forward)
        weights = [parameter for parameter in model.parameters() if parameter.is_floating_point()]
        self.dtype = weights[0].dtype if weights else torch.float32
        self.model_device = weights[0].device if weights else torch.device("cpu")
        self.device = device or self.model_device
        self._layout_inference = LayoutInference(model)

    def __call__(self, raw: Any) -> Batch:
        """Return `raw` as a `Batch`. One that is already a `Batch` keeps its size and layout."""
        batch = raw if isinstance(raw, Batch) else self._create_batch(raw)
        args, kwargs = tree_map_only(Tensor, self._cast_input, (batch.args, batch.kwargs))
        batch = batch.replace_tree((args, kwargs, batch.target), batch.size).to(self.model_device)
        batch = add_decoder_inputs(batch, self.model)
        if not isinstance(raw, Batch):
            batch = self._layout_inference.annotate_batch(batch)
        return batch if self.device == self.model_device else batch.to(self.device)

    def _create_batch(self, raw: Any) -> Batch:
        args, kwargs, target = self._call_unpack(raw) if self.unpack else self._infer_format(raw)
        args, kwargs = tree_map(_convert_input, (args, kwargs))
        if isinstance(target, list | tuple) and target and all(isinstance(v, Real) for v in target):
            target = torch.tensor(target)
        target = tree_map(_convert_arrays, target)
        if isinstance(target, tuple) and target and isinstance(target[0], dict):
            target = list(target)  # detection loaders collate one dict per image with zip
        return Batch(args, kwargs, target)

    def _cast_input(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to(self.dtype) if tensor.is_floating_point() else tensor

    def _call_unpack(self, raw: Any) -> UnpackedBatch:
        assert self.unpack is not None
        try:
            unpacked = self.unpack(raw)
        except Exception as error:
            raise PrunusError(f"unpack failed on a batch: {summarize_error(error)}") from error
        match unpacked:
            case (tuple() | list() as args, Mapping() | None as kwargs, target):
                return tuple(args), dict(kwargs or {}), target
        raise PrunusError(
            "unpack must return (args, kwargs, target): a tuple, a dict and a target."
        )

    def _infer_format(self, raw: Any) -> UnpackedBatch:
        """Return the first interpretation of `raw` that binds to the model's signature."""
        inputs, target = _split_target(raw)
        errors = []
        for args, kwargs in self._list_arguments(inputs):
            try:
                self.signature.bind(*args, **kwargs)
            except TypeError as error:
                errors.append(error)
            else:
                return args, kwargs, _find_labels(inputs) if target is None else target
        raise PrunusError(
            f"A batch does not match {type(self.model).__name__}.forward: {errors[0]}. "
            f"{_UNPACK_HINT}"
        )

    def _list_arguments(self, inputs: Any) -> list[Arguments]:
        """Return the (args, kwargs) that `inputs` may represent, in order of preference."""
        parameters = self.signature.parameters
        if isinstance(inputs, Mapping):
            label_names = _find_label_names(inputs)
            features = {name: value for name, value in inputs.items() if name not in label_names}
            candidates: list[Arguments] = [((), features), ((), dict(inputs))]
            if not features.keys() & parameters.keys():
                candidates.append(((features,), {}))
            return candidates
        if is_tensor_container(inputs):
            attributes = {name: getattr(inputs, name, None) for name in parameters}
            kwargs = {name: value for name, value in attributes.items() if value is not None}
            # One matching name, as in forward(batch), usually refers to the object itself.
            return [((), kwargs), ((inputs,), {})] if len(kwargs) > 1 else [((inputs,), {})]
        if isinstance(inputs, list | tuple) and not isinstance(inputs, PackedSequence):
            is_named_tuple = hasattr(inputs, "_fields")
            single: Arguments = ((inputs if is_named_tuple else list(inputs),), {})
            unpacked: Arguments = (tuple(inputs), {})
            return [single, unpacked] if self._expects_list() else [unpacked, single]
        return [((inputs,), {})]

    def _expects_list(self) -> bool:
        """Return whether the first parameter of `forward` is annotated as a sequence."""
        if list(self.signature.parameters) == ["images", "targets"]:
            return True  # Some of torchvision's detectors have only type comments.
        first = next(iter(self.signature.parameters.values()), None)
        if first is None or first.kind is first.VAR_POSITIONAL:
            return False
        annotation = str(first.annotation).removeprefix("typing.").removeprefix("collections.abc.")
        return annotation.lower().startswith(("list[", "sequence["))


def _split_target(raw: Any) -> tuple[Any, Any]:
    """Return the (inputs, target) of the raw batch `raw`. The target may be None."""
    match raw:
        case Tensor() | np.ndarray() | Mapping() | PackedSequence():
            return raw, None
        case [inputs]:
            return inputs, None
        case [inputs, target]:
            return inputs, target
        case [*items]:
            raise PrunusError(
                f"A batch has {len(items)} items; expected (inputs, target). {_UNPACK_HINT}"
            )
    if is_tensor_container(raw):
        return raw, None
    raise PrunusError(f"A batch of type {type(raw).__name__} has no tensors. {_UNPACK_HINT}")


def _find_label_names(inputs: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the keys of `inputs` that hold the target: one label key, or an answer span's two."""
    candidates = [*((name,) for name in _LABEL_NAMES), _SPAN_NAMES]
    return next((names for names in candidates if all(name in inputs for name in names)), ())


def _find_labels(inputs: Any) -> Any:
    """Return the label entry of the mapping or object `inputs`, or None."""
    if isinstance(inputs, Mapping):
        names = _find_label_names(inputs)
        if names == _SPAN_NAMES:
            return torch.stack([torch.as_tensor(inputs[name]).flatten() for name in names], dim=-1)
        return inputs[names[0]] if names else None
    if is_tensor_container(inputs):
        values = (getattr(inputs, name, None) for name in ("y", *_LABEL_NAMES))
        return next((value for value in values if value is not None), None)
    return None


def _convert_input(value: Any) -> Any:
    if is_tensor_container(value):
        register_container(value)
    return _convert_arrays(value)


def _convert_arrays(value: Any) -> Any:
    """Return `value` with NumPy arrays as tensors and mappings as dicts."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return torch.tensor(value)
    # A tokenizer's output is a mapping but not a pytree node.
    if isinstance(value, Mapping):
        return {key: tree_map(_convert_arrays, item) for key, item in value.items()}
    return value
