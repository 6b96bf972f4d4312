"""The time of each module of a model, from the profiler of the runtime that executes it."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import median

import torch

from prunus.data.batch import Batch
from prunus.errors import import_optional, wrap_errors
from prunus.execution.journal import record_observation
from prunus.measure.latency import measure_module_latencies
from prunus.runtimes.deployed import DeployedModel
from prunus.runtimes.file_model import Feed, FileModel, TemporaryDirectory, create_feed
from prunus.runtimes.file_runtime import FileRuntime
from prunus.runtimes.generation_model import GenerativeFileModel
from prunus.runtimes.generation_request import create_timed_call
from prunus.runtimes.openvino import read_network
from prunus.runtimes.registry import get_runtime

_RUN_COUNT = 7  # the median excludes the first runs, which allocate memory
_KERNEL_SUFFIX = "_kernel_time"

# A kernel's name, that of its source node ("module:Op_index"), and its milliseconds in one run.
_Sample = tuple[str, str, float]


def measure_module_times(
    deployed: DeployedModel, example: Batch, names: Sequence[str], threads: int | None = None
) -> dict[str, float]:
    """Return the median milliseconds that `deployed` spends on `example` in each of `names`.

    A module's time includes its children's. A fused kernel counts for its layer with weights.
    """
    if not isinstance(deployed, FileModel):
        return measure_module_latencies(deployed.model, example, names, threads=threads)
    thread_count = threads or torch.get_num_threads()
    return record_observation(
        "profile", partial(_profile_file, deployed, example, names, thread_count)
    )


def _profile_file(
    deployed: FileModel, example: Batch, names: Sequence[str], threads: int
) -> dict[str, float]:
    directory, runtime = TemporaryDirectory(), get_runtime(deployed.runtime)
    assert isinstance(runtime, FileRuntime)
    deployed.write_files(directory.path)
    if isinstance(deployed, GenerativeFileModel):
        parts = deployed.record_feeds(create_timed_call(deployed, example))
        runs = [(runtime.part_file_format.format(p), feed, count) for p, feed, count in parts]
    else:
        feed = create_feed(deployed.flatten_batch(example), list(deployed.session.input_shapes))
        runs = [(runtime.file_names[0], feed, 1)]
    profile = {"onnxruntime": _profile_onnx_runtime, "openvino": _profile_openvino}[runtime.name]
    samples_ms = defaultdict(list)
    with wrap_errors(f"{deployed.runtime} could not profile the model"):
        for index, (name, feed, run_count) in enumerate(runs):
            for kernel, node_name, milliseconds in profile(directory.path / name, feed, threads):
                samples_ms[index, kernel, node_name].append(run_count * milliseconds)
    times = dict.fromkeys(names, 0.0)
    for (*_, node_name), samples in samples_ms.items():
        path = node_name.partition(":")[0].split(".") if ":" in node_name else []
        for depth in range(len(path) + 1):
            if (module := ".".join(path[:depth])) in times:
                times[module] += median(samples)
    return times


def _profile_onnx_runtime(file: Path, feed: Feed, threads: int) -> Iterator[_Sample]:
    onnxruntime = import_optional("onnxruntime", "onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.enable_profiling = threads, True
    options.profile_file_prefix = str(file.with_name("profile"))
    session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
    for _ in range(_RUN_COUNT):
        session.run(None, feed)
    convolutions = _map_values_to_convolutions(file)
    for event in json.loads(Path(session.end_profiling()).read_bytes()):
        if event["name"].endswith(_KERNEL_SUFFIX):
            name = event["name"].removesuffix(_KERNEL_SUFFIX).removeprefix("fused ")
            # A convolution in the blocked layout is renamed after the value that it produces.
            if event["args"]["op_name"] == "Conv":
                name = convolutions.get(name.removesuffix("_nchwc"), name)
            yield event["name"], name, event["dur"] / 1000


def _map_values_to_convolutions(file: Path) -> Mapping[str, str]:
    """Return the name of the last convolution that each value of the graph in `file` depends on."""
    nodes = import_optional("onnx", "onnx").load(file, load_external_data=False).graph.node
    latest: dict[str, int] = {}
    for index, node in enumerate(nodes):
        sources = [index] if node.op_type == "Conv" else [latest.get(v, -1) for v in node.input]
        latest |= dict.fromkeys(node.output, max(sources, default=-1))
    return {value: nodes[index].name for value, index in latest.items() if index >= 0}


def _profile_openvino(file: Path, feed: Feed, threads: int) -> Iterator[_Sample]:
    core = import_optional("openvino", "openvino").Core()
    network = read_network(file)
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",
        "ENABLE_CPU_PINNING": False,
        "PERF_COUNT": True,
    }
    # An operation that produces an output is renamed after it, so it takes its source's name.
    sources: dict[str, str] = {}
    for operation in network.get_ordered_ops():
        name = operation.get_friendly_name()
        inputs = (
            sources[value.get_node().get_friendly_name()] for value in operation.input_values()
        )
        sources[name] = name if ":" in name else next((n for n in inputs if ":" in n), name)
    request = core.compile_model(network, "CPU", settings).create_infer_request()
    for _ in range(_RUN_COUNT):
        request.infer(list(feed.values()))
        for kernel in request.get_profiling_info():
            name = sources.get(kernel.node_name, kernel.node_name)
            yield kernel.node_name, name, 1000 * kernel.real_time.total_seconds()
