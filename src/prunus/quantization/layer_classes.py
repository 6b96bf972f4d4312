"""Subclasses of a model's layer classes whose weights are quantized."""

from functools import cache
from typing import Any, ClassVar

from torch import Tensor, nn

from prunus.structure.wrappers import wrap_forward


class QuantizedLayer(nn.Module):
    """A mixin for `float_class` that stores weights as integers. Reading one dequantizes it."""

    class_prefix: ClassVar[str]
    mixin_class: type["QuantizedLayer"]
    float_class: type[nn.Module]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not has_linear_forward(self.float_class) or len(args) != 1:
            return super().forward(*args, **kwargs)
        if hasattr(self.float_class, "unwrapped_class"):
            return wrap_forward(self, self.forward_linear)(*args)
        return self.forward_linear(*args)

    def forward_linear(self, x: Tensor) -> Tensor:
        """Return what `nn.Linear.forward` returns for `x`."""
        raise NotImplementedError

    def gather_rows(self, indices: Tensor) -> Tensor:
        """Return the dequantized rows of the weight at `indices`."""
        raise NotImplementedError

    def get_integer_weights(self) -> dict[str, Tensor]:
        """Return the parameter with the integers of each quantized weight, by the weight's name."""
        raise NotImplementedError

    def remove_weights(self) -> None:
        """Remove the tensors and attributes that describe the quantized weights."""
        raise NotImplementedError

    @classmethod
    def convert_layer(cls, layer: nn.Module) -> None:
        """Add this mixin to the class of `layer`, unless it has it."""
        if not isinstance(layer, cls):
            classes: tuple[type, type] = cls, type(layer)
            layer.__class__ = _create_class(*classes)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _create_empty_layer, (self.mixin_class, self.float_class), self.__getstate__()


class _QuantizedEmbedding(nn.Embedding):
    """Precedes `nn.Embedding` in the method resolution order, so subclasses reach it too."""

    def forward(self: Any, input: Tensor) -> Tensor:
        return self.gather_rows(input) if self.max_norm is None else super().forward(input)


def has_linear_forward(layer_class: type[nn.Module]) -> bool:
    """Return whether `layer_class`, apart from its wrappers, has the `forward` of `nn.Linear`."""
    return getattr(layer_class, "unwrapped_class", layer_class).forward is nn.Linear.forward


def get_output_axis(layer: nn.Module) -> int:
    """Return the output channel axis of `layer`'s weight: 1 if transposed, as in GPT-2's Conv1D."""
    return int(getattr(layer, "transposed", False) or hasattr(layer, "nf"))


@cache
def _create_class(mixin_class: Any, float_class: Any) -> type[QuantizedLayer]:
    bases: tuple[type, ...] = (float_class,)
    if issubclass(float_class, nn.Embedding) and not hasattr(float_class, "weight"):
        bases = (*(() if float_class is nn.Embedding else bases), _QuantizedEmbedding)
    attributes = {"mixin_class": mixin_class, "float_class": float_class}
    return type(mixin_class.class_prefix + float_class.__name__, (mixin_class, *bases), attributes)


def _create_empty_layer(mixin_class: Any, float_class: Any) -> QuantizedLayer:
    return object.__new__(_create_class(mixin_class, float_class))
