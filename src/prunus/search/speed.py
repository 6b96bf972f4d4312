"""The budget for a `speedup` goal: predicted from layer times, and corrected end to end."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from prunus.allocation.budget import Budget
from prunus.allocation.latency_model import LatencyModel
from prunus.context.context import Context
from prunus.context.record import TIME_BUDGET_OBSTACLE
from prunus.measure.latency import measure_interleaved_latencies
from prunus.runtimes.deployed import DeployedModel
from prunus.runtimes.generation_request import count_module_calls, create_timed_call
from prunus.runtimes.latency_table import LatencyTable
from prunus.runtimes.probes import ProbeBuilder
from prunus.search.history import record_round
from prunus.structure.factored_cost import compute_selection_cost
from prunus.structure.model_structure import Structure
from prunus.structure.pruning import CompressedModel
from prunus.transforms.pruner import Pruner

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _SpeedConfig:
    # Multiples of the requested speedup. They exceed 1 because the final timing is noisy.
    min_margin: float = 1.03
    target_margin: float = 1.07
    max_margin: float = 1.13
    max_attempts: int = 7
    min_first_fraction: float = 0.05
    min_fraction: float = 1e-3
    timing_seconds: float = 3.0


_CONFIG = _SpeedConfig()


class _Timing(NamedTuple):
    fraction: float  # of the predicted removable latency
    latency: float  # measured, relative to the original's


def fit_latency_model(context: Context, structure: Structure) -> LatencyModel:
    """Return the latency model of `structure` in the runtime and precision of the result."""
    if context.latency_predictor:
        return context.latency_predictor.latency_model
    is_int8 = context.deployer.deploy_unpruned().precision == "int8"
    weight, threads = next(context.deployer.original.model.parameters()), context.config.threads
    bench = ProbeBuilder(
        context.config.runtime,
        is_int8,
        threads or torch.get_num_threads(),
        weight.device,
        weight.dtype,
    )
    calls = count_module_calls(context.model, context.splits.example)
    return LatencyModel(structure, LatencyTable(bench), calls)


def measure_speedup(context: Context, compressed: CompressedModel) -> float:
    """Return the speedup of `compressed` as deployed, and record it in the history."""
    if predictor := context.latency_predictor:
        return predictor.predict_speedup(compressed.model)
    speedup, latency_ms = _time_against_original(context, context.deployer.deploy_trial(compressed))
    record_round(context, compressed.model, latency_ms=latency_ms)
    return speedup


def _time_against_original(context: Context, deployed: DeployedModel) -> tuple[float, float]:
    """Return the speedup of `deployed` and its latency in milliseconds."""
    calls = [
        create_timed_call(m, context.deployed_example)
        for m in (context.deployer.original, deployed)
    ]
    before, after = measure_interleaved_latencies(
        calls, threads=context.config.threads, seconds=_CONFIG.timing_seconds
    )
    return before.median_ms / after.median_ms, after.median_ms


def measure_unpruned_speedup(context: Context, model: nn.Module) -> float:
    """Return the speedup of `model`, which is the original or a variant of it, as deployed."""
    unpruned = context.deployer.deploy_unpruned()
    if model is not context.model or context.latency_predictor:
        return measure_speedup(context, CompressedModel(model))
    return (
        1.0
        if unpruned is context.deployer.original
        else _time_against_original(context, unpruned)[0]
    )


def estimate_latency_budget(budget: Budget, unpruned_speedup: float, target: float) -> Budget:
    """Return `budget` with the limit that is predicted to raise `unpruned_speedup` to `target`."""
    if unpruned_speedup >= target * _CONFIG.min_margin:
        return budget
    limit = budget.total_cost * unpruned_speedup / (target * _CONFIG.target_margin)
    return budget.scale_to(max(budget.compute_fraction(limit), _CONFIG.min_first_fraction))


def find_latency_budget(
    pruner: Pruner,
    other_budgets: Sequence[Budget],
    target: float,
    latency_model: LatencyModel | None = None,
    unpruned_speedup: float | None = None,
) -> Budget:
    """Return the largest latency budget that, with `other_budgets`, gives a speedup of `target`.

    `latency_model` and `unpruned_speedup` describe the model of `pruner`, by default the original.
    """
    context, structure = pruner.context, pruner.structure
    budget = (latency_model or fit_latency_model(context, structure)).build_budget(structure)
    unpruned_speedup = unpruned_speedup or measure_unpruned_speedup(context, context.model)
    if unpruned_speedup >= target * _CONFIG.min_margin:
        return budget
    start = slow = _Timing(1.0, 1 / unpruned_speedup)
    fast: _Timing | None = None
    target_latency = 1 / (target * _CONFIG.target_margin)
    first_limit = estimate_latency_budget(budget, unpruned_speedup, target).limit
    fraction = passing_fraction = budget.compute_fraction(first_limit)
    for _ in range(_CONFIG.max_attempts):
        pruned, selection = pruner.build_trial_model([*other_budgets, budget.scale_to(fraction)])
        speedup = measure_speedup(context, pruned)
        # This differs from `fraction`: sizes are rounded, and other budgets may be tighter.
        actual = budget.compute_fraction(compute_selection_cost(budget.cost, structure, selection))
        logger.debug("%.1f%% of the removable latency gives %.2fx", 100 * actual, speedup)
        if speedup >= target * _CONFIG.min_margin:
            is_repeat = fast is not None and fast.fraction >= actual
            is_limited_by_others = bool(other_budgets) and actual < 0.9 * fraction
            fast, passing_fraction = _Timing(actual, 1 / speedup), fraction
            if speedup <= target * _CONFIG.max_margin or is_repeat or is_limited_by_others:
                break
            fraction = _interpolate_fraction(slow, fast, target_latency)
        else:
            slow = _Timing(actual, 1 / speedup)
            if actual > fraction or fraction <= _CONFIG.min_fraction:  # nothing more is removable
                break
            if fast:
                fraction = _interpolate_fraction(slow, fast, target_latency)
            else:
                fraction = _extrapolate_fraction(start, slow, target_latency)
        if context.time_budget.sync_expires_within():
            context.record.obstacle = None if fast else TIME_BUDGET_OBSTACLE
            break
    return budget.scale_to(passing_fraction if fast else fraction)


def _interpolate_fraction(slow: _Timing, fast: _Timing, latency: float) -> float:
    """Return the fraction between `slow` and `fast` that is predicted to have `latency`."""
    position = (latency - fast.latency) / max(slow.latency - fast.latency, 1e-9)
    return fast.fraction + min(max(position, 0.1), 0.85) * (slow.fraction - fast.fraction)


def _extrapolate_fraction(start: _Timing, slow: _Timing, latency: float) -> float:
    """Return the fraction with `latency` on the line from `start` through `slow`, clamped."""
    slope = (start.latency - slow.latency) / max(start.fraction - slow.fraction, 1e-9)
    estimate = slow.fraction - (slow.latency - latency) / slope if slope > 0 else 0
    return max(min(estimate, 0.97 * slow.fraction), 0.3 * slow.fraction, _CONFIG.min_fraction)
