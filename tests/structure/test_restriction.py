import numpy as np
import pytest
import torch
from torch import nn

from prunus.data.batch import Batch
from prunus.structure.analysis import analyze_model, prune_and_validate
from prunus.structure.edits import get_edits
from prunus.structure.groups import Selection
from prunus.structure.restriction import restrict_structure


class ConvolutionModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Conv1d(6, 16, 3, padding=1), nn.Conv1d(6, 12, 1)
        self.depthwise, self.norm = nn.Conv1d(28, 28, 3, groups=28), nn.BatchNorm1d(28)
        self.head = nn.Linear(28 * 6, 3)

    def forward(self, x):
        x = torch.cat([self.left(x), self.right(x)], 1).relu()
        return self.head(self.norm(self.depthwise(x)).flatten(1))


class SequenceModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.head_count = 9
        self.lstm, self.norm = nn.LSTM(8, 12, batch_first=True), nn.LayerNorm(12)
        self.qkv, self.out = nn.Linear(12, 3 * 9 * 2), nn.Linear(18, 3)

    def forward(self, x):
        x = self.qkv(self.norm(self.lstm(x)[0]))
        q, k, v = x.view(len(x), 6, 3, self.head_count, 2).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v)
        return self.out(mixed.transpose(1, 2).flatten(2))


def describe_groups(structure):
    return [
        [(m.tensor, m.axis, m.role, m.positions.tolist()) for m in group.members]
        for group in structure.groups
    ]


@pytest.mark.parametrize("build_model", [ConvolutionModel, SequenceModel])
def test_restricted_structure_equals_a_new_analysis(build_model):
    torch.manual_seed(0)
    generator, batch = np.random.default_rng(0), Batch((torch.randn(2, 6, 8),), size=2)
    model = build_model().eval()
    structure = analyze_model(model, [batch], batch)
    assert len(structure.groups) == 2
    for _ in range(3):
        selection = Selection(
            tuple(np.sort(generator.permutation(n)[2:]) for n in structure.units.sizes)
        )
        pruned, _, errors = prune_and_validate(model, structure, selection)
        expected, _, _ = prune_and_validate(model, analyze_model(model, [batch], batch), selection)
        assert not errors
        assert get_edits(pruned.model) == get_edits(expected.model)
        model = pruned.model
        structure = restrict_structure(structure, selection, model)
        analyzed = analyze_model(model, [batch], batch)
        assert describe_groups(structure) == describe_groups(analyzed)
        assert structure.compute_module_macs() == analyzed.compute_module_macs()
