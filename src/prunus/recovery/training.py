"""The training loop that all methods share."""

import contextlib
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

import torch
from torch import Tensor, nn

from prunus.calibration.checkpointing import disable_checkpointing
from prunus.config.types import OptimizerFactory
from prunus.data.batch import Batch
from prunus.execution.journal import sync_clock
from prunus.execution.progress import create_progress_bar
from prunus.execution.seeding import use_seed
from prunus.recovery.checkpoints import Checkpointable, resume_and_checkpoint
from prunus.recovery.norms import MIN_BATCH_NORM_SAMPLES, enable_training_mode, find_batch_norms
from prunus.recovery.updates import Updater

DEFAULT_LEARNING_RATE = 0.005
_MAX_CONSECUTIVE_SKIPS = 20
_WARMUP_STEPS = 20


@dataclass(frozen=True)
class TrainingLimit:
    """Training ends after `steps` or `seconds`, whichever comes first."""

    steps: float = math.inf
    seconds: float = math.inf

    def scale_by(self, fraction: float) -> "TrainingLimit":
        """Return this limit multiplied by `fraction`."""
        steps = self.steps if math.isinf(self.steps) else round(self.steps * fraction)
        return TrainingLimit(steps, self.seconds * fraction)


@dataclass(frozen=True)
class TrainingConfig:
    """The loss, data and optimizer settings of a training run."""

    loss: Callable[[nn.Module, Batch], Tensor]
    batches: Sequence[Batch]
    optimizer: OptimizerFactory | None = None
    learning_rate: float = (
        DEFAULT_LEARNING_RATE  # Relative to the weight RMS; unused with `optimizer`.
    )
    masks: Mapping[str, Tensor] = field(default_factory=dict)  # False where a weight stays zero.
    frozen: frozenset[str] = frozenset()  # Names of parameters that are not trained.
    train_batch_norm: bool = False  # Whether BatchNorm uses batch statistics.
    muon: bool = False  # Whether narrow convolutions use Muon; unused with `optimizer`.
    seed: int = 0


@dataclass(frozen=True)
class TrainingStep:
    """The number of completed updates, and the fraction `progress` of the limit that is used."""

    update_count: int
    progress: float
    updater: Updater


def compute_warmup(step: TrainingStep) -> float:
    """Return the learning rate factor at `step`: a linear warmup, then 1."""
    return min(1.0, max((step.update_count + 1) / _WARMUP_STEPS, step.progress / 0.1))


def compute_linear_decay(step: TrainingStep) -> float:
    """Return the learning rate factor at `step`: a warmup, 1 until halfway, then linearly to 0."""
    return compute_warmup(step) * min(1.0, 2 * (1 - step.progress))


@contextlib.contextmanager
def enable_gradients(parameters: Sequence[Tensor]) -> Iterator[None]:
    """Let gradients reach `parameters`, even frozen ones and those in checkpointed modules."""
    frozen = [parameter.requires_grad_() for parameter in parameters if not parameter.requires_grad]
    try:
        with disable_checkpointing():
            yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)


def train_model(
    model: nn.Module,
    config: TrainingConfig,
    limit: TrainingLimit,
    *,
    schedule: Callable[[TrainingStep], float] = compute_linear_decay,
    after_step: Callable[[TrainingStep], bool | None] | None = None,
    checkpointables: Sequence[Checkpointable] = (),
) -> int:
    """Train `model` in place by `config` until `limit`, and return the number of updates.

    `schedule` returns the learning rate factor. `after_step` runs in eval mode without gradients;
    it may change the weights, and ends the run by returning True. The state of both belongs in
    `checkpointables`, so that a resumed run restores it. A batch with a non-finite loss or
    gradient is skipped, and many consecutive skips end the run. Dropout is disabled.
    """
    parameters = dict(model.eval().named_parameters())
    trainable = [
        parameter
        for name, parameter in parameters.items()
        if parameter.is_floating_point() and name not in config.frozen
    ]
    if not trainable or not config.batches or limit.steps < 1 or limit.seconds <= 0:
        return 0
    updater = Updater(trainable, config.optimizer, config.learning_rate, config.muon)
    masks = [(parameters[n], mask.to(parameters[n].dtype)) for n, mask in config.masks.items()]
    runner, state = _StepRunner(model, config, updater), _LoopState(start_time=sync_clock())
    bar = create_progress_bar(None, "Training", total=100)
    checkpoints = resume_and_checkpoint(model, updater, [state, *checkpointables])
    with bar, enable_gradients(trainable), use_seed(config.seed), checkpoints as save_checkpoint:
        batches = islice(_repeat_shuffled(config.batches, config.seed), state.batch_count, None)
        while not state.finished:
            factor = schedule(TrainingStep(state.update_count, state.progress, updater))
            updated = runner.run_step(next(batches), factor)
            state.record_batch(updated, limit)
            bar.update(int(100 * state.progress) - bar.n)
            step = TrainingStep(state.update_count, state.progress, updater)
            with torch.no_grad():
                for weight, mask in masks:
                    weight.mul_(mask)
                if updated and after_step and after_step(step):
                    state.finished = True
            save_checkpoint(state.finished)
    return state.update_count


@dataclass
class _LoopState:
    start_time: float
    batch_count: int = 0
    update_count: int = 0
    skip_count: int = 0
    progress: float = 0.0
    finished: bool = False
    checkpoint_attributes = ("batch_count", "update_count", "skip_count", "progress", "finished")

    def record_batch(self, updated: bool, limit: TrainingLimit) -> None:
        self.batch_count += 1
        self.update_count += updated
        self.skip_count = 0 if updated else self.skip_count + 1
        # Adding half a step makes the last step end as near the limit as possible.
        seconds = (sync_clock() - self.start_time) * (1 + 0.5 / self.batch_count)
        self.progress = min(1.0, max(self.update_count / limit.steps, seconds / limit.seconds))
        self.finished = self.progress >= 1 or self.skip_count >= _MAX_CONSECUTIVE_SKIPS


class _StepRunner:
    def __init__(self, model: nn.Module, config: TrainingConfig, updater: Updater) -> None:
        self._model, self._loss, self._updater = model, config.loss, updater
        self._norms = find_batch_norms(model) if config.train_batch_norm else []
        self._norm_buffers = [buffer for norm in self._norms for buffer in norm.buffers()]
        # cuDNN has no backward pass for a recurrent layer in eval mode.
        recurrent = (m for m in model.modules() if isinstance(m, nn.RNNBase))
        self._recurrent = [m for m in recurrent if next(m.parameters()).is_cuda]

    def run_step(self, batch: Batch, factor: float) -> bool:
        """Train on `batch` at `factor` times the learning rate; return False if it is skipped."""
        norms = self._norms if batch.size >= MIN_BATCH_NORM_SAMPLES else []
        saved_buffers = [buffer.clone() for buffer in self._norm_buffers]
        with torch.enable_grad(), enable_training_mode([*norms, *self._recurrent]):
            updated = self._updater.update_parameters(self._loss(self._model, batch), factor)
        if not updated:
            for buffer, saved in zip(self._norm_buffers, saved_buffers, strict=True):
                buffer.copy_(saved)
        return updated


def _repeat_shuffled(batches: Sequence[Batch], seed: int) -> Iterator[Batch]:
    generator = random.Random(seed)
    while True:
        yield from generator.sample(batches, len(batches))
