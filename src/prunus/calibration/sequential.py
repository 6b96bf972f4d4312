"""Forward passes that are suspended at each layer, for fitting layers sequentially.

Refitting a layer requires its inputs on all batches, with every earlier layer already refitted.
One greenlet per batch provides them in a single pass, without changes to the model's code.
"""

import weakref
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch.nn.functional as F
from greenlet import greenlet
from torch import Tensor, nn

from prunus.calibration.autocast import AutocastConfig
from prunus.calibration.batches import split_calibration_batches
from prunus.calibration.layer_calls import LayerCall
from prunus.calibration.projections import ATTENTION_OP, Projection, run_attention, run_recurrence
from prunus.calibration.torch_state import preserve_torch_state
from prunus.data.batch import Batch
from prunus.execution.ranks import map_across_ranks
from prunus.structure.calls import CallSite, Interceptor, flatten_tree
from prunus.structure.edits import copy_model
from prunus.structure.layers import DenseLayer
from prunus.structure.model_structure import Structure
from prunus.structure.token_matching import MATCH_TOKENS_OP


@dataclass(frozen=True)
class _SequentialConfig:
    # The memory limit for suspended activations is a multiple of the model size, within bounds.
    model_size_multiple: int = 16
    min_memory_bytes: int = 2**28
    max_memory_bytes: int = 2**31
    admission_fraction: float = 0.7  # No batch is added above this fraction of the limit.
    min_samples: int = 64
    max_rows_per_sample: int = 64  # Adjacent positions in an image are highly correlated.


_SEQUENTIAL = _SequentialConfig()


class ResumableForward(Interceptor):
    """A forward pass of `model` on `batch` that can be suspended at each of `layers`.

    It is suspended before the layer runs if `suspend_before` is true, and otherwise after it.
    """

    def __init__(
        self,
        model: nn.Module,
        batch: Batch,
        layers: Sequence[DenseLayer],
        autocast: AutocastConfig,
        *,
        suspend_before: bool,
    ) -> None:
        super().__init__(model)
        self._model, self._batch, self._autocast = model, batch, autocast
        self._suspend_before = suspend_before
        self._layers = {
            (layer.sites[0], layer.key if isinstance(layer, Projection) else ""): (index, layer)
            for index, layer in enumerate(layers)
        }
        self._fused_sites = {site for site, key in self._layers if key}
        self._residual_sites: dict[CallSite, list[DenseLayer]] = {}
        for layer in layers:
            if layer.residual:
                self._residual_sites.setdefault(layer.residual.site, []).append(layer)
        self._activations: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._greenlet = greenlet(self._run_model)
        self._target_index, self._layer_index = 0, -1
        self.suspended_call: LayerCall | None = None
        self.output: Tensor | None = None
        self.residuals: dict[DenseLayer, Tensor] = {}
        self.token_matches: list[Any] = []
        self._match_count = 0

    def _run_model(self) -> None:
        with self._autocast.autocast_forward(), self:
            self._batch.call_model(self._model)

    def advance_to(self, layer_index: int) -> bool:
        """Run up to the layer at `layer_index`, and return whether this batch calls that layer."""
        self._target_index = layer_index
        if self._layer_index < layer_index and not self._greenlet.dead:
            with preserve_torch_state():
                self._greenlet.switch()
        return self._layer_index == layer_index

    def close(self) -> None:
        """Unwind the suspended call stack, which frees its activations."""
        if self._greenlet:
            with preserve_torch_state():
                self._greenlet.throw()

    @property
    def activation_bytes(self) -> int:
        """The size of the activations that are still referenced."""
        storages = (tensor.untyped_storage() for tensor in list(self._activations.values()))
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    def handle_call(self, site: CallSite, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if site.op == MATCH_TOKENS_OP:
            if self._match_count == len(self.token_matches):
                self.token_matches.append(func(*args, **kwargs))
            self._match_count += 1
            return self.token_matches[self._match_count - 1]
        inputs = flatten_tree((args, kwargs)) if site in self._residual_sites else []
        self._record_residuals(site, inputs)
        if site in self._fused_sites:
            run_fused = run_attention if site.op == ATTENTION_OP else run_recurrence
            result = run_fused(func, args, kwargs, partial(self._run_projection, site))
        else:
            result = self._run_call((site, ""), func, args, kwargs)
        if inputs:
            self._record_residuals(site, inputs + flatten_tree(result))
        return result

    def _run_projection(self, site: CallSite, key: str, *operands: Tensor | None) -> Tensor:
        return self._run_call((site, key), F.linear, operands, {})

    def _run_call(
        self, key: tuple[CallSite, str], func: Any, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """Return `func(*args, **kwargs)`, and suspend if `key` is that of a pending layer."""
        index, layer = self._layers.get(key, (-1, None))
        should_suspend = layer is not None and index >= self._target_index
        call = LayerCall(layer, args, kwargs) if layer else None
        if should_suspend and self._suspend_before:
            self._suspend(index, call, None)
        result = func(*args, **kwargs)
        for tensor in flatten_tree(result):
            if tensor._base is None:
                self._activations[id(tensor)] = tensor
        if should_suspend and not self._suspend_before:
            self._suspend(index, call, result)
        if layer:
            self.residuals.pop(layer, None)
        return result

    def _record_residuals(self, site: CallSite, tensors: list[Tensor]) -> None:
        for layer in self._residual_sites.get(site, ()):
            if layer.residual and layer.residual.index < len(tensors):
                tensor = tensors[layer.residual.index]
                is_time_major = isinstance(layer, Projection) and layer.is_time_major
                self.residuals[layer] = tensor.transpose(0, 1) if is_time_major else tensor

    def _suspend(self, layer_index: int, call: LayerCall | None, output: Tensor | None) -> None:
        self._layer_index, self.suspended_call, self.output = layer_index, call, output
        try:
            with preserve_torch_state():
                self._greenlet.parent.switch()
        finally:
            self.suspended_call = self.output = None


class ForwardPair:
    """The forward passes of the original (`teacher`) and compressed (`student`) on `batch`."""

    def __init__(self, batch: Batch, teacher: ResumableForward, student: ResumableForward) -> None:
        self.batch, self.teacher, self.student = batch, teacher, student
        # Both passes merge the same tokens, so that their rows correspond.
        teacher.token_matches = student.token_matches

    def advance_to(self, layer_index: int) -> bool:
        """Run both passes up to the layer at `layer_index`, and return whether both call it."""
        return self.student.advance_to(layer_index) and self.teacher.advance_to(layer_index)

    @property
    def memory_bytes(self) -> int:
        """The size of the inputs and of both passes' activations."""
        input_bytes = sum(
            tensor.nbytes for tensor in flatten_tree((self.batch.args, self.batch.kwargs))
        )
        return input_bytes + self.teacher.activation_bytes + self.student.activation_bytes

    def close(self) -> None:
        """Unwind both passes."""
        self.teacher.close()
        self.student.close()


@dataclass(frozen=True)
class _BatchUsage:
    """The memory that one batch uses at a layer, and the rows and samples that it provides."""

    memory_bytes: int
    row_count: int = 0
    sample_count: int = 0


def iterate_layers(
    original: nn.Module,
    compressed: nn.Module,
    structure: Structure,
    layers: Sequence[DenseLayer],
    batches: Sequence[Batch],
    target_row_counts: Sequence[int],
    autocast: AutocastConfig,
) -> Generator[tuple[int, dict[int, ForwardPair]], None, None]:
    """Yield each index into `layers` with this rank's pairs suspended there, by batch index.

    A pair runs `original` and `compressed` on one of `batches`. Pairs are added until the layer
    has its entry of `target_row_counts` or the memory limit is reached. Early layers have large
    activations but many rows per sample, so they need few batches.
    """
    teacher = copy_model(original, share_weights=True)
    batches = split_calibration_batches(structure, batches)
    pairs: dict[int, ForwardPair] = {}
    memory_limit = _SEQUENTIAL.model_size_multiple * sum(p.nbytes for p in original.parameters())
    memory_limit = max(memory_limit, _SEQUENTIAL.min_memory_bytes)
    memory_limit = min(memory_limit, _SEQUENTIAL.max_memory_bytes)
    admission_limit = _SEQUENTIAL.admission_fraction * memory_limit

    def advance_batch(layer_index: int, batch_index: int) -> _BatchUsage:
        if batch_index not in pairs:
            batch = student_batch = autocast.copy_batch(batches[batch_index])
            if structure.default_trace.writes_to_inputs:
                student_batch = autocast.copy_batch(batch)
            pairs[batch_index] = ForwardPair(
                batch,
                ResumableForward(teacher, batch, layers, autocast, suspend_before=False),
                ResumableForward(compressed, student_batch, layers, autocast, suspend_before=True),
            )
        pair = pairs[batch_index]
        if not pair.advance_to(layer_index):
            return _BatchUsage(pair.memory_bytes)
        y, call, size = pair.teacher.output, pair.student.suspended_call, pair.batch.size
        assert y is not None and call is not None
        rows = min(y.numel() // y.shape[call.channel_dim], _SEQUENTIAL.max_rows_per_sample * size)
        # The sampled float32 input rows are in memory at the same time as the activations.
        return _BatchUsage(pair.memory_bytes + 4 * rows * call.column_count, rows, size)

    active_count = 0
    try:
        for layer_index, target_rows in enumerate(target_row_counts):
            reached: list[int] = []
            memory_bytes = row_count = sample_count = 0
            advance = partial(advance_batch, layer_index)
            for batch_index, usage in map_across_ranks(range(len(batches)), advance):
                if usage.sample_count:
                    reached.append(batch_index)
                memory_bytes += usage.memory_bytes
                row_count += usage.row_count
                sample_count += usage.sample_count
                has_enough = row_count >= target_rows and sample_count >= _SEQUENTIAL.min_samples
                stop_adding = has_enough or memory_bytes > admission_limit
                if (stop_adding and batch_index + 1 >= active_count) or memory_bytes > memory_limit:
                    break
            active_count = batch_index + 1
            if memory_bytes > admission_limit:
                for index in [index for index in pairs if index >= active_count]:
                    pairs.pop(index).close()
            yield layer_index, {index: pairs[index] for index in reached if index in pairs}
    finally:
        for pair in pairs.values():
            pair.close()
