"""Time and memory on a CUDA GPU, with random weights and inputs. A smoke run may use the CPU."""

import copy
import warnings
from functools import partial

import torch
from torch import nn
from torch.sparse import to_sparse_semi_structured

import prunus
from benchmarks.case import Case
from benchmarks.random_models import LLAMA_8B, build_bert, build_llama, build_resnet50
from benchmarks.runner import measure_median_ms

_SPARSE_SIZE_MULTIPLE = 64  # satisfies the shape constraints of every 2:4 backend


def _compress_model(run, build, **goals):
    """Return the model of `build`, one of its batches, and its refit to `goals`."""
    device = "cpu" if run.smoke and not torch.cuda.is_available() else "cuda"
    with torch.device(device):
        model, (val_batch, *train) = build(run)
    with warnings.catch_warnings(action="ignore"):  # random weights score at chance
        result = prunus.compress(
            model,
            train,
            val=[val_batch],
            recover="refit",
            device=device,
            time_budget=run.get_budget(300),
            **goals,
        )
    print(result, flush=True)
    return model, val_batch, result


def run_prunus(build, goal, fraction, run):
    report = _compress_model(run, build, **{goal: fraction})[2].report
    yield {
        "name": f"`{goal}={fraction}`",
        "kept": getattr(report.after, goal) / getattr(report.before, goal),
        "seconds": report.seconds,
        "gpu_gb": torch.cuda.max_memory_allocated() / 1e9,
    }


def _convert_sparse_layers(model):
    """Return a copy of `model` whose linear layers with a 2:4 pattern use the sparse kernels."""
    model = copy.deepcopy(model).requires_grad_(False)
    for layer in model.modules():
        if (
            isinstance(layer, nn.Linear)
            and all(size % _SPARSE_SIZE_MULTIPLE == 0 for size in layer.weight.shape)
            and (layer.weight.reshape(-1, 4) != 0).sum(1).max() <= 2
        ):
            sparse = to_sparse_semi_structured(layer.weight.contiguous())
            layer.weight = nn.Parameter(sparse, requires_grad=False)
    return model


def run_formats(build, run):
    """Time a 2:4 result on one full batch: dense in float32 and float16, and with 2:4 kernels."""
    _, batch, result = _compress_model(run, build, pattern="2:4")
    models = {"float32": result.model, "float16": copy.deepcopy(result.model).half()}
    is_cuda = batch["input_ids"].is_cuda
    if is_cuda:
        models["float16, 2:4 kernels"] = _convert_sparse_layers(models["float16"])

    @torch.no_grad()
    def compute_logits(model):
        logits = model(**batch).logits
        if is_cuda:
            torch.cuda.synchronize()
        return logits

    expected = compute_logits(result.model)
    calls = [partial(compute_logits, model) for model in models.values()]
    times = measure_median_ms(calls, run.select_scale(5, 0))
    for name, call, elapsed in zip(models, calls, times, strict=True):
        error = ((call().float() - expected).norm() / expected.norm()).item()
        yield {"name": name, "ms": elapsed, "speedup": times[0] / elapsed, "error": error}


_build_llama_8b = partial(build_llama, sizes=LLAMA_8B, shape=(17, 8, 512))
_build_llama_blocks = partial(
    build_llama,
    sizes=LLAMA_8B | {"num_hidden_layers": 2, "vocab_size": 1024},
    shape=(9, 8, 512),
    dtype=torch.float32,
)
CASES = {
    "resnet50": Case("ResNet-50", {"prunus": partial(run_prunus, build_resnet50, "macs", 0.5)}),
    "bert-base": Case(
        "BERT-base",
        {
            "prunus": partial(run_prunus, build_bert, "macs", 0.5),
            "formats": partial(run_formats, build_bert),
        },
    ),
    "llama-8b": Case(
        "Llama, 8 billion weights", {"prunus": partial(run_prunus, _build_llama_8b, "params", 0.8)}
    ),
    "llama-8b-blocks": Case(
        "Two blocks of that Llama", {"formats": partial(run_formats, _build_llama_blocks)}
    ),
}
COLUMNS = {
    "Kept": "{kept:.2f}",
    "Seconds": "{seconds:.0f}",
    "Peak GPU GB": "{gpu_gb:.1f}",
    "Peak host GB": "{peak_gb:.1f}",
    "ms": "{ms:.1f}",
    "Speed-up": "{speedup:.2f}×",
    "Relative error": "{error:.0e}",
}
