"""Accuracy at equal MACs and equal time, in eager PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice, product

import prunus
from benchmarks import workloads
from benchmarks.case import Case
from benchmarks.model_files import load_model, save_module, save_result
from benchmarks.peers import pruning
from benchmarks.peers.finetuning import finetune_copy, select_training
from benchmarks.peers.input_reduction import build_merged_model, build_resized_model
from benchmarks.scoring import compute_macs_fraction, compute_mean_loss, score_classifier
from benchmarks.tables import LATENCY_COLUMNS

_TRIAL_BUDGET_FRACTION, _TRIAL_BATCHES_PER_HOLDOUT_BATCH = 1 / 40, 10


@dataclass(frozen=True)
class Sides:
    title: str
    load_workload: Callable
    learning_rate: float  # the middle of the three that Torch-Pruning tries
    batch_count: int  # Torch-Pruning ranks channels on this many, and validates on as many
    macs: float
    reduce_input: Callable | None = None
    budget_seconds: int = 600

    def build_case(self, with_uniform=False):
        sides = {"original": self.run_original, "prunus": self.run_prunus}
        sides |= {"uniform": partial(self.run_prunus, uniform=True)} if with_uniform else {}
        sides |= {"reduced-input": self.run_reduced_input} if self.reduce_input else {}
        sides |= {} if with_uniform else {"torch-pruning": self.run_torch_pruning}
        title = f"{self.title}, `macs={self.macs}`"
        return Case(title, sides, lambda run: self.load_workload(run).example, load_model)

    def run_original(self, run):
        workload = self.load_workload(run)
        yield _build_row(run, workload, "Original", workload.model)

    def run_reduced_input(self, run):
        workload = self.load_workload(run)
        yield _build_row(run, workload, *self.reduce_input(workload.model))

    def run_prunus(self, run, uniform=False):
        workload = self.load_workload(run)
        result = prunus.compress(
            workload.model,
            workload.train,
            test=list(islice(workload.validation, 1)),  # the model is scored below, like the peers'
            example=workload.example,
            macs=self.macs,
            uniform=uniform,
            time_budget=run.get_budget(self.budget_seconds),
        )
        row = save_result(run, result, workload.model)
        row["name"] += ", `uniform=True`" * uniform
        yield row | score_classifier(run, workload, result.model, "validation")

    def run_torch_pruning(self, run):
        """Select the ranking, then the loss and learning rate, on held-out training samples.

        Only the final training counts against the budget.
        """
        workload, budget = self.load_workload(run), run.get_budget(self.budget_seconds)
        count = run.select_scale(self.batch_count, 1)
        batches = list(islice(workload.train, (1 + _TRIAL_BATCHES_PER_HOLDOUT_BATCH) * count))
        train, holdout, seconds = (
            batches[:-count],
            batches[-count:],
            budget * _TRIAL_BUDGET_FRACTION,
        )
        model = pruning.copy_with_gradients(workload, count)
        rankings = list(product(pruning.IMPORTANCES, ("local", "global")))
        candidates = {
            ", ".join(ranking): pruned
            for ranking in rankings[: run.select_scale(None, 1)]
            if (pruned := pruning.prune_to_macs(workload, model, self.macs, *ranking))
        }

        def compute_trial_loss(name):
            trained = finetune_copy(candidates[name], train, seconds, self.learning_rate)
            return compute_mean_loss(trained, holdout)

        name = min(candidates, key=compute_trial_loss)
        rates = [self.learning_rate * factor for factor in (0.3, 1, 3)]
        description, options = select_training(
            candidates[name], workload.model, train, holdout, rates, seconds
        )
        trained = finetune_copy(candidates[name], workload.train, budget, **options)
        row = _build_row(run, workload, f"Torch-Pruning, {name}, {description}", trained)
        yield row | {"seconds": budget}


def _build_row(run, workload, name, model):
    macs = compute_macs_fraction(model, workload)
    row = {"name": name, "file": save_module(run, model), "macs": macs}
    return row | score_classifier(run, workload, model, "validation")


_DISTILBERT = partial(Sides, "DistilBERT, SST-2", workloads.load_distilbert, 1e-4, 16)
_RESNET50 = partial(Sides, "ResNet-50, ImageNet", workloads.load_imagenet_resnet, 1e-4, 6)
_VIT = partial(Sides, "ViT-B/16, ImageNet", workloads.load_vit, 3e-5, 2, budget_seconds=1200)
_RESNET56 = partial(Sides, "ResNet-56, CIFAR-10", workloads.load_cifar_resnet56, 1e-3, 16)
CASES = {
    "distilbert-0.5": _DISTILBERT(0.5).build_case(with_uniform=True),
    "distilbert-0.25": _DISTILBERT(0.25).build_case(),
    "distilbert-0.125": _DISTILBERT(0.125).build_case(),
    "resnet50-0.5": _RESNET50(0.5, partial(build_resized_model, size=160)).build_case(),
    "resnet50-0.33": _RESNET50(0.33, partial(build_resized_model, size=128)).build_case(),
    "vit-b-0.67": _VIT(0.67, partial(build_merged_model, count=12)).build_case(),
    "resnet56-0.5": _RESNET56(0.5).build_case(),
}
COLUMNS = {
    "MACs kept": "{macs:.3f}",
    "Accuracy": "{accuracy:.2f}",
    "Lost": "{lost:.2f}",
    "±": "{margin:.2f}",
    **LATENCY_COLUMNS,
    "Seconds": "{seconds:.0f}",
}
