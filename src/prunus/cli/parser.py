"""The command line's flags. This module must not import torch, so that `--help` is fast."""

import argparse
import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

_MODEL_HELP = "a Hugging Face name or directory, torchvision:NAME, a saved OUT, or file.py:factory"
_DATA_HELP = "files, globs, directories or Hugging Face datasets (repeatable), or file.py:factory"
_CODE_METAVAR = "FILE.py:NAME"


def parse_arguments(argv: Sequence[str] | None = None) -> argparse.Namespace:
    """Return the parsed `argv`. Flags without a value are None, so that API defaults apply."""
    # One value per --data lets MODEL follow it. Leftover values are a glob that the shell expanded.
    arguments, leftover = _build_parser(data_nargs=1).parse_known_args(argv)
    return _build_parser(data_nargs="+").parse_args(argv) if leftover else arguments


def _build_parser(data_nargs: int | str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="prunus",
        description="Make a trained PyTorch model smaller and faster, and measure the score drop.",
        epilog="Exit codes: 0 success, 2 invalid input, 3 goal not met, 130 interrupted.",
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    data_flag: dict[str, Any] = {"action": "extend", "nargs": data_nargs}

    demo = _add_command(commands, "demo", "train a small network on bundled data and compress it")
    _add_output_flags(demo, required=False)

    inspect = _add_command(commands, "inspect", "show latency, size and prunable groups by layer")
    _add_input_flags(inspect, data_flag)
    _add_measurement_flags(inspect)

    compress = _add_command(commands, "compress", "compress a model to a goal and save it")
    sweep = _add_command(commands, "sweep", "compress to each value of one goal, and compare")
    for command in (compress, sweep):
        add = _add_input_flags(command, data_flag | {"required": True}).add_argument
        _add_split_flags(add, data_flag)
        _add_output_flags(command, required=True)
        command.add_argument(
            "--workdir", help="the checkpoint directory (default: OUT.work, deleted on completion)"
        )
        _add_goal_flags(command, is_sweep=command is sweep)
        _add_method_flags(command)
        add = _add_deployment_flags(command, ["original", "int8", "int4", "auto"])
        add("--latency-table", metavar="FILE", help="predict latency for the machine that wrote it")
        _add_measurement_flags(command)

    export = _add_command(commands, "export", "give a saved result another runtime or precision")
    _add_split_flags(_add_input_flags(export, data_flag).add_argument, data_flag)
    _add_output_flags(export, required=True)
    _add_deployment_flags(export, ["original", "int8", "int4", "auto"], requires_runtime=True)
    _add_measurement_flags(export, has_keep=False)

    table = _add_command(commands, "latency-table", "time a model here, for --latency-table")
    _add_input_flags(table, data_flag)
    table.add_argument("-o", "--out", required=True, help="the JSON file to write")
    _add_deployment_flags(table, ["original", "int8"])
    _add_measurement_flags(table)

    profile = _add_command(commands, "profile", "time each module in a runtime, for hotspot")
    _add_input_flags(profile, data_flag | {"required": True})
    profile.add_argument("-o", "--out", required=True, help="the JSON file to write")
    profile.add_argument("--runtime", help="torch (default), onnxruntime or openvino")
    _add_measurement_flags(profile, has_keep=False)

    evaluate = _add_command(commands, "evaluate", "score a model on labelled data")
    _add_input_flags(evaluate, data_flag | {"required": True})
    for command in (compress, sweep, export, evaluate):
        command.add_argument("--metric", metavar=_CODE_METAVAR, help="a custom metric")
    return parser


def _add_command(commands: Any, name: str, summary: str) -> argparse.ArgumentParser:
    """Return a new subcommand parser with the flags that every command has."""
    parser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    parser.add_argument("--json", action="store_true", help="print only JSON on standard output")
    verbosity = parser.add_mutually_exclusive_group()
    for flags, level, description in (
        (("-v", "--verbose"), logging.DEBUG, "also log debug messages"),
        (("-q", "--quiet"), logging.ERROR, "hide log messages and progress bars"),
    ):
        verbosity.add_argument(
            *flags, dest="log_level", action="store_const", const=level, help=description
        )
    parser.set_defaults(log_level=logging.INFO)
    return parser


def _add_input_flags(parser: argparse.ArgumentParser, data_flag: dict[str, Any]) -> Any:
    """Add the model and data flags, and return the argument group of the data flags."""
    parser.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    parser.add_argument("--weights", help="a weights file or a saved OUT, for file.py:factory")
    parser.add_argument(
        "--dtype",
        help="float32, bfloat16 or float16: the type to load MODEL in. compress and sweep "
        "default to the fastest, and save in the original type",
    )
    group = parser.add_argument_group("data")
    add = group.add_argument
    add("--data", help=_DATA_HELP, **data_flag)
    add("--task", help="such as classification, regression or outputs (default: inferred)")
    add("--input-column", action="append", default=[], help="repeat for a pair or for features")
    add("--label-column", action="append", help="labels or target texts; repeat for a vector")
    add("--no-labels", action="store_true", help="score against the original model's outputs")
    add("--classes", type=lambda text: text.split(","), help="a,b,c: names in the model's order")
    add("--max-length", type=_parse_count, help="maximum tokens per text (default: 512)")
    add("--prefix", default="", help='prepended to each text, such as "summarize: "')
    add("--language", default="en", help="of transcripts, for a multilingual model (default: en)")
    add("--unpack", metavar=_CODE_METAVAR, help="batch -> (args, kwargs, target)")
    return group


def _add_split_flags(add: Callable[..., Any], data_flag: dict[str, Any]) -> None:
    add("--val", help="selects under --max-drop; scored if there is no --test", **data_flag)
    add("--test", help="scored for the report, and never used to select", **data_flag)
    add("--samples", type=_parse_count, help="samples drawn from --data (default: by their size)")
    add("--allow-chance", action="store_true", help="continue if the original scores at chance")
    add("--teacher", metavar="MODEL", help="the original, if MODEL is an earlier result")
    add("--teacher-weights", metavar="WEIGHTS", help="like --weights, for --teacher")


def _add_output_flags(parser: argparse.ArgumentParser, required: bool) -> None:
    parser.add_argument("-o", "--out", required=required, help="the output directory")
    parser.add_argument("--force", action="store_true", help="overwrite a saved result in OUT")


def _add_goal_flags(parser: argparse.ArgumentParser, is_sweep: bool) -> None:
    title = "goals (one has several values)" if is_sweep else "goals (at least one)"
    add: Callable[..., Any] = parser.add_argument_group(title).add_argument
    if is_sweep:
        add = partial(_add_list_flag, add)
    add("--speedup", type=float, help="minimum measured speedup factor")
    add("--macs", type=float, help="maximum fraction of the multiply-accumulates to keep")
    add("--params", type=float, help="maximum fraction of the parameters to keep")
    add("--size", help="maximum size of the weights, such as 10MB")
    add("--sparsity", type=float, help="minimum fraction of zero weights")
    add("--pattern", help="N:M sparsity, such as 2:4")
    add("--max-drop", type=float, help="maximum score drop")


def _add_list_flag(add: Callable[..., Any], flag: str, help: str, type: Any = str) -> None:
    """Add `flag`, whose values are separated by spaces or commas. It gives a list of lists."""

    def values(text: str) -> list[Any]:  # argparse quotes this name in its error message
        return [type(part) for part in text.split(",")]

    add(flag, type=values, nargs="+", action="extend", help=help)


def _add_method_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("method").add_argument
    add(
        "--method",
        help="auto (default), magnitude, saliency, hotspot, rewind, filter-rank, exact-l0",
    )
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting of the method")
    add("--recipe", help="a TOML file of the method's settings")
    add("--recover", choices=["none", "refit", "distill", "finetune"], help="default: automatic")
    add("--time-budget", help="such as 90s, 10m (default) or 1h")
    add("--steps", type=int, help="a fixed number of training steps, instead of a duration")
    add("--optimizer", metavar=_CODE_METAVAR, help="parameters -> Optimizer")
    add("--loss", metavar=_CODE_METAVAR, help="loss(output, target)")
    add("--seed", type=int, help="default: 0")


def _add_deployment_flags(
    parser: argparse.ArgumentParser, precisions: list[str], requires_runtime: bool = False
) -> Callable[..., Any]:
    """Add the flags for how the result runs, and return the function that adds to their group."""
    add = parser.add_argument_group("deployment").add_argument
    runtimes = "torch, onnxruntime, openvino, or auto for the fastest"
    add("--runtime", required=requires_runtime, help=runtimes)
    default_precision = "MODEL's" if requires_runtime else "floating point, or the method's own"
    add("--precision", choices=precisions, help=f"default: {default_precision}")
    add("--static-shapes", action="store_true", help="export for the example's shapes only")
    add("--uniform", action="store_true", help="keep to shapes that from_pretrained can load")
    add("--device", help="where the job computes: cpu or cuda (default: cuda if available)")
    add("--latency-device", help="where models are timed (default: --device for torch, else cpu)")
    return add


def _add_measurement_flags(parser: argparse.ArgumentParser, has_keep: bool = True) -> None:
    add = parser.add_argument
    add("--example", metavar="FILE.py:FACTORY", help="the batch to measure latency and MACs on")
    add("--threads", type=_parse_count, help="the thread count for latency measurements")
    if has_keep:
        add(
            "--keep",
            action="append",
            metavar="PATTERN",
            help="modules whose outputs are not pruned",
        )


def _parse_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer; got {text!r}")
    return int(text)
