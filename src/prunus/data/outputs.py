"""Running a model in evaluation mode, and accessing the tensors in its output."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_is_leaf, tree_leaves

from prunus.data.batch import Batch
from prunus.errors import PrunusError, summarize_error

Model = Callable[..., Any]


@contextmanager
def use_evaluation_mode(model: Model) -> Iterator[None]:
    """Put `model` in evaluation mode without gradients, and restore each module's mode on exit."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    training_modules = [module for module in modules if module.training]
    for module in training_modules:
        module.training = False
    try:
        with torch.no_grad():
            yield
    finally:
        for module in training_modules:
            module.training = True


def run_model_checked(model: Model, batch: Batch) -> Any:
    """Return the output of `model` on `batch`. Raise `PrunusError` if it fails or contains NaN."""
    try:
        with use_evaluation_mode(model):
            output = batch.call_model(model)
    except Exception as error:
        input_types = ", ".join(
            f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
            for tensor in collect_tensors((batch.args, batch.kwargs))
        )
        raise PrunusError(
            f"The model rejected a batch ({input_types or 'no tensors'}): {summarize_error(error)}"
        ) from error
    if any(tensor.isnan().any() for tensor in collect_float_tensors(output)):
        raise PrunusError("The model's output contains NaN. Check the data and weights for NaN.")
    return output


def collect_tensors(value: Any) -> list[Tensor]:
    """Return the tensors in `value`, a nest of sequences, mappings, dataclasses or pytree nodes."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    elif is_dataclass(value):
        value = [getattr(value, field.name) for field in fields(value)]
    elif not isinstance(value, list | tuple):
        # transformers registers its key-value caches as pytree nodes during export.
        is_leaf = tree_is_leaf(value) or type(value).__name__.endswith("Cache")
        value = [] if is_leaf else tree_leaves(value)
    return [tensor for item in value for tensor in collect_tensors(item)]


def collect_float_tensors(value: Any) -> list[Tensor]:
    """Return the floating-point tensors nested in `value`, in order."""
    return [tensor for tensor in collect_tensors(value) if tensor.is_floating_point()]


def get_output_field(output: Any, name: str) -> Any:
    """Return the key or attribute `name` of `output`, or None if it has none."""
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def get_main_output(output: Any) -> Tensor:
    """Return the logits of `output`, or else its first float tensor, in at least float32."""
    logits = get_output_field(output, "logits")
    tensor = logits if isinstance(logits, Tensor) else collect_float_tensors(output)[0]
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def find_padding_mask(shape: torch.Size, batch: Batch) -> Tensor | None:
    """Return the non-padding mask of `batch` that matches the first two axes of `shape`, if any."""
    decoder_mask = batch.kwargs.get("decoder_attention_mask")
    masks = batch.padding_masks if decoder_mask is None else [decoder_mask, *batch.padding_masks]
    return next((mask.bool() for mask in masks if mask.shape == shape[:2]), None)


def mask_padding(tensor: Tensor, batch: Batch) -> Tensor:
    """Return the (samples, tokens, ...) `tensor` with zeros at the padding positions of `batch`."""
    mask = find_padding_mask(tensor.shape, batch) if tensor.ndim > 2 else None
    if mask is None:
        return tensor
    return tensor.where(mask.reshape(*mask.shape, *[1] * (tensor.ndim - 2)), 0)
