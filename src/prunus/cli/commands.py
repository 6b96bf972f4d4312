"""The implementation of each command."""

import warnings
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from prunus import api
from prunus.allocation.latency_predictor import SavedLatencyTable
from prunus.cli.profile import check_output_file, format_profile, profile_model
from prunus.cli.recipe import build_method_settings
from prunus.config.goals import Goals
from prunus.errors import NearChanceWarning, PrunusError
from prunus.execution.progress import track_stage
from prunus.execution.ranks import is_main_process
from prunus.execution.workdir import clear_workdir
from prunus.pipeline.conversion import cast_model
from prunus.pipeline.job import parse_dtype
from prunus.pipeline.result import Result
from prunus.pipeline.sweep import check_sweep_destination, find_swept_goal, name_points
from prunus.quantization.int8 import dequantize_model, find_quantized_layers
from prunus.quantization.packed import find_packed_layers
from prunus.runtimes.comparison import compute_output_error
from prunus.runtimes.deployed import DeployedModel
from prunus.runtimes.registry import load_deployed_model
from prunus.serialization.directory import check_destination, read_manifest
from prunus.serialization.extra_state import encode_extra_state
from prunus.serialization.loading import is_result_directory
from prunus.sources.data import match_columns, open_data
from prunus.sources.dummy_input import build_dummy_batches
from prunus.sources.factories import call_factory, load_object
from prunus.sources.models import open_model
from prunus.sources.options import DataOptions

T = TypeVar("T")

_GOAL_FLAGS = ("speedup", "macs", "params", "size", "sparsity", "pattern", "max_drop")
_RECOVERY_FLAGS = ("recover", "time_budget", "steps", "samples", "seed", "task")
_DEPLOYMENT_FLAGS = ("runtime", "precision", "static_shapes", "uniform", "keep", "example")
_MACHINE_FLAGS = ("device", "latency_device", "latency_table", "threads")
_CODE_FLAGS = ("unpack", "loss", "metric", "optimizer")
_JOB_FLAGS = (*_RECOVERY_FLAGS, *_DEPLOYMENT_FLAGS, *_MACHINE_FLAGS, *_CODE_FLAGS)


@dataclass(frozen=True)
class CommandOutput:
    """What a command prints, as text and for --json, and whether its goals were met."""

    text: str
    json_object: dict[str, Any]
    goals_met: bool = True
    is_rank_zero: bool = field(default_factory=is_main_process)


def run_demo(flags: Namespace) -> CommandOutput:
    """Train and compress the digits model, and return its report."""
    from prunus.cli.demo import compress_digits_net

    if flags.out is not None:
        check_destination(flags.out, flags.force)
    return _save_result(compress_digits_net(), flags)


def run_inspect(flags: Namespace) -> CommandOutput:
    """Return the inspection of the model that `flags` name."""
    model = _open_cast_model(flags)
    options = _collect_options(flags, "keep", "threads", "example", "unpack")
    inspection = api.inspect(model, _open_data(flags, model, options), **options)
    return CommandOutput(str(inspection), inspection.to_dict())


def run_compress(flags: Namespace) -> CommandOutput:
    """Compress and save the model that `flags` name, and return its report."""
    check_destination(flags.out, flags.force)
    with _use_workdir(flags) as workdir:
        goals = _collect_options(flags, *_GOAL_FLAGS)
        return _save_result(_run_method(api.compress, flags, workdir=workdir, **goals), flags)


def run_sweep(flags: Namespace) -> CommandOutput:
    """Compress the model that `flags` name to each value of a goal, and save every result."""
    goals = {
        name: list(chain(*groups)) for name, groups in _collect_options(flags, *_GOAL_FLAGS).items()
    }
    if len(goals) > 1:  # A goal with one value applies to every point.
        goals = {name: values if len(values) > 1 else values[0] for name, values in goals.items()}
    goal, values = find_swept_goal(goals)
    names = name_points(goal, [Goals(**{goal: value}) for value in values])
    check_sweep_destination(flags.out, names, flags.force)
    with _use_workdir(flags) as workdir:
        sweep = _run_method(api.sweep_tradeoff, flags, workdir=workdir, **goals)
        for result in filter(None, [*sweep, sweep.reference]):
            _record_data_flags(result, flags)
        sweep.save(flags.out, overwrite=flags.force)
    text = f"{sweep}\n\nSaved to {flags.out}. The chart is in {Path(flags.out, 'report.html')}"
    return CommandOutput(text, sweep.to_dict(), sweep.met)


def run_export(flags: Namespace) -> CommandOutput:
    """Save the model that `flags` name in another runtime or precision, and return its report."""
    check_destination(flags.out, flags.force)
    if not flags.data and flags.precision not in (None, "original"):
        raise PrunusError(f"--precision {flags.precision} needs --data to calibrate on.")
    model, source = _open_cast_model(flags), flags.weights or flags.model
    layers: Sequence[str] = find_quantized_layers(model)
    if is_result_directory(source) and not flags.dtype:
        export = read_manifest(Path(source)).export
        layers = export.int8_layers if export else layers
    if layers and not (flags.data or flags.precision or find_packed_layers(model)):
        raise PrunusError(
            f"{source} has int8 layers, which need --data to calibrate on. "
            "For floating point, pass --precision original."
        )
    options = _open_inputs(flags, model)
    options["model"] = DeployedModel(model, layers=layers)
    with _reject_chance_scores(flags.allow_chance or not flags.data):
        result = api.export(**options)
    if not flags.data and result.deployed and result.example:
        error = compute_output_error(result.deployed, result.model, result.example)
        result.report.notes.append(
            f"Without --data, the score is no measure of accuracy. On one input, the outputs "
            f"differ from PyTorch's by {error:.2%}."
        )
    return _save_result(result, flags)


def run_latency_table(flags: Namespace) -> CommandOutput:
    """Time the model that `flags` name on this machine, and save its latency table."""
    check_output_file(flags.out, SavedLatencyTable)
    table = api.measure_latency_table(**_open_inputs(flags, _open_cast_model(flags)))
    table.save(flags.out)
    text = (
        f"The model takes {table.original_ms:.3g} ms in {table.runtime} on {table.machine}.\n"
        f"Saved to {flags.out}. Pass it to compress or sweep as --latency-table."
    )
    return CommandOutput(text, table.model_dump(mode="json", exclude={"layers"}))


def run_evaluate(flags: Namespace) -> CommandOutput:
    """Return the score of the model that `flags` name, in the runtime it was saved for."""
    model = _open_cast_model(flags)
    options = _collect_options(flags, "task", "unpack", "metric")
    source = flags.weights or flags.model
    deployed = load_deployed_model(source, model) if is_result_directory(source) else model
    data = open_data(flags.data, model, _get_data_options(flags))
    scores = api.evaluate(deployed, data, **options)
    text = f"{scores['metric']}: {scores['score']:.2f} on {scores['rows']:,} samples"
    return CommandOutput(text, scores)


def run_profile(flags: Namespace) -> CommandOutput:
    """Time each module of the model that `flags` name, and save the times."""
    model = _open_cast_model(flags)
    data = open_data(flags.data, model, _get_data_options(flags))
    options = _collect_options(flags, "runtime", "threads", "example", "unpack")
    times = profile_model(model, data, flags.out, **options)
    return CommandOutput(f"{format_profile(times)}\n\nSaved to {flags.out}.", times)


COMMANDS = {
    "demo": run_demo,
    "inspect": run_inspect,
    "compress": run_compress,
    "sweep": run_sweep,
    "export": run_export,
    "latency-table": run_latency_table,
    "evaluate": run_evaluate,
    "profile": run_profile,
}


def _run_method(function: Callable[..., T], flags: Namespace, **options: Any) -> T:
    """Return `function`, which takes the arguments of `compress`, on `flags` and `options`."""
    method = build_method_settings(flags.method, flags.recipe, flags.set)
    options |= _open_inputs(flags, _open_model(flags))
    with _reject_chance_scores(flags.allow_chance or getattr(method, "untrained", False)):
        return function(method=method, dtype=flags.dtype, **options)


def _open_model(flags: Namespace) -> nn.Module:
    with track_stage("Loading"):
        return open_model(flags.model, flags.weights)


def _open_cast_model(flags: Namespace) -> nn.Module:
    """Return the model that `flags` name, in --dtype if that is given."""
    dtype = flags.dtype and parse_dtype(flags.dtype)
    model = _open_model(flags)
    return cast_model(dequantize_model(model), dtype) if dtype else model


def _open_inputs(flags: Namespace, model: nn.Module) -> dict[str, Any]:
    """Return `model`, its data and its other flags as the arguments of a job, without goals."""
    encode_extra_state(model)  # Unsupported extra state must fail before the job, not at save.
    given = vars(flags)
    options = _collect_options(flags, *(name for name in _JOB_FLAGS if name in given))
    with track_stage("Loading"):
        if given.get("teacher"):
            options["teacher"] = open_model(flags.teacher, flags.teacher_weights)
        elif given.get("teacher_weights"):
            raise PrunusError("--teacher-weights requires --teacher.")
        data = _open_data(flags, model, options)
        for name in ("val", "test"):
            if given.get(name):
                data_options = match_columns(_get_data_options(flags), data)
                options[name] = open_data(given[name], model, data_options)
    return options | {"model": model, "data": data}


def _open_data(flags: Namespace, model: nn.Module, options: dict[str, Any]) -> Any:
    """Return --data, or else the example in `options`, or else a generated input."""
    if flags.data:
        return open_data(flags.data, model, _get_data_options(flags))
    if flags.example:
        return [options["example"]]
    return build_dummy_batches(model, _get_data_options(flags))


@contextmanager
def _use_workdir(flags: Namespace) -> Iterator[Path]:
    """Yield --workdir, or a default beside --out that is cleared if the block succeeds."""
    output_directory = Path(flags.out).resolve()
    workdir = Path(flags.workdir or output_directory.with_name(f"{output_directory.name}.work"))
    if workdir.resolve().is_relative_to(output_directory):
        raise PrunusError(f"--workdir must be outside --out {flags.out}; got {workdir}.")
    yield workdir
    if flags.workdir is None and is_main_process():
        clear_workdir(workdir)


@contextmanager
def _reject_chance_scores(is_allowed: bool) -> Iterator[None]:
    """Unless that `is_allowed`, stop the block if the original scores at chance level."""
    if not is_allowed:
        warnings.simplefilter("error", NearChanceWarning)
    try:
        yield
    except NearChanceWarning as warning:
        raise PrunusError(f"{warning} If that is expected, add --allow-chance.") from warning


def _record_data_flags(result: Result, flags: Namespace) -> None:
    """Add the flags that the usage snippet needs to the settings of `result`."""
    for name in ("prefix", "max_length", "language"):
        if (value := getattr(flags, name, None)) and value != getattr(DataOptions, name):
            result.report.settings[name] = value


def _get_data_options(flags: Namespace) -> DataOptions:
    return DataOptions(**{f.name: getattr(flags, f.name) for f in fields(DataOptions)})


def _collect_options(flags: Namespace, *names: str) -> dict[str, Any]:
    """Return the given flags among `names` as keyword arguments, so that API defaults apply."""
    options = {name: value for name in names if (value := getattr(flags, name)) is not None}
    for name in options.keys() & _CODE_FLAGS:
        options[name] = load_object(options[name])
    if "example" in options:
        options["example"] = call_factory(options["example"])
    return options


def _save_result(result: Result, flags: Namespace) -> CommandOutput:
    _record_data_flags(result, flags)
    if flags.out is not None:
        result.save(flags.out, overwrite=flags.force)
    return CommandOutput(str(result), result.report.to_dict(), result.met)
