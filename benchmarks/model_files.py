"""Saves a side's model in its directory, and opens it again for scoring and timing."""

import math
from dataclasses import astuple

import onnxruntime
import openvino
import torch

import prunus


def save_module(run, model, name="model.pt"):
    torch.save(model, run.directory / name)
    return name


def save_result(run, result, original):
    """Save the prunus `result` of compressing `original`, and return the fields of its row."""
    print(result, flush=True)
    result.save(run.directory / "out")
    report = result.report
    file = {"onnxruntime": "out/model.onnx", "openvino": "out/model.xml"}.get(report.runtime)
    if file is None:
        save_module(run, original)
    speedup = report.before.latency_ms / report.after.latency_ms
    return {
        "name": "prunus" + f", {report.runtime}, {report.precision}" * (file is not None),
        "file": file or "out",
        "macs": report.after.macs / report.before.macs,
        "seconds": report.seconds,
        "reported_speedup": math.prod(astuple(report.gain)) if report.gain else speedup,
    }


def load_model(path):
    """Return a callable for the saved model `path`. An exported file runs without prunus."""
    if path.is_dir():
        return prunus.load(path, model=load_model(path.parent / "model.pt"))
    if path.suffix == ".pt":
        return torch.load(path, weights_only=False)  # written by save_module
    threads = torch.get_num_threads()
    if path.suffix == ".onnx":
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = onnxruntime.InferenceSession(path, options)
        names = [value.name for value in session.get_inputs()]

        def run_model(arrays):
            return session.run(None, dict(zip(names, arrays, strict=True)))
    else:
        settings = {"INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
        run_model = openvino.Core().compile_model(path, "CPU", settings)

    return lambda *args, **kwargs: torch.from_numpy(
        run_model([tensor.numpy() for tensor in (*args, *kwargs.values())])[0]
    )
