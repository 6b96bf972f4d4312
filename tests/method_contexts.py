"""Small trained models, and contexts built on them, for the tests of the methods."""

import copy
from functools import cache

import torch
from sklearn.datasets import load_digits
from torch import nn

from prunus.config.compression import CompressionConfig
from prunus.config.goals import Goals
from prunus.context.splits import DataSplits, SelectionSplit
from prunus.data.batch import Batch
from prunus.pipeline.context_factory import create_context
from prunus.pipeline.inputs import PreparedInputs
from prunus.tasks.infer import infer_task


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
        self.block = nn.Sequential(nn.Conv2d(8, 12, 3, padding=1), nn.ReLU(), nn.Conv2d(12, 8, 1))
        self.head = nn.Linear(8 * 16, 10)

    def forward(self, x):
        x = self.stem(x.view(-1, 1, 8, 8))
        return self.head(nn.functional.max_pool2d(x + self.block(x), 2).flatten(1))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = 4
        self.embed, self.head = nn.Linear(16, 16), nn.Linear(64, 10)
        self.q, self.k, self.v, self.out = (nn.Linear(16, 16) for _ in range(4))

    def forward(self, x):
        x = self.embed(x.view(-1, 4, 16))
        q, k, v = (
            f(x).view(len(x), 4, self.heads, 4).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        mixed = nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return self.head((x + self.out(mixed)).flatten(1))


def build_mlp():
    return nn.Sequential(
        nn.Linear(64, 40), nn.ReLU(), nn.Linear(40, 20), nn.ReLU(), nn.Linear(20, 10)
    )


@cache
def load_digit_batches():
    """Return the training batches, and one holdout batch that no model is trained on."""
    x, y = load_digits(return_X_y=True)
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    x, y = torch.tensor(x, dtype=torch.float32)[order] / 16, torch.tensor(y)[order]
    *train, holdout = [
        Batch((x[r],), {}, y[r], len(r)) for r in torch.arange(1580).split([64] * 20 + [300])
    ]
    return train, [holdout]


@cache
def get_trained_model(build):
    """Return the model of `build` trained on the digits, and its initial state dict."""
    torch.manual_seed(0)
    model = build()
    initial, optimizer = (
        copy.deepcopy(model.state_dict()),
        torch.optim.Adam(model.parameters(), 0.01),
    )
    for batch in load_digit_batches()[0] * 8:
        optimizer.zero_grad()
        nn.functional.cross_entropy(batch.call_model(model), batch.target).backward()
        optimizer.step()
    return model.eval().requires_grad_(False), initial


def build_context(model, train, holdout, *, task=None, loss=None, steps=100, **options):
    """Return a context for `model`. `options` are goals and fields of `CompressionConfig`."""
    goals = {name: options.pop(name) for name in list(options) if hasattr(Goals, name)}
    config = CompressionConfig(Goals(**goals), steps=steps, **options)
    task = infer_task(model, train, task=task, loss=loss)
    selection = SelectionSplit(holdout, task, "val") if "max_drop" in goals else None
    splits = DataSplits(train, holdout, train[0].slice_samples(0, 1), selection)
    return create_context(PreparedInputs(config, model.eval(), task, splits, holdout, "", task, ()))


def build_digits_context(build=build_mlp, *, labels=True, **options):
    """Return a context for the trained model of `build` on the digits."""
    parts = (
        load_digit_batches()
        if labels
        else ([Batch(b.args, size=b.size) for b in p] for p in load_digit_batches())
    )
    return build_context(get_trained_model(build)[0], *parts, task="classification", **options)


def get_kept_units(compressed, layer):
    """Return the kept output indices of `layer`, or None if it is unpruned."""
    return compressed.kept.get(f"{layer}.weight", {}).get(0)
