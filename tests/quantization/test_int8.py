import pickle

import pytest
import torch
from results import save_result
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import prunus
from prunus.measure.size import compute_weight_bytes
from prunus.quantization import int8
from prunus.quantization.int8 import (
    dequantize_model,
    find_quantizable_layers,
    find_quantized_layers,
    quantize_modules,
)
from prunus.runtimes.comparison import compute_relative_error
from prunus.structure.edits import copy_model


class SequenceModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(100, 64)
        self.lstm = nn.LSTM(64, 64, batch_first=True)
        self.attention = nn.MultiheadAttention(64, 4, batch_first=True)
        self.normalized = weight_norm(nn.Linear(64, 64))
        self.head = nn.Linear(64, 100, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, ids):
        x = self.embedding(ids)
        x = x + self.lstm(x)[0]
        return self.head(self.normalized(x + self.attention(x, x, x)[0]))


@torch.no_grad()
def test_every_kind_of_layer_is_stored_in_int8_and_reloads(tmp_path):
    torch.manual_seed(0)
    model, ids = SequenceModel().eval(), torch.randint(100, (3, 7))
    expected = model(ids)
    quantized = quantize_modules(copy_model(model))
    names = ["embedding", "lstm", "attention", "attention.out_proj", "normalized", "head"]
    assert find_quantized_layers(quantized) == names
    assert quantized.head.weight_int8 is quantized.embedding.weight_int8
    assert compute_weight_bytes(quantized) < 0.35 * compute_weight_bytes(model)
    assert 0 < compute_relative_error(quantized(ids), expected) < 0.03
    assert torch.equal(model(ids), expected)

    loaded = prunus.load(save_result(quantized, tmp_path / "out"), SequenceModel())
    assert loaded.head.weight_int8 is loaded.embedding.weight_int8
    assert torch.equal(loaded(ids), quantized(ids))

    restored = dequantize_model(quantized)
    assert restored.state_dict().keys() == model.state_dict().keys()
    assert restored.head.weight is restored.embedding.weight
    assert compute_relative_error(restored(ids), expected) < 0.03


def test_int8_recurrent_layer_can_be_pickled():
    layer, inputs = quantize_modules(nn.GRU(4, 4).eval()), torch.ones(3, 4)
    assert torch.equal(pickle.loads(pickle.dumps(layer))(inputs)[0], layer(inputs)[0])


def test_tied_layers_are_quantized_together_or_not_at_all():
    assert find_quantizable_layers(SequenceModel(), ["head", "lstm"]) == ["lstm"]
    assert find_quantizable_layers(SequenceModel(), ["head", "embedding"]) == ["embedding", "head"]


@pytest.mark.parametrize("sample_count", [1, 5])
@pytest.mark.parametrize("shape", [(1, 16), (16, 1), (2, 2), (64, 16)])
def test_integer_product_matches_dequantized_weight(monkeypatch, shape, sample_count):
    torch.manual_seed(0)
    layer = quantize_modules(nn.Linear(*shape).eval())
    inputs = torch.randn(shape[0], sample_count).T.requires_grad_()
    results = []
    for has_kernel in (True, False):
        monkeypatch.setattr("prunus.quantization.int8._HAS_INTEGER_KERNEL", has_kernel)
        results.append((layer(inputs), *torch.autograd.grad(layer(inputs).sum(), inputs)))
    torch.testing.assert_close(*results, atol=0.02, rtol=0)


@torch.no_grad()
def test_large_weight_is_multiplied_in_blocks_without_an_integer_kernel(monkeypatch):
    monkeypatch.setattr(int8, "_HAS_INTEGER_KERNEL", False)
    layer, x = quantize_modules(nn.Linear(512, 8200).eval()), torch.randn(2, 3, 512)
    torch.testing.assert_close(layer(x), dequantize_model(layer)(x))
