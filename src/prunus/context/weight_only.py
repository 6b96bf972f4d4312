"""Weight-only quantization within a job's goals and time."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import nn

from prunus.config.compression import CompressionConfig
from prunus.context.time_budget import TimeBudget
from prunus.data.batch import Batch, split_batches, take_samples
from prunus.execution import ranks
from prunus.execution.journal import run_step, sync_clock
from prunus.quantization.bit_allocation import DEFAULT_BITS, FormatErrors
from prunus.quantization.compensation import quantize_sequentially
from prunus.quantization.groups import PackedMatrix, WeightFormat
from prunus.quantization.packed import find_packed_layers
from prunus.quantization.weight_only import WeightOnlyQuantizer
from prunus.runtimes.deployed import DeployedModel
from prunus.runtimes.interface import ExportedModel
from prunus.runtimes.mixed_precision import AccuracyCheck, keep_float_model, note_float_weights
from prunus.runtimes.weight_only import deploy_packed_model, deploy_packed_trial
from prunus.tasks.task import Task

logger = logging.getLogger(__name__)

# Averages per weight, with the scales. 0 and infinity select the smallest and largest formats.
BIT_LEVELS = (0.0, DEFAULT_BITS, 6.0, math.inf)


@dataclass(frozen=True)
class _WeightOnlyConfig:
    pass_time_fraction: float = 0.17  # for one forward pass; calibration costs about four
    sensitivity_time_fraction: float = 0.04  # likewise; the backward pass triples it
    min_sample_count: int = 8
    # A file's description of a layer varies in length with the layer's format.
    spare_bytes_per_layer: int = 8


_CONFIG = _WeightOnlyConfig()


class WeightOnlyDeployer:
    """Quantizes the weights of `exported` within `modules`, calibrated on `batches`."""

    def __init__(
        self,
        exported: ExportedModel,
        modules: list[str] | None,
        config: CompressionConfig,
        task: Task,
        batches: Sequence[Batch],
        time_budget: TimeBudget,
    ) -> None:
        self._exported, self._config, self._task = exported, config, task
        self._batches, self._time_budget = batches, time_budget
        model = exported.float_model.model
        self.quantizer = WeightOnlyQuantizer(model, modules, is_uniform=config.uniform)

    def deploy_trial(self, bits: float) -> DeployedModel:
        """Return a model with the latency and size that `bits` per weight give."""
        return deploy_packed_trial(self._exported, self.quantizer, bits)

    def estimate_size(self, bits: float) -> int:
        """Return the size of the deployed file with `bits` per weight."""
        return self._fixed_bytes + self.quantizer.count_bytes(self.quantizer.select_formats(bits))

    def estimate_error(self, bits: float) -> float:
        """Return the output error per sample with `bits` per weight, in the pruner's units."""
        formats = self.quantizer.select_formats(bits, self._errors)
        return sum(self._errors[name][each] for name, each in formats.items())

    def compute_affordable_bits(self, max_bytes: int) -> float:
        """Return the most bits per weight with which the deployed file has `max_bytes`."""
        return 8 * (max_bytes - self._fixed_bytes) / max(self.quantizer.weight_count, 1)

    def select_model(
        self, accuracy: AccuracyCheck, seconds: float, earlier: DeployedModel | None = None
    ) -> DeployedModel:
        """Return the model with the bits that the `size` goal allows, or else the default.

        While a required `accuracy` fails, it retries with more bits, and finally with none. The
        weights of `earlier`, the same model in another runtime, are tried first.
        """
        if earlier and earlier.int8_layers:
            deployed = self._deploy_with_notes(earlier.model)
            if not accuracy.is_required or accuracy.predicate(deployed):
                return deployed
        deadline, max_bytes = sync_clock() + seconds, self._config.goals.size
        levels = [DEFAULT_BITS if max_bytes is None else self.compute_affordable_bits(max_bytes)]
        levels += [bits for bits in BIT_LEVELS if bits > levels[0] and accuracy.is_required]
        for index, bits in enumerate(levels):
            # Half of the time is left for the retries.
            attempt_seconds = (deadline - sync_clock()) / min(len(levels) - index, 2)
            deployed = self._deploy_calibrated(bits, attempt_seconds)
            if not deployed.int8_layers:
                return keep_float_model(self._exported.float_model, "no layer can be quantized")
            if not accuracy.is_required or accuracy.predicate(deployed):
                return deployed
        reason = "quantized weights lowered the score more than is allowed"
        return keep_float_model(self._exported.float_model, reason)

    def _deploy_calibrated(self, bits: float, seconds: float) -> DeployedModel:
        budget, quantizer, start = self._time_budget, self.quantizer, sync_clock()
        formats = quantizer.select_formats(bits, self._errors)
        seconds = seconds - (sync_clock() - start) if budget.binding else math.inf
        time_fraction = min(seconds / max(budget.sync_remaining_seconds(), 1e-9), 1)
        sample_count = budget.estimate_sample_count(_CONFIG.pass_time_fraction * time_fraction)
        batches = take_samples(self._batches, max(sample_count, _CONFIG.min_sample_count))
        # Uncalibrated layers are much less accurate, so only a large overrun stops calibration.
        limit = max(seconds, 0) + self._config.time_budget

        def compute_matrices() -> dict[str, PackedMatrix]:
            return quantize_sequentially(quantizer.model, formats, batches, limit)

        matrices = run_step(
            "weights", lambda: ranks.run_on_rank_zero(compute_matrices), [PackedMatrix]
        )
        deployed = self._deploy_with_notes(quantizer.build_model(formats, matrices))
        if names := [name for name, f in formats.items() if f.bits < 8 and name not in matrices]:
            deployed.notes.append(
                f"{len(names)} int4 layers are uncalibrated, from {names[0]}. Raise time_budget."
            )
        return deployed

    def _deploy_with_notes(self, model: nn.Module) -> DeployedModel:
        deployed, layers = deploy_packed_model(self._exported, model), find_packed_layers(model)
        formats = {name: layers[name].weight_format for name in self.quantizer.options}
        if formats:
            int4_count = sum(each.bits == 4 for each in formats.values())
            bits = 8 * self.quantizer.count_bytes(formats) / self.quantizer.weight_count
            deployed.notes.append(
                f"{int4_count} of {len(formats)} linear layers have int4 weights, and the others "
                f"int8: {bits:.2f} bits per weight with the scales."
            )
            logger.info(deployed.notes[-1])
        else:
            deployed.notes.append("Only linear layers can be int4, and the model has none.")
        reason = f"because {deployed.runtime} cannot quantize them"
        note_float_weights(deployed, reason, self._exported.unsupported_weights)
        return deployed

    @cached_property
    def _errors(self) -> FormatErrors:
        sample_count = self._time_budget.estimate_sample_count(_CONFIG.sensitivity_time_fraction)
        batches = take_samples(split_batches(self._batches, 1), sample_count)

        def measure_errors() -> FormatErrors:
            return self.quantizer.measure_errors(batches, self._task)

        return run_step("formats", lambda: ranks.run_on_rank_zero(measure_errors), [WeightFormat])

    @cached_property
    def _fixed_bytes(self) -> int:
        """The size of the deployed file without the matrices whose bits vary."""
        quantizer = self.quantizer
        # Measured with 8 bits, for which a graph stores more scales than `count_bytes` counts.
        sizes = (
            self.deploy_trial(bits).size_bytes
            - quantizer.count_bytes(quantizer.select_formats(bits))
            for bits in (0, math.inf)
        )
        return max(sizes) + _CONFIG.spare_bytes_per_layer * len(quantizer.shapes)
