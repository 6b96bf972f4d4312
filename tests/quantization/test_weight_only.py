import copy
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from prunus.data.batch import Batch
from prunus.errors import PrunusError
from prunus.quantization.bit_allocation import allocate_formats
from prunus.quantization.compensation import quantize_sequentially
from prunus.quantization.groups import (
    INT8_FORMAT,
    WeightFormat,
    pack_levels,
    round_to_nearest,
    unpack_levels,
)
from prunus.quantization.int8 import dequantize_model
from prunus.quantization.packed import pack_layer
from prunus.quantization.sequential import iterate_layer_inputs
from prunus.quantization.weight_only import WeightOnlyQuantizer
from prunus.tasks.task import Task

INT4_FORMAT = WeightFormat(4, 32)


class ResidualBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up, self.norm = nn.Linear(96, 64), nn.Linear(64, 96), nn.LayerNorm(64)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


def create_residual_model():
    torch.manual_seed(0)
    return nn.Sequential(ResidualBlock(), ResidualBlock()).eval()


def create_correlated_batches(batch_count):
    mixing = torch.randn(64, 64) * torch.logspace(0, -2, 64)[:, None]
    return [Batch((torch.randn(256, 64) @ mixing,), size=256) for _ in range(batch_count)]


def create_packed_linear(input_count, output_count, weight_format):
    torch.manual_seed(0)
    layer = nn.Linear(input_count, output_count).eval()
    pack_layer(layer, weight_format, round_to_nearest(layer.weight.detach(), weight_format))
    return layer


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.sampled_from([4, 8]), st.integers(1, 5), st.integers(1, 70))
def test_unpacking_restores_every_level(bits, row_count, input_count):
    low, high = WeightFormat(bits).level_range
    levels = torch.randint(low, high + 1, (input_count, row_count), dtype=torch.int8).T
    assert torch.equal(unpack_levels(pack_levels(levels, bits), bits, input_count), levels)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.sampled_from([INT4_FORMAT, WeightFormat(4, 128), WeightFormat(4), INT8_FORMAT]),
    st.integers(1, 200),
    st.integers(1, 90),
    st.sampled_from([(), (1,), (2, 3), (40,)]),
)
def test_packed_layer_equals_its_dequantized_copy(weight_format, inputs, outputs, batch_shape):
    layer, x = (
        create_packed_linear(inputs, outputs, weight_format),
        torch.randn(*batch_shape, inputs),
    )
    torch.testing.assert_close(layer(x), dequantize_model(layer)(x), atol=0.02, rtol=0.01)


def test_packed_layer_follows_copies_casts_and_loaded_weights():
    layer, x = create_packed_linear(64, 32, INT4_FORMAT), torch.randn(2, 64)
    expected = layer(x)
    assert torch.equal(pickle.loads(pickle.dumps(layer))(x), expected)
    assert copy.deepcopy(layer).double().weight.dtype == torch.float64
    layer.load_state_dict(layer.state_dict() | {"weight_scale": -layer.weight_scale})
    torch.testing.assert_close(layer(x) - layer.bias, layer.bias - expected)


def test_layers_are_visited_in_execution_order_with_their_residual_streams():
    model, batches = create_residual_model(), create_correlated_batches(3)
    with torch.no_grad():
        layers = list(iterate_layer_inputs(model, ["1.down", "0.down", "0.up"], batches, 300))
    assert [name for name, _, _ in layers] == ["0.up", "0.down", "1.down"]
    assert [len(pairs) for _, _, pairs in layers] == [2, 2, 2]
    assert layers[0][2][0][1].stream is None
    assert torch.equal(layers[1][2][0][1].stream, batches[0].args[0])


def test_compensation_has_under_half_the_error_of_nearest_rounding_on_new_data():
    model, (*batches, test_batch) = create_residual_model(), create_correlated_batches(9)
    quantizer, state = WeightOnlyQuantizer(model), copy.deepcopy(model.state_dict())
    formats = dict.fromkeys(quantizer.options, INT4_FORMAT)
    nearest_error, error = (
        (test_batch.call_model(quantizer.build_model(formats, m)) - test_batch.call_model(model))
        .square()
        .sum()
        for m in ({}, quantize_sequentially(model, formats, batches, 1e9))
    )
    assert error < 0.5 * nearest_error
    torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)


def test_zero_weights_stay_zero():
    model = create_residual_model()
    model[1].down.weight.data[:, ::2] = 0
    model[1].down.weight.data[0] = 0
    quantizer = WeightOnlyQuantizer(model)
    formats = dict.fromkeys(quantizer.options, INT4_FORMAT)
    matrices = quantize_sequentially(model, formats, create_correlated_batches(1), 1e9)
    weight = quantizer.build_model(formats, matrices)[1].down.weight
    assert not weight[:, ::2].any() and not weight[0].any() and weight[1:, 1::2].any()


def test_non_finite_input_names_the_layer():
    batches = [Batch((torch.full((4, 64), torch.nan),), size=4)]
    with pytest.raises(PrunusError, match=r"0\.up has NaN"):
        quantize_sequentially(create_residual_model(), {"0.up": INT4_FORMAT}, batches, 1e9)


def test_the_sensitive_layer_gets_the_extra_bits():
    class ScaledSum(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(4))

        def forward(self, x):
            return sum(layer(x) * s for layer, s in zip(self.layers, (1, 1, 9, 1), strict=True))

    torch.manual_seed(0)
    quantizer = WeightOnlyQuantizer(ScaledSum())
    errors = quantizer.measure_errors([Batch((torch.randn(16, 64),), size=16)], Task())
    assert [each.bits for each in quantizer.select_formats(5.5, errors).values()] == [4, 4, 8, 4]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.floats(0, 100), min_size=1, max_size=6), st.floats(4.25, 9))
def test_allocation_stays_within_its_byte_limit(sensitivities, bits):
    options = {WeightFormat(4, 64): 1.2, INT4_FORMAT: 1.0, INT8_FORMAT: 0.01}
    errors = {str(i): {f: s * e for f, e in options.items()} for i, s in enumerate(sensitivities)}
    max_bytes = bits * len(errors) * 8 * 128 / 8
    formats = allocate_formats(errors, dict.fromkeys(errors, (8, 128)), max_bytes)
    assert sum(each.count_bytes((8, 128)) for each in formats.values()) <= max_bytes
