"""Small edited models and results, for the tests of saving and reporting."""

import torch
from torch import nn

from prunus.pipeline.result import Result
from prunus.quantization.int8 import quantize_modules
from prunus.report.schema import GoalResult, ModelMeasurements, Report, ScoreDetails
from prunus.structure.edits import DropSpec, Edits, apply_edits


class Tagger(nn.Module):
    def __init__(self, hidden=32):
        super().__init__()
        self.embed = nn.Embedding(10, 8)
        self.up = nn.Linear(8, hidden)
        self.register_buffer("gain", torch.rand(hidden), persistent=False)
        self.down = nn.Linear(hidden, 8, bias=False)
        self.block = nn.Linear(8, 8)
        self.mix = nn.Linear(8, 8)
        self.head = nn.Linear(8, 10, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        x = self.down(self.up(self.embed(ids)).relu() * self.gain)
        return self.head(self.mix(x + self.block(x)))


TOKEN_IDS = torch.arange(10).reshape(2, 5)


def build_edited_tagger():
    """Return a model with every kind of edit."""
    torch.manual_seed(0)
    model = Tagger().eval()
    shapes = {
        "up.weight": ((32, 8), (24, 8)),
        "up.bias": ((32,), (24,)),
        "gain": ((32,), (24,)),
        "down.weight": ((8, 32), (8, 24)),
    }
    sizes = {"up.out_features": (32, 24), "down.in_features": (32, 24)}
    values = {name: torch.randn(shape) for name, (_, shape) in shapes.items()}
    values["up.weight"] *= torch.rand(24, 8) < 0.2
    apply_edits(model, Edits(shapes, sizes, {"down": 8}, {"block": DropSpec("zeros")}), values)
    nn.init.normal_(model.down.bias)
    return quantize_modules(model, ["mix"])


def build_sample_report(**overrides):
    """Return a report that meets its goal, with the fields in `overrides` replaced."""
    fields = {
        "model": "Tagger",
        "before": ModelMeasurements(91.0, 8.0, 2_000_000, 40_000, 160_000),
        "after": ModelMeasurements(90.5, 4.0, 1_000_000, 20_000, 80_000),
        "scoring": ScoreDetails("accuracy", True, -1.25, 0.25, 872),
        "goals": [GoalResult("macs", "at most 50%", "50.0%", True)],
    }
    return Report(**fields | overrides)


def save_result(model, path, overwrite=False, **fields):
    """Save `model` as a `Result` with the given `fields` in `path`, and return `path`."""
    Result(model, {}, build_sample_report(), **fields).save(path, overwrite)
    return path
