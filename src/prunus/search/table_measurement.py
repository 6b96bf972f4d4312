"""Measurement of the latency table that a job on another machine predicts from."""

from itertools import accumulate

import numpy as np
import torch

from prunus.allocation.latency_predictor import SavedLatencyTable
from prunus.context.context import Context
from prunus.errors import PrunusError
from prunus.execution.progress import create_progress_bar
from prunus.measure.latency import measure_interleaved_latencies
from prunus.measure.machine import describe_hardware
from prunus.measure.size import count_parameters
from prunus.runtimes.generation_request import create_timed_call
from prunus.search.speed import fit_latency_model, measure_speedup, measure_unpruned_speedup
from prunus.structure.edits import copy_model
from prunus.structure.groups import Selection
from prunus.structure.pruning import CompressedModel
from prunus.transforms.structured import analyze_structure, apply_selection

_WIDTH_FRACTIONS = (0.75, 0.5, 0.25, 0.1)


def build_latency_table(context: Context) -> SavedLatencyTable:
    """Time the layers of the model, and the whole model at several uniform widths."""
    config, model = context.config, context.model
    precision = config.precision or "original"
    if context.deployer.deploy_unpruned().precision != precision:
        raise PrunusError(f"No layer of the model runs in {precision} in {config.runtime}.")
    structure = analyze_structure(context, CompressedModel(copy_model(model, share_weights=True)))
    latency_model = fit_latency_model(context, structure)
    budget = latency_model.build_budget(structure)
    speedups = {budget.total_cost: measure_unpruned_speedup(context, model)}
    for fraction in create_progress_bar(_WIDTH_FRACTIONS, "Timing widths"):
        kept = tuple(
            np.arange(min(size, multiple * max(1, round(fraction * size / multiple))))
            for size, multiple in zip(structure.units.sizes, budget.multiples, strict=True)
        )
        pruned, selection, _ = apply_selection(context, structure, Selection(kept))
        total_ms = float(budget.cost.compute_selected_terms(selection).sum())
        if total_ms not in speedups:
            speedups[total_ms] = measure_speedup(context, pruned)
    call = create_timed_call(context.deployer.original, context.deployed_example)
    original_ms = measure_interleaved_latencies([call], threads=config.threads)[0].median_ms
    totals = sorted(speedups)
    # Noise must not make a wider model the faster one.
    latencies = accumulate((original_ms / speedups[total] for total in totals), max)
    hardware, threads = describe_hardware(), config.threads or torch.get_num_threads()
    is_on_cpu = next(context.deployer.original.model.parameters()).is_cpu
    return SavedLatencyTable(
        machine=f"{hardware['processor']} (threads: {threads})"
        if is_on_cpu
        else hardware.get("gpu", "a GPU"),
        runtime=config.runtime,
        precision="int8" if precision == "int8" else "original",
        parameter_count=count_parameters(model),
        original_ms=original_ms,
        end_to_end_ms=list(zip(totals, latencies, strict=True)),
        layers=latency_model.timings,
    )
