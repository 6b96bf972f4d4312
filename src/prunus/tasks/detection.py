"""Object detection, scored by COCO mean average precision."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from prunus.data.batch import Batch
from prunus.data.outputs import Model, get_main_output, get_output_field
from prunus.errors import PrunusError, import_optional, summarize_error
from prunus.tasks.classification import Classification
from prunus.tasks.libraries import get_library_class_name, has_transformers_head
from prunus.tasks.losses import promote_precision, sample_noise
from prunus.tasks.metrics import DatasetAccumulator, MetricAccumulator
from prunus.tasks.spec import TaskEvidence, TaskSpec
from prunus.tasks.task import Task

# The boxes of one image, with their labels and scores.
Detections = dict[str, Tensor]


@dataclass(frozen=True)
class DetectionConfig:
    """The thresholds of the detection losses and metric."""

    min_reference_score: float = 0.5  # for a detection of the original model to be a reference
    min_matching_iou: float = 0.5
    max_box_count: int = 100
    # The box error, as a fraction of the image size, that is weighted like an uncertain class.
    box_tolerance: float = 0.05


_CONFIG = DetectionConfig()
_TORCHVISION = "torchvision.models.detection"
_OUTPUT_KEYS = ("boxes", "scores", "labels")


class Detection(Task):
    """A model that returns `boxes`, `scores` and `labels` for each image, as in torchvision.

    Without labels, the references are the confident detections of the original model.
    """

    name = "detection"
    autocast_tolerance = 0.08
    higher_is_better = has_quality_metric = True

    def __init__(self, labelled: bool) -> None:
        self.compares_with_original = not labelled
        self.metric_name = "mAP" if labelled else "mAP against the original"

    def compute_fisher_loss(self, output: Any, batch: Batch, generator: torch.Generator) -> Tensor:
        total = torch.zeros(())
        for detections in output:
            scores = promote_precision(detections["scores"]).clamp(1e-6, 1 - 1e-6)
            boxes = promote_precision(detections["boxes"])
            labels = (sample_noise(torch.rand, scores, generator) < scores).to(scores)
            total = total - (labels * scores.log() + (1 - labels) * (-scores).log1p()).sum()
            shifts = boxes / _compute_box_sizes(boxes) * sample_noise(torch.randn, boxes, generator)
            total = total + (shifts.sum(1) * scores.detach()).sum()
        return total

    def compute_distillation_loss(self, output: Any, teacher_output: Any, batch: Batch) -> Tensor:
        """Return the score and coordinate error of each box against the teacher's matching box."""
        box_iou = import_optional("torchvision.ops", "vision").box_iou
        total = torch.zeros(())
        for student, teacher in zip(output, teacher_output, strict=True):
            target_scores = torch.zeros_like(student["scores"])
            if len(student["boxes"]) and len(teacher["boxes"]):
                is_same_class = student["labels"][:, None] == teacher["labels"]
                iou, indices = (box_iou(student["boxes"], teacher["boxes"]) * is_same_class).max(1)
                is_match = iou > _CONFIG.min_matching_iou
                target_scores = (teacher["scores"][indices] * is_match).detach()
                target_boxes = teacher["boxes"][indices].detach()
                errors = (student["boxes"] - target_boxes).abs() / _compute_box_sizes(target_boxes)
                total = total + (target_scores * errors.T).sum()
            total = total + (student["scores"] - target_scores).square().sum()
        return total / batch.size

    def compute_predictions(self, model: Model, batch: Batch) -> Any:
        return [_select_keys(detections, _OUTPUT_KEYS) for detections in batch.call_model(model)]

    def get_references(self, batch: Batch, original_predictions: Any) -> Any:
        if not self.compares_with_original:
            return [self._convert_annotation(target) for target in batch.target]
        return [
            {
                key: detections[key][detections["scores"] > _CONFIG.min_reference_score]
                for key in ("boxes", "labels")
            }
            for detections in original_predictions
        ]

    def create_accumulator(self, with_interval: bool) -> MetricAccumulator:
        import_optional("pycocotools", "vision")
        metric = import_optional("torchmetrics.detection", "vision").MeanAveragePrecision()
        metric.warn_on_many_detections = False
        # The library returns -1 if there is no reference box.
        return DatasetAccumulator(
            metric, lambda scores: 100 * max(float(scores["map"]), 0), with_interval
        )

    def is_near_chance(self, score: float, sample_count: int) -> bool:
        return score < 1

    def _convert_annotation(self, target: Detections) -> Detections:
        return _select_keys(target, ("boxes", "labels", "iscrowd"))


class TorchvisionDetection(Detection):
    """A torchvision detector, which returns its losses for `targets` in training mode."""

    @property
    def supports_finetuning(self) -> bool:
        return not self.compares_with_original

    def compute_training_loss(
        self, model: nn.Module, batch: Batch, run_model: Callable[[nn.Module, Batch], Any]
    ) -> Tensor:
        targets = [_select_trainable_boxes(target) for target in batch.target]
        # Only the detector's own modules switch mode, so BatchNorm and dropout are unaffected.
        modules = [
            m for m in model.modules() if get_library_class_name(m, _TORCHVISION) and not m.training
        ]
        try:
            for module in modules:
                module.training = True
            return torch.stack(
                [*model(*batch.args, **batch.kwargs, targets=targets).values()]
            ).sum()
        except (AssertionError, KeyError, ValueError) as error:
            raise PrunusError(
                f"The detector rejected the targets: {summarize_error(error)}"
            ) from error
        finally:
            for module in modules:
                module.training = False

    def compute_loss(self, output: Any, batch: Batch) -> Tensor:
        """Return the error of the final detections in `output`, for monitoring held-out data."""
        if not self.supports_finetuning:
            return super().compute_loss(output, batch)
        targets = [
            target | {"scores": torch.ones_like(target["boxes"][:, 0])}
            for target in map(_select_trainable_boxes, batch.target)
        ]
        # The first term counts false detections, and the second counts missed boxes.
        return self.compute_distillation_loss(
            output, targets, batch
        ) + self.compute_distillation_loss(targets, output, batch)


class QueryDetection(Detection):
    """A `model` with `class_count` logits and a box for each of its queries, as in DETR.

    Boxes stay in fractions of the image size, since scaling an axis does not change the IoU.
    """

    def __init__(self, labelled: bool, model: Any, class_count: int) -> None:
        super().__init__(labelled)
        self.config = model.config
        self.matching_loss = model.loss_function
        self.labelled = labelled
        self.has_background = class_count > self.config.num_labels
        axis = -1 if self.has_background else None
        self.classification = Classification(class_count, labelled=False, axis=axis)

    def compute_loss(self, output: Any, batch: Batch) -> Tensor:
        if not self.labelled:
            return super().compute_loss(output, batch)
        if getattr(self.config, "auxiliary_loss", False):
            raise PrunusError(
                "With config.auxiliary_loss=True, the detector's loss needs intermediate outputs. "
                'Use recover="distill".'
            )
        logits = get_main_output(output)
        targets = [_remove_crowds(target, logits.dtype) for target in batch.target]
        return self.matching_loss(logits, targets, logits.device, _get_boxes(output), self.config)[
            0
        ]

    def compute_fisher_loss(self, output: Any, batch: Batch, generator: torch.Generator) -> Tensor:
        boxes = _get_boxes(output)
        shifts = (boxes * sample_noise(torch.randn, boxes, generator)).sum(-1)
        confidences = self._compute_probabilities(output).detach().amax(-1)
        box_loss = (shifts / _CONFIG.box_tolerance * confidences).sum()
        return self.classification.compute_fisher_loss(output, batch, generator) + box_loss

    def compute_distillation_loss(self, output: Any, teacher_output: Any, batch: Batch) -> Tensor:
        errors = F.l1_loss(
            _get_boxes(output), _get_boxes(teacher_output).detach(), reduction="none"
        )
        confidences = self._compute_probabilities(teacher_output).detach().amax(-1)
        box_loss = (errors.mean(-1) / _CONFIG.box_tolerance * confidences).mean()
        return (
            self.classification.compute_distillation_loss(output, teacher_output, batch) + box_loss
        )

    def compute_predictions(self, model: Model, batch: Batch) -> Any:
        output, predictions = batch.call_model(model), []
        images = zip(self._compute_probabilities(output), _get_boxes(output), strict=True)
        for probabilities, boxes in images:
            if self.has_background:
                scores, labels = probabilities.max(-1)
            else:
                box_count = min(_CONFIG.max_box_count, probabilities.numel())
                scores, indices = probabilities.flatten().topk(box_count)
                class_count = probabilities.shape[1]
                boxes, labels = boxes[indices // class_count], indices % class_count
            predictions.append(
                {"boxes": _convert_to_corners(boxes), "scores": scores, "labels": labels}
            )
        return predictions

    def _convert_annotation(self, target: Detections) -> Detections:
        converted = {
            "boxes": _convert_to_corners(target["boxes"]),
            "labels": target["class_labels"],
        }
        return super()._convert_annotation(target | converted)

    def _compute_probabilities(self, output: Any) -> Tensor:
        logits = get_main_output(output)
        return logits.softmax(-1)[..., :-1] if self.has_background else logits.sigmoid()


def _select_keys(detections: Detections, keys: tuple[str, ...]) -> Detections:
    return {key: detections[key] for key in keys if key in detections}


def _select_trainable_boxes(target: Detections) -> Detections:
    """Return `target` without crowd annotations and empty boxes, which torchvision rejects."""
    is_valid = (target["boxes"][:, 2:] > target["boxes"][:, :2]).all(1)
    is_valid &= target.get("iscrowd", torch.zeros_like(target["labels"])) == 0
    keys = target.keys() & {"boxes", "labels", "masks", "keypoints"}
    return {key: target[key][is_valid] for key in keys}


def _remove_crowds(target: Detections, dtype: torch.dtype) -> Detections:
    labels = target["class_labels"]
    is_single = target.get("iscrowd", torch.zeros_like(labels)) == 0
    return {"class_labels": labels[is_single], "boxes": target["boxes"][is_single].to(dtype)}


def _get_boxes(output: Any) -> Tensor:
    return promote_precision(get_output_field(output, "pred_boxes"))


def _convert_to_corners(boxes: Tensor) -> Tensor:
    center, size = boxes.float().chunk(2, dim=-1)
    return torch.cat([center - size / 2, center + size / 2], dim=-1)


def _compute_box_sizes(boxes: Tensor) -> Tensor:
    return (boxes[:, 2:] - boxes[:, :2]).detach().clamp_min(1).repeat(1, 2)


def _build_task(evidence: TaskEvidence) -> Task | None:
    model, output = evidence.model, evidence.output
    if get_output_field(output, "pred_boxes") is not None and get_library_class_name(
        model, "transformers"
    ):
        return QueryDetection(evidence.has_labels, model, evidence.values.shape[-1])
    first_image = output[0] if isinstance(output, list) else None
    if isinstance(first_image, Mapping) and set(_OUTPUT_KEYS) <= first_image.keys():
        task_class = (
            TorchvisionDetection if get_library_class_name(model, _TORCHVISION) else Detection
        )
        return task_class(evidence.has_labels)
    return None


DETECTION = TaskSpec(
    "detection",
    _build_task,
    ("object-detection",),
    lambda model: (
        has_transformers_head(model, "ForObjectDetection")
        or get_library_class_name(model, _TORCHVISION) is not None
    ),
    _build_task,
)
