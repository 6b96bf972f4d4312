"""Each named method with its defaults, beside a baseline with the same loop, loss and steps."""

import json
import warnings
from functools import partial

import onnxruntime
import torch

import prunus
from benchmarks.case import Case
from benchmarks.methods import workloads
from benchmarks.methods.baselines import GradualMagnitude, PerLayerL1, UngatedRewind
from prunus.methods import ExactL0, FilterRank, Hotspot, Rewind, Saliency

_PRETRAINED_DISTILBERT = "distilbert/distilbert-base-uncased"
_SPEEDUP_OVER_INT8 = 1.15
_SMOKE_SAMPLE_COUNT = 8


def compress_workload(run, load_workload, **arguments):
    workload = load_workload(run.data)
    test = run.select_scale(workload.test, [next(iter(workload.test))])
    if "time_budget" in arguments:
        arguments["time_budget"] = run.get_budget(arguments["time_budget"])
    if run.smoke:
        arguments |= {"samples": _SMOKE_SAMPLE_COUNT, "steps": 2}
    with warnings.catch_warnings(action="ignore"):  # a missed goal is recorded as "met"
        return prunus.compress(workload.model, workload.train, test=test, **arguments)


def build_row(name, report):
    before, after = report.before, report.after
    return {
        "name": name,
        "met": report.met,
        "before": before.score,
        "after": after.score,
        "steps": sum(entry.steps for entry in report.history),
        "macs": after.macs / before.macs,
        "params": after.params / before.params,
        "sparsity": after.sparsity,
        "notes": list(report.notes),
    }


def build_case(title, load_workload, methods, **arguments):
    def run_method(name, run):
        result = compress_workload(run, load_workload, method=methods[name], **arguments)
        yield build_row(name, result.report)

    return Case(title, {name: partial(run_method, name) for name in methods})


def run_detr(name, run, **arguments):
    result = compress_workload(run, workloads.load_detr, runtime="onnxruntime", **arguments)
    result.save(run.directory, overwrite=True)
    yield build_row(name, result.report) | {"file": "model.onnx"}


def run_hotspot(run):
    """Yield the row of hotspot, whose goal is relative to the speedup of the side "int8"."""
    report = json.loads((run.directory.with_name("int8") / "report.json").read_text())
    speedup = _SPEEDUP_OVER_INT8 * report["before"]["latency_ms"] / report["after"]["latency_ms"]
    yield from run_detr("hotspot", run, method=Hotspot(), speedup=max(1.0, speedup), steps=20)


def load_detr_example(run):
    inputs = workloads.load_detr(run.data).test[0]
    return {name: inputs[name] for name in ("pixel_values", "pixel_mask")}


def load_onnx_model(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options)
    names = [value.name for value in session.get_inputs()]
    return lambda **inputs: session.run(None, {name: inputs[name].numpy() for name in names})


CASES = {
    "saliency-distilbert": build_case(
        "DistilBERT, SST-2, half the MACs, 8 minutes",
        workloads.load_distilbert,
        {"saliency": Saliency(), "per-layer-l1": PerLayerL1()},
        macs=0.5,
        time_budget=480,
    ),
    "saliency-wav2vec2": build_case(
        "wav2vec2, LibriSpeech (word error rate), 80% of the MACs",
        workloads.load_wav2vec2,
        {"saliency": Saliency(), "per-layer-l1": PerLayerL1()},
        macs=0.8,
        steps=0,
    ),
    "hotspot-detr": Case(
        "DETR, COCO (mAP), ONNX Runtime",
        {"int8": partial(run_detr, "int8", precision="int8"), "hotspot": run_hotspot},
        load_detr_example,
        load_onnx_model,
    ),
    "filter-rank-resnet56": build_case(
        "ResNet-56, CIFAR-10, half the parameters",
        partial(workloads.load_cifar_resnet, 56),
        {"filter-rank": FilterRank(), "per-layer-l1": PerLayerL1()},
        params=0.5,
        steps=120,
    ),
    "rewind-distilbert": build_case(
        "DistilBERT, SST-2, from its pretrained weights, 70% sparse",
        workloads.load_distilbert,
        {
            "rewind": Rewind(initial=_PRETRAINED_DISTILBERT),
            "rewind-ungated": UngatedRewind(initial=_PRETRAINED_DISTILBERT),
            "plain-rewinding": UngatedRewind(initial=_PRETRAINED_DISTILBERT, rho=0),
        },
        sparsity=0.7,
        steps=100,
        samples=2048,
    ),
    "exact-l0-resnet20": build_case(
        "ResNet-20, CIFAR-10, 90% sparse",
        partial(workloads.load_cifar_resnet, 20),
        {"exact-l0": ExactL0(), "gradual-magnitude": GradualMagnitude()},
        sparsity=0.9,
        steps=500,
    ),
}
COLUMNS = {
    "Score": "{before:.2f} → {after:.2f}",
    "MACs": "{macs:.0%}",
    "Parameters": "{params:.0%}",
    "Sparsity": "{sparsity:.0%}",
    "Steps": "{steps}",
    "ms": "{ms_1:.0f}",
}
