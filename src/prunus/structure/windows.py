"""The sliding-window geometry of a convolution, read from the arguments of its call."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from prunus.structure.sizes import to_plain_int

_ARGUMENTS = ("input", "weight", "bias", "stride", "padding", "dilation")


class Window(NamedTuple):
    """The geometry along one spatial axis. `span` is the dilated kernel size."""

    stride: int
    dilation: int
    span: int
    padding: tuple[int, int]


def compute_windows(
    args: Sequence[Any], kwargs: dict[str, Any], kernel: Sequence[int]
) -> list[Window]:
    """Return the window along each axis of `kernel` for a call with `args` and `kwargs`."""
    options = dict(zip(_ARGUMENTS, args, strict=False)) | kwargs

    def expand_option(name: str, default: int) -> list[int]:
        option = options.get(name, default)
        values = [option] if isinstance(option, int) else list(option)
        return list(map(to_plain_int, values * (len(kernel) // len(values))))

    dilations = expand_option("dilation", 1)
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
    if isinstance(mode := options.get("padding"), str):
        paddings = [((n - 1) // 2, n // 2) if mode == "same" else (0, 0) for n in spans]
    else:
        paddings = [(n, n) for n in expand_option("padding", 0)]
    return list(map(Window, expand_option("stride", 1), dilations, spans, paddings))
