"""The inputs and services that a method receives."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from prunus.allocation.latency_predictor import LatencyPredictor
from prunus.allocation.limits import CostLimits
from prunus.calibration.autocast import AutocastConfig
from prunus.config.compression import CompressionConfig
from prunus.context.deployer import Deployer
from prunus.context.evaluator import Evaluator
from prunus.context.record import RunRecord
from prunus.context.splits import DataSplits
from prunus.context.time_budget import TimeBudget
from prunus.data.batch import Batch
from prunus.recovery.augment import Augmentation
from prunus.structure.pruning import CompressedModel, KeptIndices
from prunus.tasks.task import Task


@dataclass(frozen=True, eq=False)
class Context:
    """Built once by `pipeline.create_context`. Packages below `context` take values instead."""

    config: CompressionConfig
    model: nn.Module  # the original, in evaluation mode; never modified
    task: Task
    splits: DataSplits
    limits: CostLimits
    autocast: AutocastConfig  # the number format of calibration and training
    get_augmentation: Callable[[], Augmentation]  # cached; only training needs its passes
    time_budget: TimeBudget
    evaluator: Evaluator
    deployer: Deployer
    record: RunRecord
    teacher: nn.Module  # what is distilled from and compared with; by default `model` itself
    teacher_kept: KeptIndices  # the feature channels of `teacher` that `model` has
    # `splits.example` with the device and dtype of the deployer's models, which `model` may lack.
    deployed_example: Batch
    latency_predictor: LatencyPredictor | None = None  # replaces timings, for another machine
    shared_state: dict[type, Any] = field(default_factory=dict)  # reused by the points of a sweep

    @property
    def can_time_eager_model(self) -> bool:
        """Whether a candidate has the latency of its deployment without being converted."""
        is_converted = self.deployed_example is not self.splits.example
        return self.deployer.runtime.is_eager and not (is_converted or self.latency_predictor)

    @property
    def has_aligned_teacher(self) -> bool:
        """Whether equally named blocks of `model` and `teacher` correspond: none is renumbered."""
        lengths = {
            n: len(m) for n, m in self.teacher.named_modules() if isinstance(m, nn.ModuleList)
        }
        stacks = ((n, m) for n, m in self.model.named_modules() if isinstance(m, nn.ModuleList))
        return all(lengths.get(name) == len(stack) for name, stack in stacks)

    def compose_teacher_kept(self, compressed: CompressedModel) -> KeptIndices:
        """Return the indices that `compressed` keeps, with feature channels in `teacher`."""
        return CompressedModel(self.model, self.teacher_kept).compose_with(compressed).kept
