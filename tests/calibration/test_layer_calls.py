from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from prunus.calibration.layer_calls import LayerCall


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(1, 3), st.integers(1, 4), st.integers(1, 2), st.integers(1, 2), st.data())
@pytest.mark.filterwarnings("ignore:Using padding")
def test_patch_rows_times_weight_equal_convolution(rank, kernel, stride, dilation, data):
    torch.manual_seed(0)
    padding = data.draw(st.sampled_from([0, 2, "valid", *(["same"] if stride == 1 else [])]))
    x, weight = torch.randn(2, 3, *[8] * rank), torch.randn(5, 3, *[kernel] * rank)
    args = (x, weight, None, stride, padding, dilation)
    call = LayerCall(SimpleNamespace(kind="conv", is_transposed=False), args, {})
    expected = call.flatten_to_rows(getattr(torch, f"conv{rank}d")(*args))
    rows = call.gather_input_rows(torch.arange(len(expected)))
    torch.testing.assert_close(rows @ call.weight.flatten(1).T, expected, atol=1e-4, rtol=1e-4)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(1, 3), st.integers(1, 4), st.integers(1, 3), st.integers(1, 2), st.data())
def test_patch_rows_times_weight_equal_transposed_convolution(rank, kernel, stride, dilation, data):
    torch.manual_seed(0)
    padding, output_padding = data.draw(st.integers(0, 2)), data.draw(st.integers(0, stride - 1))
    x, weight = torch.randn(2, 3, *[5] * rank), torch.randn(3, 4, *[kernel] * rank)
    args = (x, weight, None, stride, padding, output_padding, 1, dilation)
    call = LayerCall(SimpleNamespace(kind="conv", is_transposed=True), args, {})
    expected = call.flatten_to_rows(getattr(torch, f"conv_transpose{rank}d")(*args))
    rows = call.gather_input_rows(torch.arange(len(expected)))
    torch.testing.assert_close(rows @ call.weight.flatten(1).T, expected, atol=1e-4, rtol=1e-4)
