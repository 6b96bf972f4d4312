"""One job, from its prepared inputs to its result."""

import logging
import warnings
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import nn

from prunus.allocation.latency_predictor import LatencyPredictor
from prunus.config.compression import CompressionConfig
from prunus.context.context import Context
from prunus.context.deployer import Deployment
from prunus.errors import NearChanceWarning, PrunusError
from prunus.execution import ranks
from prunus.measure.score import Scorer
from prunus.measure.size import find_parametrized_weights
from prunus.methods.interface import Method
from prunus.pipeline.context_factory import ContextFactory, References
from prunus.pipeline.conversion import Placement, cast_model
from prunus.pipeline.inputs import PreparedInputs, diagnose_data_errors
from prunus.pipeline.result import Result
from prunus.quantization.int8 import dequantize_model
from prunus.report.builder import build_report
from prunus.report.goal_checks import check_goals
from prunus.report.schema import Report, ScreenedModule
from prunus.runtimes.deployed import DeployedModel
from prunus.runtimes.weight_only import deploy_packed_model
from prunus.search.one_shot import continue_training
from prunus.structure.edits import copy_model
from prunus.structure.pruning import CompressedModel

logger = logging.getLogger(__name__)

_OVERRUN_TOLERANCE = 1.05  # of time_budget


class JobRunner:
    """Runs `method` on `inputs`, for one or several configurations that share their preparation.

    `spent_seconds` of the first configuration's budget have passed already.
    """

    def __init__(
        self,
        inputs: PreparedInputs,
        references: References,
        method: Method,
        method_name: str,
        spent_seconds: float,
    ) -> None:
        self.contexts = ContextFactory(inputs, references, spent_seconds)
        self.config, self.method = self.contexts.config, method
        self._inputs, self._method_name = inputs, method_name
        self._scorer: Scorer | None = None
        self._baseline_notes: list[str] = []

    def run_job(self, config: CompressionConfig, budget_fraction: float = 1.0) -> Result:
        """Return the result for `config`, within `budget_fraction` of its time or steps."""
        context, scorer = self._start_job(config.scale_budget(budget_fraction))
        logger.debug("Compressing with %s", self._method_name)
        batches = chain(context.splits.train, context.splits.holdout)
        with diagnose_data_errors(context.model, batches):
            if config.goals.to_dict() or not self.method.is_one_shot:
                compressed = self.method.compress_model(context)
            else:
                compressed = continue_training(context)
        deployment = context.deployer.deploy_result(compressed)
        source = self._inputs.scored_source
        return build_result(context, deployment, scorer, source, self._method_name, config)

    def deploy_model(
        self,
        config: CompressionConfig,
        int8_modules: list[str] | None = None,
        packed: nn.Module | None = None,
    ) -> Result:
        """Return the model as it is, in the runtime and precision of `config`.

        Only `int8_modules` are quantized, if they are given. `packed` is the model with its
        weight-only formats, which are then kept and not rounded again.
        """
        # A float export is its own original, so only PyTorch's score shows what the runtime loses.
        # On a single sample, a near tie would count as a collapse.
        sample_count = sum(batch.size for batch in self._inputs.splits.train)
        context, scorer = self._start_job(config, scores_in_pytorch=sample_count > 1)
        compressed = CompressedModel(context.model, quantized_modules=int8_modules)
        deployment = context.deployer.deploy_result(compressed)
        if packed is not None:
            exported = self.contexts.get_export(deployment.deployed.runtime).exported
            packed = copy_model(packed).to(Placement.from_model(deployment.deployed.model).device)
            deployment = deployment._replace(deployed=deploy_packed_model(exported, packed.eval()))
        source = self._inputs.scored_source
        return build_result(context, deployment, scorer, source, self._method_name, config)

    def _start_job(
        self, config: CompressionConfig, scores_in_pytorch: bool = False
    ) -> tuple[Context, Scorer]:
        context = self.contexts.create_context(config)
        if self._scorer is None:
            # The original is scored first, so that wrong labels show before the work.
            deployed, batches = context.deployer.original, self.contexts.scored_batches
            original = deployed.model if scores_in_pytorch else deployed
            with context.time_budget.pause_clock():
                self._scorer = Scorer(self._inputs.scoring_task, original, batches)
            self._baseline_notes = _warn_if_near_chance(self._scorer)
        context.record.notes += self._baseline_notes
        return context, self._scorer


def build_result(
    context: Context,
    deployment: Deployment,
    scorer: Scorer,
    scored_source: str,
    method_name: str,
    config: CompressionConfig,
) -> Result:
    """Measure `deployment` beside the original with `scorer`, and check the goals.

    `config` is the user's, whose budget a point of a sweep has only a part of.
    """
    record, example = context.record, context.deployed_example
    deployed, compressed, original = deployment
    if context.teacher is not context.model:
        original = context.deployer.original
    if deployed.is_eager and not next(deployed.model.parameters()).is_cpu:
        record.add_note(
            'Latency is that of the GPU. For that of the CPU, pass latency_device="cpu".'
        )
    computing, stored = (Placement.from_model(m).dtype for m in (context.model, original.model))
    if computing != stored and deployed.is_eager:
        record.add_note(
            f"The job computed in {computing}. The result is measured and saved in {stored}."
        )
    seconds = context.time_budget.sync_elapsed_seconds()
    if context.time_budget.binding and seconds > _OVERRUN_TOLERANCE * config.time_budget:
        record.add_note(
            f"The job took {seconds:.1f} s, over its time_budget of {config.time_budget:g} s: "
            "analysis, one calibration and the export run even when no time is left."
        )
    if config.goals.sparse and (names := find_parametrized_weights(compressed.model, config.keep)):
        cause = f"the parametrized weights {', '.join(names)} stay dense"
        record.add_note(f"Remove the parametrization, or pass keep: {cause}.")
    comparison = scorer.compare_model(deployed)
    selection = context.splits.selection
    report = build_report(
        original,
        deployed,
        example,
        scorer.task,
        comparison,
        source=scored_source,
        selection_source=selection.source if selection else None,
        selection_sample_count=sum(batch.size for batch in selection.batches)
        if selection
        else None,
        threads=config.threads,
        keep=config.keep,
        history=record.history,
        pins=record.pins or (),
        notes=record.notes,
        settings=_describe_settings(context, method_name),
        seconds=seconds,
    )
    if context.latency_predictor:
        report = _predict_latencies(context, context.latency_predictor, deployed, report)
    goals = check_goals(
        config.goals,
        report,
        scorer.task,
        dequantize_model(deployed.model, keeps_values=config.goals.sparse),
        config.keep,
        obstacle=record.obstacle or "",
        target=record.target_score,
    )
    # max_drop replaces the default limit on the score, but it cannot see what the score cannot.
    is_limit_replaced = config.goals.max_drop is not None and scorer.task.has_quality_metric
    collapsed = comparison.is_unacceptable or (comparison.collapsed and not is_limit_replaced)
    screened_modules = [ScreenedModule(**fields) for fields in record.screened_modules]
    report = replace(report, goals=goals, collapsed=collapsed, screened_modules=screened_modules)
    return Result(deployed.model, compressed.kept, report, deployed, example)


def _predict_latencies(
    context: Context, predictor: LatencyPredictor, deployed: DeployedModel, report: Report
) -> Report:
    """Return `report` with the latencies that `predictor` gives in place of the measured ones."""
    table, before, after = predictor.table, report.before, report.after
    if deployed.precision != table.precision:
        note = f"latency_table was not used for the report: the precision is {deployed.precision}."
        return replace(report, notes=[*report.notes, note])
    placement = Placement.from_model(context.model)
    model = cast_model((deployed.float_model or deployed).model, placement.dtype)
    latency_ms = predictor.predict_latency(model.to(placement.device))
    note = (
        f"The latencies and the speedup are predicted for {table.machine}. On this machine they "
        f"were measured as {before.latency_ms:.3g} ms and {after.latency_ms:.3g} ms."
    )
    # These would be timings of this machine beside the predictions.
    cleared: dict[str, Any] = dict.fromkeys(
        ("latency_low_ms", "latency_high_ms", "first_token_ms", "tokens_per_second")
    )
    return replace(
        report,
        before=replace(before, latency_ms=predictor.original_ms, **cleared),
        after=replace(after, latency_ms=latency_ms, **cleared),
        gain=None,
        predicted_for=table.machine,
        notes=[*report.notes, note],
    )


def _describe_settings(context: Context, method_name: str) -> dict[str, Any]:
    config = context.config
    return config.goals.to_dict() | {
        "method": method_name,
        "recover": config.recover or "default",
        "time_budget": config.time_budget,
        "steps": config.steps,
        "samples": sum(batch.size for batch in context.splits.train),
        "keep": list(config.keep),
        "threads": torch.get_num_threads(),
        "device": str(next(context.model.parameters()).device),
        "dtype": str(Placement.from_model(context.model).dtype).removeprefix("torch."),
        "latency_device": str(Placement.from_model(context.deployer.original.model).device),
        "continued": context.teacher is not context.model or None,
        "uniform": config.uniform or None,
        "requested_precision": config.precision,
        "arithmetic": "bfloat16" if context.autocast.bfloat16_device_type else "the model's own",
        "processes": ranks.get_world_size(),
        "seed": config.seed,
    }


def _warn_if_near_chance(scorer: Scorer) -> list[str]:
    """Warn if the original scores at chance level, and return the notes for the report."""
    try:
        scorer.check_baseline()
    except PrunusError as error:
        # An untrained model is a valid input, so the caller decides whether this stops the job.
        warnings.warn(NearChanceWarning(error), stacklevel=5)
        return [str(error)]
    return []
