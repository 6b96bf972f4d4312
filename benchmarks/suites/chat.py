"""A chat model pruned to a standard checkpoint, which every side loads with `from_pretrained`."""

from functools import partial

import torch
import transformers

import prunus
from benchmarks.case import Case
from benchmarks.chat import load_chat_workload, score_chat_model
from benchmarks.model_files import save_result
from benchmarks.peers.finetuning import compute_divergence, finetune_copy
from benchmarks.peers.language_models import drop_layers, prune_feed_forward
from benchmarks.scoring import compute_mean_loss
from benchmarks.tables import LATENCY_COLUMNS

PARAMS, BUDGET_SECONDS = 0.8, 1200
_LEARNING_RATES, _TRIAL_BUDGET_FRACTION, _TIMED_TOKEN_COUNT = (1e-4, 3e-4, 1e-3), 1 / 30, 32


def _load_checkpoint(path):
    return transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)


def load_generator(path):
    length = {"min_new_tokens": _TIMED_TOKEN_COUNT, "max_new_tokens": _TIMED_TOKEN_COUNT}
    return partial(_load_checkpoint(path).generate, do_sample=False, use_cache=True, **length)


def _score_checkpoint(run, workload):
    model = _load_checkpoint(run.directory / "out")
    params = model.num_parameters() / workload.model.num_parameters()
    return {"file": "out", "params": params} | score_chat_model(run, workload, model)


def run_original(run):
    workload = load_chat_workload(run)
    workload.model.save_pretrained(run.directory / "out")
    yield {"name": "Original"} | _score_checkpoint(run, workload)


def run_prunus(run):
    workload = load_chat_workload(run)
    result = prunus.compress(
        workload.model,
        workload.train,
        val=workload.val,
        example=workload.example,
        params=PARAMS,
        uniform=True,
        time_budget=run.get_budget(BUDGET_SECONDS),
    )
    yield save_result(run, result, workload.model) | _score_checkpoint(run, workload)


def run_peer(name, prune, run):
    """Prune, then distill. The trials of the learning rates do not count against the budget."""
    workload, budget = load_chat_workload(run), run.get_budget(BUDGET_SECONDS)
    compute_loss = partial(compute_divergence, workload.model)
    distill = partial(
        finetune_copy, prune(workload, PARAMS), workload.train, compute_loss=compute_loss
    )

    def compute_trial_loss(rate):
        trained = distill(budget * _TRIAL_BUDGET_FRACTION, rate)
        return compute_mean_loss(trained, workload.val, compute_loss)

    rate = min(_LEARNING_RATES, key=compute_trial_loss)
    distill(budget, rate).save_pretrained(run.directory / "out")
    row = {"name": f"{name}, distilled at {rate:g}", "seconds": budget}
    yield row | _score_checkpoint(run, workload)


CASES = {
    "smollm2": Case(
        "SmolLM2-135M-Instruct",
        {
            "original": run_original,
            "prunus": run_prunus,
            "torch-pruning": partial(run_peer, "Torch-Pruning", prune_feed_forward),
            "layer-dropping": partial(run_peer, "Layers dropped", drop_layers),
        },
        lambda run: load_chat_workload(run).example,
        load_generator,
    )
}
COLUMNS = {
    "Parameters kept": "{params:.3f}",
    "KL divergence": "{kl:.3f}",
    "Repeated 4-grams": "{repetition:.0%}",
    **LATENCY_COLUMNS,
    "Seconds": "{seconds:.0f}",
}
