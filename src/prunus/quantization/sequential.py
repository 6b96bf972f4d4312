"""The inputs of each layer in a float model and in its partly quantized copy, one layer at a time.

One greenlet for each batch and model is suspended before the current layer. So each model runs
once, and only one layer's covariance is in memory.
"""

from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from prunus.calibration.torch_state import preserve_torch_state
from prunus.data.batch import Batch
from prunus.structure.edits import copy_model

_ADDITIONS = (torch.add, Tensor.add, Tensor.add_)


@dataclass(frozen=True)
class LayerInput:
    """The input `x` of a layer, and the residual `stream` that its output is added to, if any."""

    x: Tensor
    stream: Tensor | None


# A batch, and a layer's input on it in the float model and in the quantized one.
InputPair = tuple[Batch, LayerInput, LayerInput]


class _CallRecorder(TorchFunctionMode):
    """Records the order of the layers' `outputs`, and the source of each one's residual stream.

    `stream_readers` maps a layer to an earlier module whose input the layer's output is added to.
    """

    def __init__(self) -> None:
        super().__init__()
        self.inputs: dict[str, Tensor] = {}
        self.outputs: dict[str, tuple[Tensor, int]] = {}  # with the number of earlier inputs
        self.stream_readers: dict[str, str] = {}

    def record_input(self, name: str, module: nn.Module, args: Any) -> None:
        if args and isinstance(args[0], Tensor):
            self.inputs.setdefault(name, args[0])

    def record_output(self, name: str, module: nn.Module, args: Any, output: Tensor) -> None:
        self.outputs.setdefault(name, (output, len(self.inputs)))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _ADDITIONS and len(args) == 2 and not kwargs and self.outputs:
            name, (output, input_count) = next(reversed(self.outputs.items()))
            for branch, stream in (args, args[::-1]):
                for reader, value in list(self.inputs.items())[:input_count]:
                    if branch is output and value is stream and value.shape == output.shape:
                        self.stream_readers[name] = reader
        return func(*args, **(kwargs or {}))


class _SuspendedForward(greenlet):
    """A forward pass of `model` on a copy of `batch`."""

    def __init__(self, model: nn.Module, batch: Batch) -> None:
        super().__init__(partial(batch.map_tensors(torch.clone).call_model, model))
        self.streams: dict[str, Tensor] = {}
        self.layer_index, self.target_index = -1, 0
        self.layer_input: LayerInput | None = None

    def advance_to(self, layer_index: int) -> LayerInput | None:
        """Return the input of the layer at `layer_index`, or None if this pass skips it."""
        self.target_index = layer_index
        if self.layer_index < layer_index and not self.dead:
            with preserve_torch_state():
                self.switch()
        return self.layer_input if self.layer_index == layer_index else None

    def close(self) -> None:
        """Unwind the call stack, which frees its activations."""
        if self:
            with preserve_torch_state():
                self.throw()


def _store_stream(name: str, module: nn.Module, args: Any) -> None:
    if isinstance(forward := getcurrent(), _SuspendedForward) and args:
        forward.streams[name] = args[0]


def _suspend_forward(index: int, reader: str | None, module: nn.Module, args: Any) -> None:
    forward: Any = getcurrent()
    if isinstance(forward, _SuspendedForward) and index >= forward.target_index and args:
        forward.layer_index = index
        forward.layer_input = LayerInput(args[0], forward.streams.pop(reader or "/", None))
        with preserve_torch_state():
            forward.parent.switch()
        forward.layer_input = None


def _record_calls(model: nn.Module, layers: Sequence[str], batch: Batch) -> _CallRecorder:
    recorder, model = _CallRecorder(), copy_without_cache(model)
    for name, module in model.named_modules():
        if name in layers or isinstance(module, nn.LayerNorm) or not module._modules:
            module.register_forward_pre_hook(partial(recorder.record_input, name))
        if name in layers:
            module.register_forward_hook(partial(recorder.record_output, name))
    with recorder:
        batch.map_tensors(torch.clone).call_model(model)
    return recorder


def copy_without_cache(model: nn.Module) -> nn.Module:
    """Return a copy of `model` that shares its weights and keeps no key-value cache."""
    model = copy_model(model, share_weights=True).requires_grad_(False)
    for module in model.modules():
        if getattr(config := getattr(module, "config", None), "use_cache", False):
            config.use_cache = False  # type: ignore[union-attr]
    return model


def iterate_layer_inputs(
    model: nn.Module, layers: Sequence[str], batches: Sequence[Batch], max_row_count: int
) -> Generator[tuple[str, nn.Module, list[InputPair]], None, None]:
    """Yield each of `layers` that `model` calls, in execution order, for the caller to quantize.

    An item has the layer's name, the layer in a copy of `model`, and its inputs on as many of
    `batches` as give the first layer `max_row_count` rows. Gradients must be disabled.
    """
    recorder = _record_calls(model, layers, batches[0].slice_samples(0, 1))
    order, readers = list(recorder.outputs), recorder.stream_readers
    del recorder
    models = teacher, student = copy_without_cache(model), copy_without_cache(model)
    for each in models:
        for name in set(readers.values()):
            each.get_submodule(name).register_forward_pre_hook(partial(_store_stream, name))
        for index, name in enumerate(order):
            hook = partial(_suspend_forward, index, readers.get(name))
            each.get_submodule(name).register_forward_pre_hook(hook)
    passes: list[tuple[Batch, _SuspendedForward, _SuspendedForward]] = []
    try:
        for batch in batches if order else ():
            passes.append(
                (batch, _SuspendedForward(teacher, batch), _SuspendedForward(student, batch))
            )
            if first_input := passes[-1][1].advance_to(0):
                max_row_count -= first_input.x.shape[:-1].numel()
            if max_row_count <= 0:
                break
        for index, name in enumerate(order):
            yield name, student.get_submodule(name), list(_advance_passes(passes, index))
    finally:
        for _, *forwards in passes:
            for forward in forwards:
                forward.close()


def _advance_passes(
    passes: Iterable[tuple[Batch, _SuspendedForward, _SuspendedForward]], layer_index: int
) -> Iterable[InputPair]:
    for batch, teacher, student in passes:
        expected, actual = teacher.advance_to(layer_index), student.advance_to(layer_index)
        if actual:
            # After data-dependent routing, the rows of the two models do not correspond.
            is_aligned = expected is not None and expected.x.shape == actual.x.shape
            yield batch, expected if expected and is_aligned else actual, actual
