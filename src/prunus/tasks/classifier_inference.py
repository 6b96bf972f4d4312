"""Inference of the kind of classifier, and of its label encoding, from outputs and labels."""

import logging
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from prunus.data.outputs import collect_float_tensors, get_output_field
from prunus.errors import PrunusError
from prunus.tasks.classification import Classification, MultiLabelClassification
from prunus.tasks.entities import EntityTagging, parse_entity_tags
from prunus.tasks.labels import (
    VOID_PIXEL,
    LabelEncoding,
    LabelSummary,
    infer_index_encoding,
    sums_to_one,
)
from prunus.tasks.libraries import get_config_value, get_library_class_name, has_transformers_head
from prunus.tasks.segmentation import Segmentation
from prunus.tasks.spec import TaskEvidence, TaskSpec
from prunus.tasks.task import Task

logger = logging.getLogger(__name__)

# The factor by which one interpretation of the outputs must fit the labels better than another.
_DECISIVE_ERROR_RATIO = 4


def build_classifier(evidence: TaskEvidence, is_requested: bool = True) -> Task | None:
    """Return the classification task that fits `evidence`, or None.

    Unless `is_requested`, the labels or the model must show that the outputs are classes.
    """
    values, target = evidence.values, evidence.first_batch.target
    if values.ndim == 0 or not (target is None or isinstance(target, Tensor)):
        return None
    axes = (1, -1) if values.ndim > 3 else (-1, 1)
    is_binary = values.ndim == 1 or values.shape[axes[0]] == 1
    if target is None:
        if not (is_requested or _has_classifier_evidence(evidence)):
            return None
        if is_binary:
            return _build_binary(evidence, LabelEncoding())
        return _build_multiclass(evidence, axes[0], LabelEncoding())
    if target.squeeze().shape == values.squeeze().shape:
        return _build_from_dense_labels(evidence, () if is_binary else axes, is_requested)
    if is_binary:
        return None
    for axis in axes:
        if values.select(axis, 0).squeeze().shape == target.squeeze().shape:
            return _build_from_class_indices(evidence, axis)
    is_mask = values.ndim == 4 and target.squeeze(1 % target.ndim).ndim == 3
    if is_mask and (is_requested or not target.is_floating_point()):
        return _build_from_class_indices(evidence, 1)  # Masks at another resolution.
    return None


def _build_from_class_indices(evidence: TaskEvidence, axis: int) -> Classification | None:
    class_count = evidence.values.shape[axis]
    is_float = evidence.first_batch.target.is_floating_point()

    def covers_all_classes(summary: LabelSummary) -> bool:
        has_both_ends = summary.values is None or {0, class_count - 1} <= summary.values
        return has_both_ends and not is_float

    # Once both ends of the index range occur, a negative label cannot be a class.
    summary = evidence.summarize_labels(covers_all_classes)
    if not summary.is_integral:
        return None
    if evidence.values.ndim == 2 and get_output_field(evidence.output, "logits") is None:
        # A model may return its features before its logits, whose width matches the labels.
        tensors = collect_float_tensors(evidence.output)
        logits_shape = len(evidence.values), summary.maximum + 1
        if index := next((i for i, t in enumerate(tensors) if t.shape == logits_shape), 0):
            task = _build_from_class_indices(replace(evidence, output=tensors[index]), axis)
            assert task is not None
            task.output_index = index
            return task
    encoding = infer_index_encoding(summary, class_count, evidence.values.ndim == 2)
    return _build_multiclass(evidence, axis, encoding)


def _build_from_dense_labels(
    evidence: TaskEvidence, axes: tuple[int, ...], is_requested: bool
) -> Task | None:
    """Return the task for labels of the output's shape, whose class axis is one of `axes`."""
    summary = evidence.summarize_labels(_excludes_probabilities)
    class_axes = summary.distribution_axes
    if len(summary.values or ()) == 2 and 0 <= summary.minimum <= summary.maximum <= 1:
        class_axes = class_axes | summary.single_peak_axes  # Smoothing need not keep the sum at 1.
    axis = next((axis for axis in axes if axis in class_axes), None)
    if axis is not None:
        return _build_multiclass(evidence, axis, LabelEncoding(is_soft=True))
    encoding = _infer_binary_encoding(evidence, is_requested)
    return None if encoding is None else _build_binary(evidence, encoding)


def _excludes_probabilities(summary: LabelSummary) -> bool:
    return summary.minimum < -1 or (summary.maximum > 1 and summary.maximum != VOID_PIXEL)


def _infer_binary_encoding(evidence: TaskEvidence, is_requested: bool) -> LabelEncoding | None:
    """Return the encoding of labels with one binary decision per output, or None for others."""
    summary = evidence.summarize_labels(_excludes_probabilities)
    values = set() if summary.values is None else set(summary.values)
    if evidence.values.ndim > 3 and 1 in values:
        values.discard(VOID_PIXEL)
    if values and values <= {0, 1}:
        if is_requested or _outputs_probabilities(evidence):
            return LabelEncoding()
        # A model that was fitted to 0 and 1 by least squares has no decision boundary at 0.
        sigmoid_error, direct_error, _ = _compute_fit_errors(evidence)
        return None if _DECISIVE_ERROR_RATIO * direct_error < sigmoid_error else LabelEncoding()
    if values == {-1, 1}:
        return LabelEncoding(class_values=(-1, 1))
    if values == {-1, 0, 1}:
        if is_requested:
            return LabelEncoding()
        raise PrunusError(
            'The labels -1, 0 and 1 are ambiguous. Pass task="classification" if -1 marks a '
            'missing label, or task="regression" if it is a value.'
        )
    if not 0 <= summary.minimum <= summary.maximum <= 1:
        return None
    is_smoothed = len(values) == 2 and summary.minimum < 0.5 < summary.maximum
    sigmoid_error, direct_error, constant_error = _compute_fit_errors(evidence)
    are_logits = sigmoid_error < min(constant_error, direct_error / _DECISIVE_ERROR_RATIO)
    return LabelEncoding(is_soft=True) if is_requested or is_smoothed or are_logits else None


def _compute_fit_errors(evidence: TaskEvidence) -> list[float]:
    """Return the label MSE of the sigmoid of the outputs, of the outputs and of a constant."""
    outputs = torch.cat([output.flatten() for output, _ in evidence.probes])
    labels = torch.cat([target.flatten().to(outputs) for _, target in evidence.probes])
    estimates = outputs.sigmoid(), outputs, labels.nanmean()
    return [float((estimate - labels).square().nanmean()) for estimate in estimates]


def _outputs_probabilities(evidence: TaskEvidence) -> bool:
    return all(((output >= 0) & (output <= 1)).all() for output, _ in evidence.probes)


def _build_binary(evidence: TaskEvidence, encoding: LabelEncoding) -> Task:
    shape = evidence.values.shape
    task_class: type[Classification] = MultiLabelClassification
    if shape[1:].numel() == 1:
        task_class = Classification
    elif len(shape) > 3 and shape[1] == 1:
        task_class = Segmentation
    return task_class(2, evidence.has_labels, None, _outputs_probabilities(evidence), encoding)


def _build_multiclass(evidence: TaskEvidence, axis: int, encoding: LabelEncoding) -> Classification:
    values = evidence.values
    class_count = values.shape[axis]
    arguments = evidence.has_labels, axis, sums_to_one(values, axis), encoding
    if encoding.class_values:
        logger.info(
            "The labels %s are the classes 0 to %d.", encoding.class_values, class_count - 1
        )
    is_spatial = values.ndim > 3 and values.shape[2:].numel() > 1
    # A large last axis is a vocabulary, as in a language model with several codebooks.
    if is_spatial and (axis == 1 or class_count <= VOID_PIXEL):
        return Segmentation(class_count, *arguments)
    task = Classification(class_count, *arguments)
    if values.ndim >= 3:
        names = get_config_value(evidence.model, "id2label") or {}
        tags = [str(names.get(index)) for index in range(class_count)]
        if entity_tags := parse_entity_tags(tags):
            return EntityTagging(entity_tags, *arguments)
        embeddings = (m for m in evidence.model.modules() if isinstance(m, nn.Embedding))
        vocabulary_sizes = {m.num_embeddings for m in embeddings} - {2}  # 2 is the token types.
        task.tracks_classes = class_count not in vocabulary_sizes
    return task


def _has_classifier_evidence(evidence: TaskEvidence) -> bool:
    """Return whether the outputs or the model show, without labels, that it is a classifier."""
    model, values = evidence.model, evidence.values
    if values.ndim != 2 or values.shape[1] < 2:
        return False
    if sums_to_one(values, -1) or sums_to_one(values.exp(), -1):
        return True
    if get_output_field(evidence.output, "logits") is not None:
        return True
    class_count = values.shape[1]
    if getattr(model, "num_classes", None) == class_count:
        return True
    # A backbone whose head was removed returns features, which no final linear layer produced.
    linear_layers = [m for m in model.modules() if isinstance(m, nn.Linear)]
    has_head = bool(linear_layers) and linear_layers[-1].out_features == class_count
    return has_head and get_library_class_name(model, "torchvision.models") is not None


def _build_multi_label(evidence: TaskEvidence) -> Task | None:
    target = evidence.first_batch.target
    if target is None:
        return _build_binary(evidence, LabelEncoding())
    if not isinstance(target, Tensor) or target.squeeze().shape != evidence.values.squeeze().shape:
        return None
    return _build_from_dense_labels(evidence, (), is_requested=True)


def _build_segmentation(evidence: TaskEvidence) -> Task | None:
    return build_classifier(evidence) if evidence.values.ndim > 3 else None


def _is_declared_classifier(model: nn.Module) -> bool:
    # A head with one output is a regressor or a binary classifier, which the labels decide.
    has_head = has_transformers_head(model, "Classification", "ForMaskedLM")
    is_regressor = get_config_value(model, "problem_type") == "regression"
    return has_head and not is_regressor and get_config_value(model, "num_labels") != 1


CLASSIFICATION = TaskSpec(
    "classification",
    build_classifier,
    ("audio-classification", "image-classification", "text-classification", "token-classification"),
    _is_declared_classifier,
    partial(build_classifier, is_requested=False),
)
MULTI_LABEL_CLASSIFICATION = TaskSpec(
    "multi-label",
    _build_multi_label,
    is_declared_by=lambda model: (
        has_transformers_head(model, "Classification")
        and get_config_value(model, "problem_type") == "multi_label_classification"
    ),
)
SEGMENTATION = TaskSpec(
    "segmentation",
    _build_segmentation,
    ("image-segmentation",),
    lambda model: (
        has_transformers_head(model, "ForSemanticSegmentation")
        or get_library_class_name(model, "torchvision.models.segmentation") is not None
    ),
)
