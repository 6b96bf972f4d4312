"""Each method's overhead per training step of ResNet-20: python -m benchmarks.methods.overhead"""

import time
from collections.abc import Callable
from statistics import median

import torch

from benchmarks.cifar import ResNet
from prunus.config.compression import CompressionConfig
from prunus.config.goals import Goals
from prunus.context.context import Context
from prunus.context.splits import DataSplits
from prunus.data.batch import Batch
from prunus.methods.exact_l0.lagrangian import Lagrangian
from prunus.methods.exact_l0.units import ChannelUnits, WeightUnits, find_channel_budgets
from prunus.methods.rewind.guide import GradientGuide
from prunus.pipeline.context_factory import create_context
from prunus.pipeline.inputs import PreparedInputs
from prunus.recovery.state import copy_state
from prunus.recovery.training import TrainingConfig, TrainingLimit, TrainingStep, train_model
from prunus.structure.pruning import CompressedModel
from prunus.tasks.classification import Classification
from prunus.transforms.structured import copy_original


def measure_overhead(
    context: Context, compressed: CompressedModel, callback: Callable[[TrainingStep], object]
) -> float:
    """Return the median CPU time of `callback`, relative to the training step before it."""
    ratios, step_start = [], time.process_time()

    def time_callback(step: TrainingStep) -> None:
        nonlocal step_start
        step_end = time.process_time()
        callback(step)
        ratios.append((time.process_time() - step_end) / (step_end - step_start))
        step_start = time.process_time()

    def compute_loss(model: torch.nn.Module, batch: Batch) -> torch.Tensor:
        return context.task.compute_loss(batch.call_model(model), batch)

    training = TrainingConfig(compute_loss, context.splits.train, train_batch_norm=True)
    train_model(compressed.model, training, TrainingLimit(7), after_step=time_callback)
    return median(ratios)


def measure_exact_l0(context: Context, units: ChannelUnits | WeightUnits) -> float:
    """Return the overhead of the proximal update of `units`."""
    lagrangian = Lagrangian(units.compute_magnitudes(), 1e-3, 1e4, None)

    def update_units(step: TrainingStep) -> None:
        units.update_scales(step.updater)
        magnitudes = units.compute_magnitudes()
        gradient = lagrangian.compute_gradient(magnitudes, units.find_threshold, step.progress)
        units.apply_soft_threshold(magnitudes, gradient, step.updater)

    return measure_overhead(context, units.compressed, update_units)


def measure_rewind(context: Context, kind: str) -> float:
    """Return the overhead of the gradient guide `kind`."""
    compressed = copy_original(context)
    guide = GradientGuide(compressed.model, copy_state(ResNet(20)), {}, kind, None, None)
    return measure_overhead(
        context, compressed, lambda step: guide.apply_step(step.update_count / 400)
    )


def main() -> None:
    batches = [Batch((torch.randn(64, 3, 32, 32),), {}, torch.randint(10, (64,)), 64)]
    task, config = Classification(10, labelled=True), CompressionConfig(Goals(macs=0.7))
    splits = DataSplits(batches, batches, batches[0].slice_samples(0, 1))
    inputs = PreparedInputs(config, ResNet(20).eval(), task, splits, batches, "", task, ())
    context = create_context(inputs)
    weights = WeightUnits((), 0.9, copy_original(context), 1)
    structure, budgets = find_channel_budgets(context, 0)
    channels = ChannelUnits(context, 0, structure, budgets, copy_original(context), 1)
    overheads = {
        "exact-l0, weights": measure_exact_l0(context, weights),
        "exact-l0, channels": measure_exact_l0(context, channels),
        "rewind, additive": measure_rewind(context, "additive"),
        "rewind, multiplicative": measure_rewind(context, "multiplicative"),
    }
    for name, overhead in overheads.items():
        print(f"{name}: {overhead:.1%}")


if __name__ == "__main__":
    main()
