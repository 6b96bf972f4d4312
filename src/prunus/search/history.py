"""The rounds and candidates that the report lists."""

import logging

from torch import nn

from prunus.context.context import Context
from prunus.measure.latency import measure_interleaved_latencies
from prunus.measure.macs import count_macs
from prunus.measure.size import compute_sparsity, count_parameters
from prunus.runtimes.generation_request import create_timed_call

logger = logging.getLogger(__name__)


def record_round(
    context: Context,
    model: nn.Module,
    *,
    score: float | None = None,
    baseline: float = 0.0,
    steps: int = 0,
    latency_ms: float | None = None,
) -> None:
    """Add `model` to the history. `baseline` is the original's score on the samples of `score`.

    A scored model is also timed, if that needs no export.
    """
    config, example = context.config, context.splits.example
    if score is not None and context.can_time_eager_model and not config.goals.sparse:
        latency_ms = measure_interleaved_latencies(
            [create_timed_call(model, example)], seconds=0.1
        )[0].median_ms
    entry = {
        "params": count_parameters(model),
        "macs": count_macs(model, example),
        "sparsity": compute_sparsity(model, config.keep),
        "score": score,
        "score_change": (score or 0.0) - baseline,
        "steps": steps,
        "latency_ms": latency_ms,
    }
    context.record.history.append(entry)
    logger.debug("Round %d: %s", len(context.record.history), entry)


def record_scored_round(context: Context, model: nn.Module, steps: int = 0) -> None:
    """Score `model` on the holdout split, and add it to the history with its training `steps`."""
    score, baseline = (
        context.evaluator.compute_score(model),
        context.evaluator.get_scorer().baseline,
    )
    record_round(context, model, score=score, baseline=baseline, steps=steps)
