"""Select the int8 layers: all but those that are too sensitive, or slower in int8."""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch

from prunus.data.batch import Batch
from prunus.errors import wrap_errors
from prunus.execution.journal import sync_clock
from prunus.measure.latency import measure_interleaved_latencies
from prunus.quantization.int8 import find_quantized_layers
from prunus.quantization.packed import find_packed_layers
from prunus.quantization.plan import QuantizationPlan
from prunus.quantization.sensitivity import rank_layer_subsets
from prunus.runtimes.comparison import compute_output_error
from prunus.runtimes.deployed import DeployedModel
from prunus.runtimes.generation_request import create_timed_call
from prunus.runtimes.int8_savings import measure_int8_savings
from prunus.runtimes.interface import VALIDATION_BATCH_COUNT, ExportedModel
from prunus.runtimes.weight_only import deploy_packed_model, deploy_packed_trial
from prunus.structure.edits import is_inside_modules
from prunus.tasks.task import Task

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _MixedPrecisionConfig:
    negligible_error: float = 0.01  # relative output error that is accepted without scoring
    max_unscored_error: float = 0.05  # the limit for a task with no interpretable score
    max_attempts: int = 5
    min_mac_fraction: float = 0.5  # in int8; the next applies if accuracy is required
    min_required_mac_fraction: float = 0.1
    max_latency_ratio: float = 0.97  # below which a candidate counts as faster
    sensitivity_sample_count: int = 4


_CONFIG = _MixedPrecisionConfig()
_SLOW_LAYER_FILTERS: dict[str, Callable[[Any], bool]] = {
    "grouped convolutions": lambda layer: getattr(layer, "groups", 1) > 1,
    "convolutions with few input channels": lambda layer: getattr(layer, "in_channels", 8) < 8,
}


@dataclass(frozen=True)
class AccuracyCheck:
    """A `predicate` that is true of a sufficiently accurate model.

    If it `is_required` (the user set `max_drop`), no model that fails it is returned. Otherwise
    it is called only for a task with a score, and when the output error is not negligible.
    """

    predicate: Callable[[DeployedModel], bool] = lambda _: False
    is_required: bool = False


def find_fastest(candidates: Sequence[DeployedModel], example: Batch, threads: int | None) -> int:
    """Return the index of the fastest of `candidates` on `example`. Near ties go to the first."""
    if len(candidates) == 1:
        return 0
    calls = [create_timed_call(candidate, example) for candidate in candidates]
    latencies = [
        t.median_ms for t in measure_interleaved_latencies(calls, threads=threads, seconds=1)
    ]
    latencies[0] *= _CONFIG.max_latency_ratio
    return latencies.index(min(latencies))


def deploy_trial(
    exported: ExportedModel,
    *,
    precision: str,
    int8_modules: Iterable[str] | None = None,
    reference: DeployedModel | None = None,
) -> DeployedModel:
    """Return `exported` as `select_precision` probably would, with no accuracy check or timing."""
    if precision == "int4":
        return deploy_packed_trial(exported)
    scheme = exported.schemes[0]
    if reference:
        layers = [name for name in exported.quantizable_layers if name in reference.int8_layers]
        scheme = reference.plan.scheme if reference.plan else scheme
    elif int8_modules is not None or precision == "int8":
        layers = _filter_layers(exported, int8_modules)
    else:
        layers = []  # "auto" may reject int8, so a trial cannot assume it
    if not layers:
        return exported.float_model
    return exported.apply_quantization(QuantizationPlan(tuple(layers), scheme, is_trial=True))


def select_precision(
    exported: ExportedModel,
    task: Task,
    accuracy: AccuracyCheck,
    *,
    precision: str,
    int8_modules: Iterable[str] | None = None,
    reference: DeployedModel | None = None,
    deadline: float = math.inf,
) -> DeployedModel:
    """Return the fastest form of `exported` at `precision` that passes `accuracy`.

    `int8_modules` restricts int8 to those modules; the default is the layers that are already
    int8 in the source model, or all. The search starts from the plan of `reference`, a deployment
    of a related model, and starts no attempt after `deadline`. The result's notes give the reason
    for each layer that stays in floating point.
    """
    source, float_model = exported.source, exported.float_model
    prequantized = find_quantized_layers(source.model)
    if precision == "original" and not prequantized:
        return float_model
    if precision == "original" and find_packed_layers(source.model):
        return deploy_packed_model(exported, source.model)
    selected: DeployedModel | None
    if precision == "original" and float_model.is_eager:
        selected = DeployedModel(source.model, layers=prequantized)
    else:
        modules = (prequantized or None) if int8_modules is None else int8_modules
        if not (layers := _filter_layers(exported, modules)):
            return keep_float_model(float_model, "no layer can be stored in int8")
        search = _LayerSearch(exported, task, accuracy, deadline)
        with wrap_errors(f"{float_model.runtime} could not quantize the model"), torch.no_grad():
            selected = search.select_model(layers, precision != "auto", reference)
        if selected is None:
            return keep_float_model(float_model, "int8 lowered the score more than is allowed")
        if not selected.int8_layers:
            return keep_float_model(float_model, "no layer can be stored in int8")
        requested = selected.plan.layers if selected.plan else ()
        skipped = [name for name in requested if name not in selected.int8_layers]
        reason = (
            f"because they are tied to a float layer or {selected.runtime} cannot quantize them"
        )
        unsupported = exported.unsupported_weights if modules is None else []
        note_float_weights(selected, reason, skipped + unsupported)
        candidates = [float_model, selected]
        if precision == "auto" and not find_fastest(candidates, source.example, source.threads):
            return keep_float_model(float_model, "int8 was no faster on this machine")
    logger.info("Selected int8 for %d layers.", len(selected.int8_layers))
    selected.float_model = float_model
    return selected


def _filter_layers(exported: ExportedModel, modules: Iterable[str] | None) -> list[str]:
    if modules is None:
        return exported.quantizable_layers
    module_set = set(modules)
    return [
        name for name in exported.quantizable_layers if is_inside_modules(f"{name}.", module_set)
    ]


def keep_float_model(float_model: DeployedModel, reason: str) -> DeployedModel:
    """Return `float_model` with a note of the `reason` for not quantizing it."""
    float_model.notes.append(f"The model stays in floating point: {reason}.")
    logger.info(float_model.notes[-1])
    return float_model


def note_float_weights(deployed: DeployedModel, reason: str, names: Sequence[str]) -> None:
    """Add a note to `deployed` with the `reason` why the weights `names` are not quantized."""
    if names:
        remainder = f" and {len(names) - 5} more" if names[5:] else ""
        deployed.notes.append(
            f"Left in floating point {reason}: {', '.join(names[:5])}{remainder}."
        )


@dataclass
class _LayerSearch:
    exported: ExportedModel
    task: Task
    accuracy: AccuracyCheck
    deadline: float

    def select_model(
        self, layers: Sequence[str], prefers_int8: bool, reference: DeployedModel | None
    ) -> DeployedModel | None:
        """Return the fastest accurate model with a subset of `layers` in int8.

        If none is accurate, return None, or the most accurate one if `prefers_int8` and accuracy
        is not required.
        """
        schemes, initial_layers = self.exported.schemes, layers
        shared = [name for name in layers if reference and name in reference.int8_layers]
        if reference and reference.plan and shared:
            schemes, initial_layers = (reference.plan.scheme,), shared
        candidates = [
            self._quantize_layers(initial_layers, scheme)
            for index, scheme in enumerate(schemes)
            if index == 0 or sync_clock() < self.deadline
        ]
        # Scoring costs more than timing, so a slower scheme is scored only if the fastest fails.
        candidates.insert(0, candidates.pop(self._find_fastest(candidates)))
        if (best := next(filter(self._is_accurate, candidates), None)) is None:
            best, is_accurate = self._exclude_sensitive_layers(
                min(candidates, key=self._compute_error)
            )
            if not is_accurate and (self.accuracy.is_required or not prefers_int8):
                return None
        assert best.plan is not None
        sensitive = [name for name in initial_layers if name not in best.plan.layers]
        note_float_weights(best, "as the most sensitive to int8", sensitive)
        if initial_layers is layers:
            return self._exclude_slow_layers(best, best.plan.scheme)
        inherited = [name for name in layers if name not in initial_layers]
        note_float_weights(best, "as they were for the unpruned model", inherited)
        return best

    def _quantize_layers(self, layers: Sequence[str], scheme: str) -> DeployedModel:
        logger.debug("Quantizing %d layers with the %s scheme.", len(layers), scheme)
        return self.exported.apply_quantization(QuantizationPlan(tuple(layers), scheme))

    def _exclude_sensitive_layers(self, deployed: DeployedModel) -> tuple[DeployedModel, bool]:
        """Shrink the plan of `deployed` until it is accurate. Return the last model and if so."""
        assert deployed.plan is not None
        if sync_clock() > self.deadline:
            return deployed, False
        layers, scheme = deployed.plan.layers, deployed.plan.scheme
        batch = self.exported.source.calibration_batches[0]
        subsets = rank_layer_subsets(
            self.exported.float_model.model,
            layers,
            batch.slice_samples(0, _CONFIG.sensitivity_sample_count),
            self.task,
            measure_int8_savings(self.exported, layers),
        )
        is_required = self.accuracy.is_required
        min_fraction = (
            _CONFIG.min_required_mac_fraction if is_required else _CONFIG.min_mac_fraction
        )
        for subset, mac_fraction in subsets[: _CONFIG.max_attempts]:
            if sync_clock() > self.deadline or mac_fraction < min_fraction:
                break
            if self._is_accurate(deployed := self._quantize_layers(subset, scheme)):
                return deployed, True
        return deployed, False

    def _exclude_slow_layers(self, best: DeployedModel, scheme: str) -> DeployedModel:
        """Return `best`, or a faster model with one kind of layer back in floating point."""
        model = self.exported.float_model.model
        for kind, matches in _SLOW_LAYER_FILTERS.items():
            subset = [name for name in best.int8_layers if not matches(model.get_submodule(name))]
            if not 0 < len(subset) < len(best.int8_layers) or sync_clock() > self.deadline:
                continue
            candidate = self._quantize_layers(subset, scheme)
            if self._find_fastest([best, candidate]) and self._is_accurate(candidate):
                candidate.notes = list(best.notes)
                slow = [name for name in best.int8_layers if name not in subset]
                note_float_weights(candidate, f"where they ran faster ({kind})", slow)
                best = candidate
        return best

    def _find_fastest(self, candidates: Sequence[DeployedModel]) -> int:
        return find_fastest(candidates, self.exported.source.example, self.exported.source.threads)

    def _is_accurate(self, deployed: DeployedModel) -> bool:
        if self.accuracy.is_required:
            return self.accuracy.predicate(deployed)
        error = self._compute_error(deployed)
        if not self.task.has_quality_metric:
            return error <= _CONFIG.max_unscored_error
        return error <= _CONFIG.negligible_error or self.accuracy.predicate(deployed)

    def _compute_error(self, deployed: DeployedModel) -> float:
        batches = self.exported.source.calibration_batches[:VALIDATION_BATCH_COUNT]
        return fmean(compute_output_error(deployed, self.exported.float_model, b) for b in batches)
