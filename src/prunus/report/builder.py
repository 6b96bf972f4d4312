"""Final measurements of the original and compressed models, assembled into a report."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from prunus.data.batch import Batch
from prunus.execution.progress import track_stage
from prunus.measure.latency import Latency, measure_interleaved_latencies, measure_module_latencies
from prunus.measure.macs import count_macs
from prunus.measure.score import Comparison
from prunus.measure.size import compute_sparsity, count_parameters, is_layer
from prunus.report.schema import (
    Answer,
    ClassScore,
    HistoryEntry,
    LayerComparison,
    ModelMeasurements,
    Report,
    ScoreDetails,
    SpeedupFactors,
)
from prunus.runtimes.deployed import DeployedModel
from prunus.runtimes.file_model import FileModel
from prunus.runtimes.generation_request import (
    create_timed_call,
    find_generation_request,
    measure_generation_speeds,
)
from prunus.serialization.source_metadata import get_model_name
from prunus.structure.edits import get_edits, get_named_tensors, is_inside_modules
from prunus.structure.groups import Pin
from prunus.structure.stacks import list_removed_layers, map_module_names
from prunus.tasks.class_names import has_descriptive_names
from prunus.tasks.task import Task

_TIMING_SECONDS, _EAGER_TIMING_SECONDS = 3, 1
# Thresholds for the notes on unstructured sparsity and on slow int8.
_MIN_SPARSITY_INCREASE, _MIN_INT8_SPEEDUP = 0.1, 0.95
_OUTPUT_WIDTH_ATTRIBUTES = ("out_features", "out_channels", "nf", "hidden_size", "embed_dim")


@track_stage("Measuring the result")
def build_report(
    original: DeployedModel,
    result: DeployedModel,
    example: Batch,
    task: Task,
    comparison: Comparison,
    *,
    source: str = "val",
    selection_source: str | None = None,
    selection_sample_count: int | None = None,
    threads: int | None = None,
    keep: Sequence[str] = (),
    history: Iterable[Mapping[str, Any]] = (),
    pins: Iterable[Pin] = (),
    notes: Iterable[str] = (),
    settings: Mapping[str, Any] | None = None,
    seconds: float | None = None,
) -> Report:
    """Measure `original` and `result` on `example`, and return a report with no goals yet.

    `original` is unquantized and in the runtime of `result`. `comparison` holds their scores for
    `task` on the data that `source` names. Under `max_drop`, `selection_sample_count` samples of
    `selection_source` selected the model. Latency is measured on `threads` threads, and sparsity
    outside the modules in `keep`. The other arguments are copied into the report.
    """
    latency_before, latency_after, gain = _measure_latencies(original, result, example, threads)
    before = _measure_model(original, example, keep, comparison.before, latency_before)
    after = _measure_model(result, example, keep, comparison.after, latency_after)
    if request := find_generation_request(original.model, example):
        latencies = [before.latency_ms, after.latency_ms]
        speeds = measure_generation_speeds([original, result], latencies, request, threads)
        before, after = (
            replace(before, **speeds[0]._asdict()),
            replace(after, **speeds[1]._asdict()),
        )
    notes = [*notes, *result.notes]
    if after.sparsity > before.sparsity + _MIN_SPARSITY_INCREASE:
        notes.append("Zero weights do not reduce latency on dense kernels.")
    if gain.precision < _MIN_INT8_SPEEDUP:
        # Under a size goal, "auto" selects the precision by its size.
        can_select = result.precision == "int8" and "size" not in (settings or {})
        notes.append(
            f"{result.precision} is {1 / gain.precision:.2f}x slower than floating point in "
            f"{result.runtime} on this machine."
            + ' precision="auto" selects the faster of the two.'
            * can_select
        )
    precision = result.precision
    if converted_dtypes := _list_converted_dtypes(result):
        precision = "float32" if precision == "original" else precision
        notes.append(
            f"The model has {' and '.join(converted_dtypes)} weights, but {result.runtime} files "
            "hold floating-point values as float32. The original's size and latency are also "
            "those of a float32 file."
        )
    if isinstance(result, FileModel) and (dtype := result.session.lowered_dtype):
        notes.append(
            f"On this CPU, {result.runtime} by default computes floating-point linear layers and "
            f"some fused operations in {dtype}. Both models were measured that way."
        )
    # An int4 model has packed weights in every runtime.
    timed_model = (result.float_model or result).model if precision == "int4" else result.model
    original_edits, edits = get_edits(original.model), get_edits(result.model)
    return Report(
        model=get_model_name(original.model) or type(original.model).__name__,
        before=before,
        after=after,
        scoring=ScoreDetails(
            task.metric_name,
            task.higher_is_better,
            comparison.low,
            comparison.high,
            comparison.sample_count,
            source,
            [ClassScore(*fields) for fields in comparison.worst_classes],
            comparison.lost_classes,
            comparison.secondary_scores,
            selection_source,
            selection_sample_count,
            kl_divergence=comparison.kl_divergence,
            answer_kl_divergence=comparison.answer_kl_divergence,
            implied_drop=comparison.implied_drop,
            answers=[Answer(*texts) for texts in comparison.answers],
            collapse_cause=comparison.collapse_cause,
        ),
        goals=[],
        collapsed=comparison.collapsed,
        runtime=result.runtime,
        precision=precision,
        gain=gain,
        history=[HistoryEntry(**entry) for entry in history],
        layers=_compare_layers(original.model, timed_model, example, threads),
        pins=list(pins),
        dropped=sorted(edits.drops.keys() - original_edits.drops.keys())
        + list_removed_layers(original.model, result.model),
        factored={
            name: factor.rank
            for name, factor in edits.factors.items()
            if name not in original_edits.factors
        },
        edits=[each.to_dict() for each in edits.wrappers if each not in original_edits.wrappers],
        prompt_tokens=request.prompt_token_count if request else None,
        new_tokens=request.new_token_count if request else None,
        task=task.name,
        class_names=_list_class_names(task),
        notes=list(dict.fromkeys(notes)),
        settings=dict(settings or {}),
        seconds=seconds,
    )


def _list_class_names(task: Task) -> list[str]:
    names = task.class_names or {}
    listed = [str(names.get(index, index)) for index in range(max(names, default=-1) + 1)]
    return listed if has_descriptive_names(listed) else []


def _list_converted_dtypes(deployed: DeployedModel) -> list[str]:
    """Return the names of the weight dtypes that the export of `deployed` converted to float32."""
    if deployed.is_eager:
        return []
    dtypes = {parameter.dtype for parameter in deployed.model.parameters()} - {torch.float32}
    return sorted(str(dtype).removeprefix("torch.") for dtype in dtypes if dtype.is_floating_point)


def _has_same_architecture(first: nn.Module, second: nn.Module) -> bool:
    """Return whether the models differ at most in tensor values, which do not affect latency."""

    def describe_architecture(model: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
        return (
            {name: type(module).__qualname__ for name, module in model.named_modules()},
            {
                name: (tensor.shape, tensor.dtype)
                for name, tensor in get_named_tensors(model).items()
            },
        )

    has_same_wrappers = get_edits(first).wrappers == get_edits(second).wrappers
    return has_same_wrappers and describe_architecture(first) == describe_architecture(second)


def _measure_latencies(
    original: DeployedModel, result: DeployedModel, example: Batch, threads: int | None
) -> tuple[Latency, Latency, SpeedupFactors]:
    """Return the latencies of `original` and `result`, and the speedup of each stage.

    Stages that run the same computation share one measurement, so their ratio is exactly 1.
    """
    pruned = result.float_model or result
    if _has_same_architecture(original.model, pruned.model):
        pruned = original
    quantized = result if result.float_model else pruned
    stages = list(dict.fromkeys([original, pruned, quantized]))
    calls = [create_timed_call(stage, example) for stage in stages]
    measured = measure_interleaved_latencies(calls, threads=threads, seconds=_TIMING_SECONDS)
    latencies = dict(zip(stages, measured, strict=True))
    eager_latency = latencies[original]
    if not original.is_eager:
        # Not interleaved: PyTorch's threads spin after a call, which would slow the other runtime.
        call = create_timed_call(original.model, example)
        (eager_latency,) = measure_interleaved_latencies(
            [call], threads=threads, seconds=_EAGER_TIMING_SECONDS
        )
    gain = SpeedupFactors(
        runtime=eager_latency.median_ms / latencies[original].median_ms,
        pruning=latencies[original].median_ms / latencies[pruned].median_ms,
        precision=latencies[pruned].median_ms / latencies[quantized].median_ms,
    )
    return latencies[original], latencies[quantized], gain


def _measure_model(
    deployed: DeployedModel, example: Batch, keep: Sequence[str], score: float, latency: Latency
) -> ModelMeasurements:
    float_model = (deployed.float_model or deployed).model
    return ModelMeasurements(
        score=score,
        latency_ms=latency.median_ms,
        macs=count_macs(float_model, example),
        params=count_parameters(float_model),
        bytes=deployed.size_bytes,
        sparsity=compute_sparsity(float_model, keep),
        latency_low_ms=latency.low_ms,
        latency_high_ms=latency.high_ms,
    )


def _compare_layers(
    original: nn.Module, compressed: nn.Module, example: Batch, threads: int | None
) -> list[LayerComparison]:
    names = [name for name, module in original.named_modules() if is_layer(module)]
    modules, dropped_names = dict(compressed.named_modules()), set(get_edits(compressed).drops)
    renamed = map_module_names(original, compressed)
    kept_names = {
        name: renamed[name]
        for name in names
        if renamed.get(name) in modules
        and not is_inside_modules(f"{renamed[name]}.", dropped_names)
    }
    ms_before = ms_after = measure_module_latencies(original, example, names, threads=threads)
    if not _has_same_architecture(original, compressed):
        new_names = list(kept_names.values())
        ms_after = measure_module_latencies(compressed, example, new_names, threads=threads)
    return [
        LayerComparison(
            name,
            _get_output_width(original.get_submodule(name)),
            _get_output_width(modules[kept_names[name]]) if name in kept_names else 0,
            ms_before[name],
            ms_after[kept_names[name]] if name in kept_names else 0.0,
        )
        for name in names
    ]


def _get_output_width(layer: nn.Module) -> int:
    if isinstance(layer, nn.Sequential):  # a low-rank factorization
        return _get_output_width(layer[-1])
    widths = (getattr(layer, name) for name in _OUTPUT_WIDTH_ATTRIBUTES if hasattr(layer, name))
    return int(next(widths, 0))
