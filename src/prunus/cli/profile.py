"""The `profile` command: the time of each module in a runtime, as `Hotspot(times=...)` reads it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from torch import nn

from prunus.data.reading import read_batches, sample_splits
from prunus.data.unpacking import Unpack
from prunus.errors import PrunusError, wrap_errors
from prunus.pipeline.inputs import prepare_model, select_example
from prunus.runtimes.module_times import measure_module_times
from prunus.runtimes.registry import get_runtime

_SAMPLE_COUNT = 64  # the example is the median of these
_LISTED_MODULE_COUNT = 15


def check_output_file(out: str | Path, schema: Any) -> None:
    """Raise a `PrunusError` unless the file `out` is new, empty, or JSON of the type `schema`."""
    path = Path(out)
    if path.is_dir() or not path.parent.is_dir():
        raise PrunusError(f"--out must be a file in an existing directory; got {out}.")
    try:
        if path.is_file() and path.stat().st_size:
            TypeAdapter(schema).validate_json(path.read_bytes())
    except (OSError, ValueError) as error:
        raise PrunusError(
            f"{out} is not an earlier output of this command, so it is never replaced."
        ) from error


def profile_model(
    model: nn.Module,
    data: Any,
    out: str | Path,
    *,
    runtime: str = "torch",
    threads: int | None = None,
    example: Any = None,
    unpack: Unpack | None = None,
) -> dict[str, float]:
    """Return the milliseconds of each module of `model` in `runtime`, and write them to `out`.

    The other arguments are those of `prunus.compress`.
    """
    path, engine = Path(out), get_runtime(runtime)
    check_output_file(out, dict[str, float])
    engine.check_available()
    model = prepare_model(model, None, ())
    batches = read_batches(data, model, unpack=unpack)
    sample, _ = sample_splits(batches, sample_count=_SAMPLE_COUNT, seed=0, holdout_count=0)
    example_batch = select_example(model, sample, example, unpack)
    deployed = engine.export_model(model, example_batch, sample, threads).float_model
    names = [name for name, _ in model.named_modules() if name]
    times = measure_module_times(deployed, example_batch, names, threads)
    with wrap_errors(f"Cannot write {out}"):
        path.write_text(json.dumps(times, indent=1), encoding="utf-8")
    return times


def format_profile(times: Mapping[str, float]) -> str:
    """Return a table of the slowest modules in `times` that have no submodule."""
    parents = {name.rpartition(".")[0] for name in times}
    slowest = sorted((name for name in times if name not in parents), key=lambda name: -times[name])
    rows = (f"{times[name]:10.3f}  {name}" for name in slowest[:_LISTED_MODULE_COUNT])
    return "\n".join([f"{'ms':>10}  Module", *rows])
