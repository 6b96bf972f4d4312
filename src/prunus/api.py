"""The entry points."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from prunus.allocation.latency_predictor import SavedLatencyTable
from prunus.config.compression import CompressionConfig
from prunus.config.types import OptimizerFactory, Precision, Recover
from prunus.data.reading import sample_splits
from prunus.data.unpacking import Unpack
from prunus.errors import PrunusError, PrunusWarning
from prunus.execution import ranks
from prunus.execution.seeding import use_seed
from prunus.measure.score import Scorer
from prunus.methods.auto import Auto
from prunus.methods.interface import Method
from prunus.methods.registry import resolve_method
from prunus.pipeline.conversion import Placement
from prunus.pipeline.inputs import (
    copy_for_evaluation,
    prepare_model,
    read_data,
    select_example,
)
from prunus.pipeline.job import build_config, open_job, parse_patterns
from prunus.pipeline.result import Result
from prunus.pipeline.sweep import Sweep, find_swept_goal, name_points, run_sweep
from prunus.pipeline.task_inference import resolve_task
from prunus.quantization.int8 import find_quantized_layers
from prunus.quantization.packed import find_packed_layers
from prunus.report.inspection import Inspection, build_inspection
from prunus.report.summary import format_failure_warning
from prunus.runtimes.deployed import DeployedModel
from prunus.search.table_measurement import build_latency_table
from prunus.structure.analysis import analyze_model
from prunus.tasks.task import Task

_INSPECTED_SAMPLE_COUNT, _TIMED_SAMPLE_COUNT = 64, 256


def compress(
    model: nn.Module,
    data: Any,
    *,
    val: Any = None,
    test: Any = None,
    unpack: Unpack | None = None,
    task: str | Task | None = None,
    speedup: float | None = None,
    macs: float | None = None,
    params: float | None = None,
    size: int | str | None = None,
    sparsity: float | None = None,
    pattern: str | None = None,
    max_drop: float | None = None,
    method: str | Method = "auto",
    recover: Recover | None = None,
    time_budget: float | str = "10m",
    steps: int | None = None,
    optimizer: OptimizerFactory | None = None,
    example: Any = None,
    threads: int | None = None,
    runtime: str = "torch",
    precision: Precision | None = None,
    static_shapes: bool = False,
    uniform: bool = False,
    keep: str | Sequence[str] = (),
    loss: Callable[[Any, Any], Tensor] | None = None,
    metric: Any = None,
    samples: int | None = None,
    teacher: nn.Module | None = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
    latency_device: torch.device | str | None = None,
    latency_table: SavedLatencyTable | str | Path | None = None,
    seed: int = 0,
    workdir: str | Path | None = None,
) -> Result:
    """Return a smaller, faster copy of `model`, with measurements of what that cost.

    Give at least one goal: `speedup`, `macs`, `params`, `size`, `sparsity`, `pattern` or
    `max_drop`. With none, a `precision` only quantizes, and a `teacher` only trains.
    If a goal is missed, `result.met` is false and a `PrunusWarning` names the obstacle.

    Args:
        model: A trained, eager `nn.Module`. It is not modified. A `SentenceTransformer` or
            `CrossEncoder` stands for its transformers model.
        data: Batches for calibration and training: a `DataLoader`, a `Dataset`, a tensor of
            samples, or any re-iterable. Labels are optional. For a text model, also a list or
            `datasets.Dataset` of texts, text pairs or chat records.
        val: Batches that select the model under `max_drop`, and that the report is scored on if
            there is no `test`. By default, splits held out of `data`.
        test: Batches that the report is scored on, and that never influence the result.
        unpack: `batch -> (args, kwargs, target)`, for batches of another form.
        task: The name of the task, such as "classification". By default it is inferred.
        speedup: The least ratio of the original's latency to the result's, on `example`.
        macs: The largest fraction of the multiply-accumulates to keep.
        params: The largest fraction of the parameters to keep.
        size: The largest size of the saved weights, in bytes or as text such as "10MB".
        sparsity: The least fraction of the layers' weights that is zero.
        pattern: "N:M", which keeps N of every M consecutive weights.
        max_drop: The largest drop of the score, in its own units. It overrides the other goals.
            Alone, it asks for the fastest model within it.
        method: A name in `prunus.methods.METHODS`, or a settings object from `prunus.methods`.
        recover: "none", "refit", "distill" or "finetune". By default, a refit and distillation.
        time_budget: Wall time for the job, in seconds or as text such as "10m". Scoring for the
            report is not counted.
        steps: A fixed number of training steps in place of `time_budget`. The result is then
            reproducible, unless a goal depends on timings.
        optimizer: `parameters -> Optimizer`. By default, Adam and Muon with a tuned learning rate.
        example: The batch that MACs and latency are measured on. By default, a median sample.
        threads: The number of CPU threads, for the job and for its latency measurements.
        runtime: What the result runs in: "torch", "onnxruntime", "openvino", or "auto" for the
            fastest of those that are installed.
        precision: "original", "int8", "int4" for weights only, or "auto" for the formats that are
            accurate and serve the goals. By default, only the method "hotspot" quantizes.
        static_shapes: Whether an exported file accepts only the shapes of `example`, which can
            make it faster.
        uniform: Whether to keep to the shapes that a transformers config can express. The saved
            directory then also loads with `from_pretrained`.
        keep: Glob patterns of the modules whose output width must not change.
        loss: `loss(output, target)`, in place of the task's.
        metric: An object with `update` and `compute`, or a function of all outputs and targets,
            in place of the task's. It needs the attribute `higher_is_better`.
        samples: The number of samples to draw from `data`. By default it depends on their size.
        teacher: The original, if `model` is an earlier result. It is distilled from, and the goals
            and the report refer to it.
        device: Where the job computes. By default, a GPU if there is one; the result is then moved
            back to the device of `model`.
        dtype: The floating-point type that the job computes in. By default, the fastest on
            `device`. The result is measured and saved in the type of `model`.
        latency_device: Where the original and the result are timed and scored. By default,
            `device` for the runtime "torch", and otherwise the CPU.
        latency_table: What `measure_latency_table` gave on the machine that will serve the result,
            or its path. Latencies are then predicted for that machine.
        seed: The seed for sampling and training. The caller's random state is not changed.
        workdir: A directory that an interrupted job resumes from.

    Raises:
        PrunusError: The arguments, the model or the data are invalid. The message names the cause.
    """
    arguments = dict(locals())
    config = build_config(arguments)
    only_trains = teacher is not None and (method == "auto" or isinstance(method, Auto))
    settings = resolve_method(method, config.goals, quantizes=config.quantizes or only_trains)
    with open_job(arguments, config, settings) as runner:
        result = runner.run_job(runner.config)
    return _finish_result(result, arguments)


def sweep_tradeoff(model: nn.Module, data: Any, **options: Any) -> Sweep:
    """Return a list with one `Result` for each value of a goal, in the order given.

        results = sweep_tradeoff(model, data, macs=[0.7, 0.5, 0.35])
        results.save("out")

    `options` are the arguments of `compress`, with a list for exactly one goal. The points share
    one analysis and calibration. The most compressed one has all of `time_budget` or `steps`, and
    the others a part each.
    """
    arguments = _bind_arguments("sweep_tradeoff", model, data, options)
    goal, values = find_swept_goal(arguments)
    configs = [build_config(arguments | {goal: value}) for value in values]
    points = [config.goals for config in configs]
    method = resolve_method(arguments["method"], points[0])
    names = name_points(goal, points)
    with open_job(arguments, configs[0], method, variation=points) as runner:
        results, reference = run_sweep(runner, goal, points)
    for result in results:
        _finish_result(result, arguments)
    return Sweep(results, goal, names, reference and _move_result(reference, arguments))


def export(model: nn.Module | DeployedModel, data: Any, *, runtime: str, **options: Any) -> Result:
    """Return `model`, such as a loaded result, in `runtime`, with no pruning or training.

    `data` gives the input shapes, and calibrates int8 or a new `precision`. By default, the layers
    that are quantized in `model` stay so. The int8 layers of an exported result are known only to
    `result.deployed` or `load_deployed_model`, which `model` may be. `options` are the arguments of
    `compress`, without goals. The report compares with `model` in floating point, or a `teacher`.
    """
    if not isinstance(model, DeployedModel):
        model = copy_for_evaluation(model)
        model = DeployedModel(model, layers=find_quantized_layers(model))
    arguments = _bind_arguments("export", model.model, data, options | {"runtime": runtime})
    precision, packed, int8_modules = arguments["precision"], None, None
    if find_packed_layers(model.model):
        # Weight-only formats are copied to the new runtime, and not rounded again.
        if precision is None or precision == model.precision == "int4":
            arguments["precision"], packed = None, model.model
    elif precision is None and model.int8_layers:
        arguments["precision"], int8_modules = "int8", model.int8_layers
    with open_job(arguments, _build_config_without_goals("export", arguments), Auto()) as runner:
        result = runner.deploy_model(runner.config, int8_modules, packed)
    return _finish_result(result, arguments)


def measure_latency_table(model: nn.Module, data: Any, **options: Any) -> SavedLatencyTable:
    """Time `model` on this machine, for `compress(latency_table=...)` on another.

    `options` are the arguments of `compress`, without goals: chiefly `runtime`, `precision`,
    `threads`, `example` and `device`. Call `save(path)` on the table.
    """
    arguments = _bind_arguments("measure_latency_table", model, data, options)
    config = _build_config_without_goals("measure_latency_table", arguments)
    if config.precision not in (None, "original", "int8"):
        raise PrunusError(f'precision must be "original" or "int8"; got {config.precision!r}.')
    config = replace(config, samples=config.samples or _TIMED_SAMPLE_COUNT)
    with open_job(arguments, config, Auto()) as runner:
        return build_latency_table(runner.contexts.create_context(runner.config))


def _bind_arguments(name: str, model: Any, data: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Return all the arguments of `compress` for the `options` of the function `name`."""
    defaults = compress.__kwdefaults__ or {}
    if unknown := sorted(options.keys() - defaults.keys()):
        raise TypeError(f"{name}() got an unexpected keyword argument {unknown[0]!r}")
    return defaults | options | {"model": model, "data": data}


def _build_config_without_goals(name: str, arguments: dict[str, Any]) -> CompressionConfig:
    config = build_config(arguments | {"recover": "none"})
    if goals := config.goals.to_dict():
        raise PrunusError(f"{name} takes no goal; got {', '.join(goals)}. Use compress.")
    return config


def _finish_result(result: Result, arguments: dict[str, Any]) -> Result:
    if not result.met:
        warnings.warn(format_failure_warning(result.report), PrunusWarning, stacklevel=3)
    return _move_result(result, arguments)


def _move_result(result: Result, arguments: dict[str, Any]) -> Result:
    if arguments["device"] is None and arguments["latency_device"] is None:
        result.model.to(Placement.from_model(arguments["model"]).device)
    return result


def inspect(
    model: nn.Module,
    data: Any = None,
    *,
    example: Any = None,
    unpack: Unpack | None = None,
    keep: str | Sequence[str] = (),
    threads: int | None = None,
    device: torch.device | str | None = None,
) -> Inspection:
    """Return the time and bytes of each module of `model`, its prunable groups, and its pins.

    It needs `data` or an `example`. The arguments are those of `compress`.
    """
    if data is None and example is None:
        raise PrunusError("inspect runs the model, so it needs data or an example.")
    keep = parse_patterns(keep)
    model = prepare_model(model, device, keep)
    batches = read_data([example] if data is None else data, model, unpack=unpack)
    sample, _ = sample_splits(
        batches, sample_count=_INSPECTED_SAMPLE_COUNT, seed=0, holdout_count=0
    )
    example_batch = select_example(model, sample, example, unpack)
    structure = analyze_model(model, sample, example_batch, keep)
    return build_inspection(
        model,
        example_batch,
        widths=structure.groups,
        pins=structure.pins,
        module_macs=structure.compute_module_macs(),
        threads=threads,
    )


def evaluate(
    model: nn.Module | DeployedModel,
    data: Any,
    *,
    unpack: Unpack | None = None,
    task: str | Task | None = None,
    metric: Any = None,
) -> dict[str, Any]:
    """Return the `score` of `model` on labelled `data`, its `metric`, and the count of `rows`.

    `model` may be `result.deployed`. The other arguments are those of `compress`.
    """
    module = copy_for_evaluation(model.model if isinstance(model, DeployedModel) else model)
    batches = read_data(data, module, unpack=unpack, task=task)
    resolved = resolve_task(module, batches, task, None, metric)
    if resolved.compares_with_original:
        raise PrunusError("evaluate needs labels, and data has none that fit the task.")
    with (
        ranks.enable_distributed(next(chain(module.parameters(), module.buffers())).device),
        use_seed(0),
    ):
        scorer = Scorer(resolved, model if isinstance(model, DeployedModel) else module, batches)
    scores = {"score": scorer.baseline, "metric": resolved.metric_name, "rows": scorer.sample_count}
    return scores | scorer.secondary_baselines
