"""Weight-only quantization of a whole model: what `precision="int4"` does."""

import inspect
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from torch import nn

from prunus.data.batch import Batch
from prunus.quantization.bit_allocation import (
    FormatErrors,
    allocate_formats,
    list_formats,
    measure_format_errors,
)
from prunus.quantization.groups import INT8_FORMAT, PackedMatrix, WeightFormat, round_to_nearest
from prunus.quantization.int8 import find_float_weights, find_quantizable_layers, quantize_modules
from prunus.quantization.layer_classes import get_output_axis, has_linear_forward
from prunus.quantization.packed import get_matrix, is_packable, pack_layers
from prunus.structure.edits import copy_model
from prunus.tasks.task import Task

# Standard checkpoints have no format for a quantized convolution, so a few stay in float.
_MAX_FLOAT_FRACTION = 0.05


class WeightOnlyQuantizer:
    """Quantizes the layers of the float `model` within `modules` (default: all).

    `options` lists the formats of each linear layer with a weight of its own, and `shapes` its
    (outputs, inputs). Embeddings, tied weights and other kinds of layer get 8 bits. A model that
    `is_uniform` gets only formats that a standard checkpoint can hold.
    """

    def __init__(
        self, model: nn.Module, modules: Iterable[str] | None = None, *, is_uniform: bool = False
    ) -> None:
        self.model = model
        layers = {n: model.get_submodule(n) for n in find_quantizable_layers(model, modules)}
        candidates = [name for name, layer in layers.items() if _has_plain_call(layer)]
        # This drops a layer that is tied to one of another kind.
        packable = set(find_quantizable_layers(model, candidates)) & set(candidates)
        self._packable = {name: layers[name] for name in candidates if name in packable}
        reference_counts = Counter(id(layer.weight) for layer in self._packable.values())
        self.shapes = {
            name: tuple(get_matrix(layer).shape)
            for name, layer in self._packable.items()
            if reference_counts[id(layer.weight)] == 1
            if has_linear_forward(type(layer)) or get_output_axis(layer)
        }
        self.options = {
            name: list_formats(shape[1], allows_partial_groups=not is_uniform)
            for name, shape in self.shapes.items()
        }
        self._int8_layers = [name for name in layers if name not in packable]
        other_count = sum(
            owner.get_parameter(key).numel()
            for name in self._int8_layers
            for owner, key in find_float_weights(layers[name])
        )
        self.weight_count = sum(map(math.prod, self.shapes.values()))
        self.is_mostly_linear = self.weight_count > other_count
        if is_uniform or other_count < _MAX_FLOAT_FRACTION * self.weight_count:
            self._int8_layers = []

    def measure_errors(self, batches: Sequence[Batch], task: Task) -> FormatErrors:
        """Return the error of each of `options`. A layer that is never called has only int8."""
        errors = measure_format_errors(self.model, self.options, batches, task)
        return {name: errors.get(name, {INT8_FORMAT: 0.0}) for name in self.options}

    def select_formats(
        self, bits: float, errors: FormatErrors | None = None
    ) -> dict[str, WeightFormat]:
        """Return the formats with the least of `errors` that average at most `bits` per weight.

        Without `errors`, all weights count as equally sensitive.
        """
        errors = errors or {
            name: {each: -math.log(each.count_bytes(shape)) * math.prod(shape) for each in options}
            for (name, options), shape in zip(
                self.options.items(), self.shapes.values(), strict=True
            )
        }
        return allocate_formats(errors, self.shapes, bits * self.weight_count / 8)

    def count_bytes(self, formats: Mapping[str, WeightFormat]) -> int:
        """Return the size of the matrices of `options` in `formats`."""
        return sum(each.count_bytes(self.shapes[name]) for name, each in formats.items())

    def build_model(
        self, formats: Mapping[str, WeightFormat], matrices: Mapping[str, PackedMatrix]
    ) -> nn.Module:
        """Return a quantized copy of the model. A weight outside `matrices` rounds to nearest."""
        formats = {name: formats.get(name, INT8_FORMAT) for name in self._packable}
        matrices = {
            name: matrices.get(name) or round_to_nearest(get_matrix(layer), formats[name])
            for name, layer in self._packable.items()
        }
        model = copy_model(self.model, share_weights=True)
        pack_layers(model, formats, matrices)
        # The second copy, of the small model, stops sharing the float parameters.
        return copy_model(quantize_modules(model, self._int8_layers))


def _has_plain_call(layer: nn.Module) -> bool:
    """Return whether `layer` is packable and has one argument, as compressed-tensors requires."""
    forward = getattr(layer, "unwrapped_class", type(layer)).forward
    return is_packable(layer) and len(inspect.signature(forward).parameters) == 2
