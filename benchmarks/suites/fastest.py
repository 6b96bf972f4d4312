"""The fastest file within one point. Every side selects on `val` and is scored on `test`."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice

import prunus
from benchmarks import workloads
from benchmarks.case import Case
from benchmarks.model_files import load_model, save_module, save_result
from benchmarks.peers import int8, pruning
from benchmarks.peers.finetuning import finetune_copy, select_training
from benchmarks.peers.input_reduction import build_merged_model, build_resized_model
from benchmarks.runner import call_model, measure_median_ms
from benchmarks.scoring import compute_macs_fraction, score_classifier
from benchmarks.tables import LATENCY_COLUMNS, format_table, list_comparable_rows

MAX_DROP, BUDGET_SECONDS = 1.0, 900
_BISECTION_COUNT, _TRIAL_BUDGET_FRACTION, _TRIAL_BATCH_COUNT = 3, 1 / 60, 200


@dataclass(frozen=True)
class Sides:
    load_workload: Callable
    batch_count: int  # for the peers' int8 calibration and channel ranking
    min_macs: float  # the lower end of Torch-Pruning's bisection
    learning_rates: tuple[float, ...]
    pruning_options: dict
    reduce_input: Callable | None = None
    reduction_levels: tuple[int, ...] = ()

    def build_case(self, title):
        sides = {"original": self.run_original, "prunus": self.run_prunus, "int8": self.run_int8}
        sides |= {"reduced-input": self.run_reduced_input} if self.reduce_input else {}
        sides |= {"torch-pruning": self.run_torch_pruning}
        return Case(title, sides, lambda run: self.load_workload(run).example, load_model)

    def run_original(self, run):
        workload = self.load_workload(run)
        row = {"name": "Original, in PyTorch", "file": save_module(run, workload.model), "macs": 1}
        yield row | _score_splits(run, workload, workload.model)

    def run_prunus(self, run):
        workload = self.load_workload(run)
        result = prunus.compress(
            workload.model,
            workload.train,
            val=workload.val,
            test=list(islice(workload.test, 1)),  # the file is scored below, like the peers'
            example=workload.example,
            max_drop=MAX_DROP,
            runtime="auto",
            precision="auto",
            time_budget=run.get_budget(BUDGET_SECONDS),
        )
        row = save_result(run, result, workload.model)
        yield row | _score_splits(run, workload, load_model(run.directory / row["file"]))

    def run_int8(self, run):
        workload = self.load_workload(run)
        yield from self._iter_int8_rows(run, workload, workload.model, "", "int8")

    def run_reduced_input(self, run):
        """Reduce the input further until no int8 file is within MAX_DROP on `val`."""
        workload = self.load_workload(run)
        for level in self.reduction_levels[: run.select_scale(None, 1)]:
            name, model = self.reduce_input(workload.model, level)
            rows = self._iter_int8_rows(run, workload, model, f"{name}, ", str(level))
            if not (yield from _yield_until_accepted(rows)):
                break

    def run_torch_pruning(self, run):
        """Bisect the MACs. Only training counts against the budget; the trials are extra."""
        workload, budget = self.load_workload(run), run.get_budget(BUDGET_SECONDS)
        model = pruning.copy_with_gradients(workload, self.batch_count)
        train = list(islice(workload.train, _TRIAL_BATCH_COUNT))
        holdout = list(islice(workload.val, self.batch_count))
        rejected, accepted, training = self.min_macs, 1.0, None
        for _ in range(run.select_scale(_BISECTION_COUNT, 1)):
            macs, start = round((rejected + accepted) / 2, 3), time.monotonic()
            pruned = pruning.prune_to_macs(workload, model, macs, **self.pruning_options)
            if pruned is None:  # the goal is unreachable
                rejected = macs
                continue
            description, options = training = training or select_training(
                pruned,
                workload.model,
                train,
                holdout,
                self.learning_rates,
                budget * _TRIAL_BUDGET_FRACTION,
            )
            pruned = finetune_copy(pruned, workload.train, budget / _BISECTION_COUNT, **options)
            fields = {"seconds": time.monotonic() - start}
            prefix = f"Torch-Pruning, {description}, "
            rows = self._iter_int8_rows(run, workload, pruned, prefix, str(macs))
            if (yield from _yield_until_accepted(row | fields for row in rows)):
                accepted = macs
            else:
                rejected = macs

    def _iter_int8_rows(self, run, workload, model, prefix, subdirectory):
        """Yield the row of each tool's int8 file for `model`, the fastest first."""
        inputs = [each for each, _ in islice(workload.train, self.batch_count)]
        files = int8.quantize_model(model, inputs, run.directory / subdirectory)
        models = {tool: load_model(file) for tool, file in files.items()}
        calls = [partial(call_model, each, workload.example) for each in models.values()]
        times = dict(zip(models, measure_median_ms(calls, run.select_scale(2, 0)), strict=True))
        for tool in sorted(times, key=times.get):
            yield {
                "name": prefix + tool,
                "file": str(files[tool].relative_to(run.directory)),
                "macs": compute_macs_fraction(model, workload),
            } | _score_splits(run, workload, models[tool])


def _yield_until_accepted(rows):
    """Yield `rows` up to the first within MAX_DROP on `val`, and return whether there is one."""
    for row in rows:
        yield row
        if row["val_lost"] <= MAX_DROP:
            return True
    return False


def _score_splits(run, workload, model):
    val, test = (score_classifier(run, workload, model, split) for split in ("val", "test"))
    return test | {"val_lost": val["lost"]}


def find_rows(sides):
    """Return the rows of prunus, the best peer and stock int8, if they were timed together.

    The best peer is the fastest within MAX_DROP on `val`, or as accurate as prunus on `test`.
    """
    rows = sorted(list_comparable_rows(sides), key=lambda pair: pair[1]["ms_1"])
    stock = [row for side, row in rows if side == "int8"]
    if not stock:
        return None
    own = sides["prunus"]["rows"][0]
    eligible = (
        row
        for side, row in rows
        if side not in ("original", "prunus")
        and (row["val_lost"] <= MAX_DROP or row["accuracy"] >= own["accuracy"])
    )
    return own, next(eligible, stock[0]), stock[0]


def format_summary(results):
    lines = []
    for name, sides in results.items():
        if rows := find_rows(sides):
            own, best, stock = rows
            timed = {side for side, _ in list_comparable_rows(sides)} | {"original"}
            absent = ", ".join(side for side in CASES[name].sides if side not in timed)
            ratios = (f"{peer['ms_1'] / own['ms_1']:.2f}×" for peer in (best, stock))
            lost = f"{own['lost']:.2f}" + ": **over one point**" * (own["lost"] > MAX_DROP)
            lines.append([CASES[name].title, lost, *ratios, best["name"], absent])
    header = ["Case", "prunus lost", "Against the best peer", "Against stock int8", "Best peer"]
    return format_table([*header, "Peers not timed with it"], lines) if lines else ""


_HEADS, _CHANNELS = {"scope": "local"}, {"round_to": 16}
CASES = {
    "distilbert": Sides(workloads.load_distilbert, 16, 0.2, (3e-5, 1e-4), _HEADS).build_case(
        "DistilBERT, SST-2"
    ),
    "resnet18-cifar": Sides(
        workloads.load_cifar_resnet18,
        16,
        0.1,
        (1e-4, 3e-4),
        _CHANNELS,
        build_resized_model,
        (56, 48),
    ).build_case("ResNet-18, CIFAR-10"),
    "resnet50": Sides(
        workloads.load_imagenet_resnet,
        8,
        0.6,
        (1e-5,),
        _CHANNELS,
        build_resized_model,
        (192, 176, 160),
    ).build_case("ResNet-50, ImageNet"),
    "vit-b": Sides(
        workloads.load_vit, 3, 0.6, (1e-5,), _HEADS, build_merged_model, (4, 8, 12)
    ).build_case("ViT-B/16, ImageNet"),
}
COLUMNS = {
    "MACs kept": "{macs:.2f}",
    "Lost on `val`": "{val_lost:.2f}",
    "Accuracy on `test`": "{accuracy:.2f}",
    "Lost": "{lost:.2f}",
    "±": "{margin:.2f}",
    **LATENCY_COLUMNS,
    "Seconds": "{seconds:.0f}",
}
