"""From the arguments of `prunus.compress` to a job that is ready to run."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from prunus.allocation.latency_predictor import SavedLatencyTable
from prunus.config.compression import AUTO_RUNTIME, CompressionConfig
from prunus.config.goals import Goals
from prunus.errors import PrunusError, wrap_errors
from prunus.execution import ranks
from prunus.execution.progress import track_stage
from prunus.execution.seeding import use_seed
from prunus.execution.workdir import open_workdir
from prunus.measure.latency import use_thread_count
from prunus.measure.size import count_parameters
from prunus.methods.interface import Method
from prunus.pipeline.context_factory import References
from prunus.pipeline.conversion import Placement, cast_model
from prunus.pipeline.identity import build_job_identity
from prunus.pipeline.inputs import choose_default_device, prepare_inputs, prepare_model
from prunus.pipeline.memory import estimate_required_bytes, measure_free_bytes
from prunus.pipeline.runner import JobRunner
from prunus.pipeline.runtime_selection import check_runtime
from prunus.pipeline.teacher import check_teacher
from prunus.pipeline.uniform import prepare_uniform_inputs
from prunus.recovery.state import get_tensors, restore_state
from prunus.runtimes.registry import get_runtime

_DTYPES = {name: getattr(torch, name) for name in ("float32", "bfloat16", "float16", "float64")}
_INPUT_NAMES = ("val", "test", "unpack", "example", "task", "loss", "metric")


def build_config(arguments: Mapping[str, Any]) -> CompressionConfig:
    """Return the validated scalar `arguments` of `prunus.compress`."""
    goals = Goals(**{field.name: arguments[field.name] for field in fields(Goals)})
    values = {**arguments, "goals": goals, "keep": parse_patterns(arguments["keep"])}
    config = CompressionConfig(**{f.name: values[f.name] for f in fields(CompressionConfig)})
    check_runtime(config.runtime)
    return config


def parse_patterns(keep: str | Sequence[str]) -> tuple[str, ...]:
    """Return the argument `keep` as a tuple of patterns."""
    return (keep,) if isinstance(keep, str) else tuple(keep)


def parse_dtype(dtype: torch.dtype | str) -> torch.dtype:
    """Return the floating-point type that `dtype` is or names."""
    if (name := str(dtype).removeprefix("torch.")) not in _DTYPES:
        raise PrunusError(f"dtype must be one of {', '.join(_DTYPES)}; got {dtype!r}.")
    return _DTYPES[name]


@contextmanager
def open_job(
    arguments: Mapping[str, Any], config: CompressionConfig, method: Method, variation: Any = None
) -> Iterator[JobRunner]:
    """Yield the runner for `arguments`, within their processes, threads, seed and workdir.

    `config` and `method` are validated from `arguments`. `variation` holds anything else that
    determines the results, such as the values of a sweep.
    """
    start = time.monotonic()
    with (
        ranks.enable_distributed(arguments["device"]),
        use_thread_count(config.threads),
        use_seed(config.seed),
        torch.inference_mode(False),
        torch.enable_grad(),
        track_stage("Compressing"),
    ):
        model, teacher = prepare_model(arguments["model"], None, config.keep), arguments["teacher"]
        if teacher is not None:
            with wrap_errors("Invalid teacher"):
                teacher = prepare_model(teacher, None, ())
        table = _load_latency_table(arguments["latency_table"], config, teacher, model)
        stored = Placement.from_model(model)
        device = _resolve_device(
            "device", arguments["device"] or choose_default_device(model), model
        )
        dtype = arguments["dtype"] or select_compute_dtype(model, device, config.trains)
        computing = Placement(device, parse_dtype(dtype))
        if config.runtime == AUTO_RUNTIME and str(arguments["latency_device"] or "cpu") != "cpu":
            config = replace(config, runtime="torch")  # No other runtime runs on that device.
        latency_device = select_latency_device(config.runtime, arguments["latency_device"], device)
        deployed = Placement(_resolve_device("latency_device", latency_device, model), stored.dtype)
        is_continued = teacher is not None and not config.goals.to_dict()
        inputs = prepare_inputs(
            _place_model(model, computing),
            arguments["data"],
            config,
            is_one_shot=method.is_one_shot and not is_continued,
            device=device,
            **{name: arguments[name] for name in _INPUT_NAMES},
        )
        inputs = prepare_uniform_inputs(inputs, method)
        splits, selection = inputs.splits, inputs.splits.selection
        references = References(latency_table=table)
        if deployed != computing:
            converted = cast_model(inputs.model, deployed.dtype, like=[model])
            references.deployed_model = converted.to(deployed.device)
            if computing.dtype != deployed.dtype:  # The computing dtype may have rounded weights.
                restore_state(converted, get_tensors(model))
        if teacher is not None:
            references.teacher = references.deployed_teacher = _place_model(teacher, computing)
            check_teacher(references.teacher, inputs.model, splits.example)
            if deployed != computing:
                references.deployed_teacher = _place_model(teacher, deployed)
        functions = (arguments["loss"], arguments["metric"])
        serving = (
            str(deployed.device.type),
            str(deployed.dtype),
            table and table.model_dump_json(),
        )
        identity = partial(
            build_job_identity,
            inputs.model,
            inputs.task,
            [*splits.train, *splits.holdout, *(selection.batches if selection else ())],
            splits.example,
            (inputs.config, method, functions, selection and selection.is_reported),
            config.optimizer,
        )
        extras = {"teacher": references.teacher, "deployment": serving, "sweep": variation}
        with open_workdir(arguments["workdir"], lambda: identity() | extras):
            name = arguments["method"] if isinstance(arguments["method"], str) else repr(method)
            yield JobRunner(inputs, references, method, name, time.monotonic() - start)


def select_compute_dtype(model: nn.Module, device: torch.device, trains: bool) -> torch.dtype:
    """Return the fastest dtype for `model` on `device` in which the job, if it `trains`, fits.

    That is float32 for half precision on a CPU, where autocast still uses any bfloat16 hardware.
    """
    dtype = Placement.from_model(model).dtype
    if device.type != "cpu" or dtype.itemsize >= 4:
        return dtype
    weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
    # The float32 copy, the deployed copy, and the job itself in float32.
    required_bytes = 3 * weight_bytes + 2 * estimate_required_bytes(model, trains)
    fits = required_bytes <= min(ranks.gather_values(measure_free_bytes(device)))
    return torch.float32 if fits else dtype


def select_latency_device(
    runtime: str, requested: torch.device | str | None, device: torch.device
) -> torch.device | str:
    """Return the device that runs the result in `runtime`, for a job that computes on `device`."""
    if runtime != AUTO_RUNTIME and get_runtime(runtime).is_eager:
        return requested or device
    if str(requested or "cpu") != "cpu":
        raise PrunusError(
            f'runtime="{runtime}" runs on the CPU, so latency_device cannot be {requested!r}.'
        )
    return "cpu"


def _resolve_device(name: str, device: torch.device | str | None, model: nn.Module) -> torch.device:
    """Return the argument `name` with its index, or the device of `model` if `device` is None."""
    if device is None:
        return Placement.from_model(model).device
    with wrap_errors(f"Cannot move the model to the {name} {device!r}"):
        return torch.empty(0, device=device).device


def _place_model(model: nn.Module, placement: Placement) -> nn.Module:
    if Placement.from_model(model).dtype != placement.dtype:
        model = cast_model(model, placement.dtype)
    return prepare_model(model, placement.device, ())


def _load_latency_table(
    source: Any, config: CompressionConfig, teacher: nn.Module | None, model: nn.Module
) -> SavedLatencyTable | None:
    """Return the table that `source` is or names, if it was measured for this job's deployment."""
    if source is None:
        return None
    table = source if isinstance(source, SavedLatencyTable) else SavedLatencyTable.load(source)
    original_name, original = ("model", model) if teacher is None else ("teacher", teacher)
    for name, expected, actual in (
        ("runtime", table.runtime, config.runtime),
        ("precision", table.precision, config.precision or "original"),
        (
            f"a {original_name} of parameter count",
            table.parameter_count,
            count_parameters(original),
        ),
    ):
        if actual != expected:
            raise PrunusError(
                f"latency_table was measured with {name} {expected!r}, but the job has {actual!r}."
            )
    return table
