"""Knowledge distillation from the original model (teacher) to the compressed model (student)."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from prunus.data.batch import Batch
from prunus.data.outputs import collect_tensors
from prunus.recovery.augment import Augmentation
from prunus.recovery.features import compute_feature_error, select_feature_modules
from prunus.recovery.forward import DataParallelForward
from prunus.structure.pruning import KeptIndices
from prunus.tasks.task import Task

_MAX_CACHE_BYTES = 2**30


@dataclass(frozen=True)
class _DistillationConfig:
    label_weight: float = 0.5
    # Added inside the logarithms, which would otherwise amplify a loss near zero.
    feature_epsilon: float = 1e-3
    output_epsilon: float = 1e-4


_DISTILLATION = _DistillationConfig()


class Distillation:
    """loss = log(feature error) + w log(output distance + 0.5 label loss)

    The logarithms put all tasks on one scale and limit the influence of difficult batches. The
    outputs of `original` for unaugmented batches are cached, up to `_MAX_CACHE_BYTES`.
    """

    def __init__(
        self,
        task: Task,
        original: nn.Module,
        augmentation: Augmentation,
        forward: DataParallelForward,
        matches_features: bool = True,
    ) -> None:
        self._task, self._original, self._augmentation = task, original, augmentation
        self._forward = forward
        self._feature_names = select_feature_modules(original) if matches_features else []
        # Each entry references its batch, so that the id in the key is not reused.
        self._cache: dict[tuple[int, bool], tuple[Batch, Any, dict[str, Tensor]]] = {}
        self._cached_bytes = Counter[bool]()

    def compute_training_loss(self, model: nn.Module, batch: Batch, kept: KeptIndices) -> Tensor:
        """Return the training loss on `batch` of `model`, which has the channels in `kept`."""
        inputs, labels_valid = self._augmentation(batch)
        target, references = self._run_teacher(inputs, training=True, cache=inputs is batch)
        output, features = self._forward(model, inputs, self._feature_names)
        feature_error = compute_feature_error(features, references, self._original, kept, inputs)
        output_loss = self._compute_output_loss(output, target, inputs, labels_valid)
        if feature_error is None:
            return output_loss
        # x / |x.detach()| has the gradient of log x, and also allows a negative custom loss.
        feature_term = feature_error / (feature_error.detach() + _DISTILLATION.feature_epsilon)
        output_scale = output_loss.detach().abs() + _DISTILLATION.output_epsilon
        return feature_term + self._task.output_weight * output_loss / output_scale

    def compute_holdout_loss(self, output: Any, batch: Batch) -> Tensor:
        """Return the loss of a model's `output` on `batch`, without the feature error."""
        target, _ = self._run_teacher(batch, training=False, cache=True)
        return self._compute_output_loss(output, target, batch, labels_valid=True)

    def compute_original_loss(self, batch: Batch) -> Tensor:
        """Return the held-out loss of the original model on `batch`."""
        target, _ = self._run_teacher(batch, training=False, cache=True)
        return self._compute_output_loss(target, target, batch, labels_valid=True)

    def _compute_output_loss(
        self, output: Any, target: Any, batch: Batch, labels_valid: bool
    ) -> Tensor:
        loss = self._task.compute_distillation_loss(output, target, batch)
        if self._task.labelled and labels_valid:
            return loss + _DISTILLATION.label_weight * self._task.compute_loss(output, batch)
        return loss

    @torch.no_grad()
    def _run_teacher(
        self, batch: Batch, training: bool, cache: bool
    ) -> tuple[Any, dict[str, Tensor]]:
        # Ranks evaluate different held-out batches but must cache the same training batches, so
        # each kind has its own byte count.
        key = (id(batch), training)
        if entry := self._cache.get(key):
            return entry[1:]
        feature_names = self._feature_names if training else ()
        output, features = self._forward(self._original, batch, feature_names)
        byte_count = sum(tensor.nbytes for tensor in collect_tensors((output, features)))
        if cache and self._cached_bytes[training] + byte_count <= _MAX_CACHE_BYTES:
            self._cache[key] = (batch, output, features)
            self._cached_bytes[training] += byte_count
        return output, features
