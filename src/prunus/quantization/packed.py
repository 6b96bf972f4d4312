"""PyTorch layers with packed 4-bit or 8-bit weights and floating-point activations.

The tensors have the names and the layout of compressed-tensors' "pack-quantized" format. An
embedding or a tied weight has those of its "naive-quantized" format, because transformers needs a
`weight` to initialize and to tie.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from prunus.quantization.groups import (
    GROUP_SIZES,
    SCALE_DTYPE,
    PackedMatrix,
    WeightFormat,
    pad_columns,
    unpack_levels,
)
from prunus.quantization.layer_classes import QuantizedLayer, get_output_axis

# PyTorch's kernels are vectorized only for bfloat16 on x86.
_HAS_KERNELS = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
_MAX_KERNEL_ROW_COUNT = 32  # above it, dequantizing once for a float product is faster
_KERNEL_OUTPUT_MULTIPLE = 16
_KERNEL_CACHE = "_kernel_operands"


class PackedWeight(QuantizedLayer):
    """Stores `weight` as `weight_packed` and `weight_scale`, with one row for each output.

    `matrix_shape` is (outputs, inputs), and `weight_dtype` the type that `weight` is read in. If
    the layer `is_unpacked`, the integers are instead an int8 parameter registered as `weight`.
    """

    class_prefix = "Packed"
    weight_format: WeightFormat
    matrix_shape: tuple[int, int]
    weight_dtype: torch.dtype

    @property
    def is_unpacked(self) -> bool:
        return "weight" in self._parameters

    @property
    def _integers(self) -> Any:
        return self._parameters["weight" if self.is_unpacked else "weight_packed"]

    def __getattr__(self, name: str) -> Any:
        if name != "weight":
            return super().__getattr__(name)
        weight = self._dequantize_rows(self._integers, self.weight_scale)
        return weight.T if get_output_axis(self) else weight

    def get_levels(self) -> Tensor:
        """Return the integers as an int8 matrix of `matrix_shape`."""
        return self._unpack_rows(self._integers.detach())

    def gather_rows(self, indices: Tensor) -> Tensor:
        integers, scales = (F.embedding(indices, t) for t in (self._integers, self.weight_scale))
        return self._dequantize_rows(integers, scales)

    def _unpack_rows(self, integers: Tensor) -> Tensor:
        if self.is_unpacked:
            return integers
        return unpack_levels(integers, self.weight_format.bits, self.matrix_shape[1])

    def _dequantize_rows(self, integers: Tensor, scales: Tensor) -> Tensor:
        input_count, levels = self.matrix_shape[1], self._unpack_rows(integers)
        groups = self.weight_format.split_groups(levels).to(self.weight_dtype)
        return groups.mul_(scales.to(groups.dtype)[..., None]).flatten(-2)[..., :input_count]

    def forward_linear(self, x: Tensor) -> Tensor:
        output_count, input_count = self.matrix_shape
        if not self._can_use_kernel(x):
            return F.linear(x, self.weight, self.bias)
        weight, scales, block_size = self._get_kernel_operands()
        rows = pad_columns(x.reshape(-1, input_count).bfloat16(), block_size).contiguous()
        if self.weight_format.bits == 4:
            y = torch._weight_int4pack_mm_for_cpu(rows, weight, block_size, scales)
        else:
            y = torch._weight_int8pack_mm(rows, weight, scales)
        y = y[:, :output_count].to(x.dtype).contiguous().view(*x.shape[:-1], output_count)
        return y if self.bias is None else y + self.bias

    def _can_use_kernel(self, x: Tensor) -> bool:
        if not (_HAS_KERNELS and x.is_cpu) or x.is_nested or torch.compiler.is_compiling():
            return False
        needs_gradient = x.requires_grad and torch.is_grad_enabled()
        return not needs_gradient and 0 < x.shape[:-1].numel() <= _MAX_KERNEL_ROW_COUNT

    def _get_kernel_operands(self) -> tuple[Tensor, Tensor, int]:
        """Return the weight and scales in the layout of this CPU's kernel, and its block size."""
        sources = self._integers.data, self.weight_scale.data
        key = tuple(source.data_ptr() for source in sources)
        if vars(self).get(_KERNEL_CACHE, (None,))[0] != key:
            # The cache references `sources`, so that no other tensor gets their addresses.
            vars(self)[_KERNEL_CACHE] = key, sources, self._build_kernel_operands()
        return vars(self)[_KERNEL_CACHE][2]

    def _build_kernel_operands(self) -> tuple[Tensor, Tensor, int]:
        bits, block_size = self.weight_format.bits, self.weight_format.group_size or GROUP_SIZES[0]
        padding = (0, 0, 0, -self.matrix_shape[0] % _KERNEL_OUTPUT_MULTIPLE)
        levels = F.pad(pad_columns(self.get_levels(), block_size), padding).contiguous()
        scales = F.pad(self.weight_scale.bfloat16(), padding)
        if bits == 8:
            return levels, scales[:, 0].contiguous(), block_size
        scales = scales.expand(-1, levels.shape[1] // block_size).T
        weight = torch._convert_weight_to_int4pack_for_cpu(levels.int() + 8, 1)
        return weight, torch.stack([scales, torch.zeros_like(scales)], -1).contiguous(), block_size

    def get_integer_weights(self) -> dict[str, Tensor]:
        return {"weight": self._integers}

    def remove_weights(self) -> None:
        for name in ("weight",) if self.is_unpacked else ("weight_packed", "weight_shape"):
            delattr(self, name)
        del self.weight_scale
        for name in ("weight_format", "matrix_shape", "weight_dtype", _KERNEL_CACHE):
            vars(self).pop(name, None)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.weight_dtype = fn(torch.empty(0, dtype=self.weight_dtype)).dtype
        return super()._apply(fn, recurse)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        vars(self).pop(_KERNEL_CACHE, None)
        super()._load_from_state_dict(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in super().__getstate__().items() if key != _KERNEL_CACHE}


def is_packable(layer: nn.Module) -> bool:
    """Return whether `layer` is a linear layer or an embedding with a plain float matrix."""
    weight = layer._parameters.get("weight")
    is_matrix = weight is not None and weight.ndim == 2 and weight.is_floating_point()
    is_supported = isinstance(layer, nn.Linear | nn.Embedding) or hasattr(layer, "nf")
    return is_matrix and is_supported and not isinstance(layer, QuantizedLayer)


def get_matrix(layer: Any) -> Tensor:
    """Return the weight of the packable or packed `layer` as (outputs, inputs)."""
    return layer.weight.detach().transpose(0, get_output_axis(layer))


def pack_layer(
    layer: Any,
    weight_format: WeightFormat,
    matrix: PackedMatrix | None,
    *,
    is_unpacked: bool = False,
) -> None:
    """Replace the weight of `layer` with `matrix`, or with uninitialized tensors for None."""
    weight = get_matrix(layer)
    output_count, input_count = weight.shape
    words, scales = matrix or (
        weight.new_empty(output_count, weight_format.count_words(input_count), dtype=torch.int32),
        weight.new_empty(output_count, weight_format.count_groups(input_count), dtype=SCALE_DTYPE),
    )
    del layer.weight
    PackedWeight.convert_layer(layer)
    layer.weight_format, layer.matrix_shape = weight_format, (output_count, input_count)
    layer.weight_dtype = weight.dtype
    layer.register_buffer("weight_scale", scales.to(weight.device, copy=True))
    words = words.to(weight.device)
    if is_unpacked:
        levels = unpack_levels(words, weight_format.bits, input_count).contiguous()
        layer._parameters["weight"] = nn.Parameter(levels, requires_grad=False)
    else:
        layer.weight_packed = nn.Parameter(words, requires_grad=False)
        layer.register_buffer("weight_shape", torch.tensor(weight.shape, device=weight.device))


def pack_layers(
    model: nn.Module, formats: Mapping[str, WeightFormat], matrices: Mapping[str, PackedMatrix]
) -> None:
    """Pack the layers of `model` that `formats` names, in place. Tied weights stay tied."""
    layers = {name: model.get_submodule(name) for name in formats}
    sharers = defaultdict(list)
    for name, layer in layers.items():
        sharers[id(layer.weight)].append(name)
    for names in sharers.values():
        for name in names:
            is_unpacked = len(names) > 1 or isinstance(layers[name], nn.Embedding)
            pack_layer(layers[name], formats[name], matrices[name], is_unpacked=is_unpacked)
        for name in names[1:]:
            layers[name]._parameters["weight"] = layers[names[0]]._parameters["weight"]


def find_packed_layers(model: nn.Module) -> dict[str, PackedWeight]:
    """Return the packed layers of `model` by name."""
    return {name: m for name, m in model.named_modules() if isinstance(m, PackedWeight)}


def has_int4_layers(model: nn.Module) -> bool:
    """Return whether a layer of `model` stores its weight in 4 bits."""
    return any(layer.weight_format.bits == 4 for layer in find_packed_layers(model).values())
