"""Semantic segmentation, scored by mean intersection over union."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from prunus.data.batch import Batch
from prunus.data.outputs import Model
from prunus.tasks.class_metrics import IouAccumulator
from prunus.tasks.classification import OverlapClassification
from prunus.tasks.metrics import MetricAccumulator


class Segmentation(OverlapClassification):
    """One class for each pixel or voxel. Logits are resized to the resolution of the labels."""

    name = "segmentation"
    metric_name = "mIoU"

    def align_logits(self, output: Any, labels: Tensor) -> Tensor:
        logits = self.extract_logits(output)
        if logits[..., 0].numel() == labels.numel():
            return logits
        if self.axis is None:
            logits = logits.squeeze(1)  # The single channel of a binary mask.
        resized = F.interpolate(logits.movedim(-1, 1), labels.shape[-2:], mode="bilinear")
        return resized.movedim(1, -1)

    def compute_predictions(self, model: Model, batch: Batch) -> Any:
        # Without labels, the scorer keeps the original model's masks in memory.
        return super().compute_predictions(model, batch).short()

    def create_accumulator(self, with_interval: bool) -> MetricAccumulator:
        return IouAccumulator(self.class_count)
