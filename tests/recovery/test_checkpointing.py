"""A model with activation checkpointing gives the same results as the model without it."""

import pytest
import torch
from pruning_helpers import analyze_inputs, make_random_selection
from torch import nn
from torch.utils.checkpoint import checkpoint

from prunus.calibration.collection import collect_statistics
from prunus.data.batch import Batch
from prunus.recovery.augment import Augmentation
from prunus.recovery.distill import Distillation
from prunus.recovery.forward import DataParallelForward
from prunus.recovery.refit import refit_model
from prunus.recovery.training import TrainingConfig, TrainingLimit, train_model
from prunus.structure.pruning import prune_model
from prunus.tasks.task import Task


class ResidualMlp(nn.Module):
    def __init__(self, use_reentrant):
        super().__init__()
        self.use_reentrant = use_reentrant
        self.block = nn.Sequential(
            nn.Linear(6, 24), nn.BatchNorm1d(24), nn.GELU(), nn.Linear(24, 6)
        )
        self.head = nn.Linear(6, 3)

    def forward(self, x):
        if self.use_reentrant is None:
            return self.head(x + self.block(x))
        return self.head(x + checkpoint(self.block, x, use_reentrant=self.use_reentrant))


def calibrate_refit_and_train(use_reentrant):
    torch.manual_seed(0)
    model = ResidualMlp(use_reentrant).eval()
    batches = [Batch((x,), size=32) for x in torch.randn(4, 32, 6)]
    structure = analyze_inputs(model, (torch.randn(2, 6),))
    statistics = collect_statistics(model, structure, batches, Task())
    selection = make_random_selection(structure)
    pruned = prune_model(model, structure, selection)
    refit_model(model, pruned.model, structure, selection, statistics, batches)
    distillation = Distillation(Task(), model, Augmentation(), DataParallelForward())
    config = TrainingConfig(
        lambda m, b: distillation.compute_training_loss(m, b, pruned.kept),
        batches,
        train_batch_norm=True,
    )
    assert train_model(pruned.model, config, TrainingLimit(3)) == 3
    return [stats.fisher for stats in statistics.layers.values()], pruned.model.state_dict()


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_checkpointing_does_not_change_statistics_or_weights(use_reentrant):
    actual, expected = map(calibrate_refit_and_train, (use_reentrant, None))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
