import pytest
import torch
import torch.nn.functional as F
from torch import nn

from prunus.data.batch import Batch
from prunus.runtimes.registry import get_runtime


class AttentionVariants(nn.Module):
    def forward(self, x, mask):
        attend, grouped = F.scaled_dot_product_attention, x[:, :2]
        repeated = torch.cat([x, x], dim=2)
        visible = torch.ones((), dtype=torch.bool).expand(x.shape[0], 1, x.shape[2], x.shape[2])
        return {
            "masked": attend(x, x, x, mask[:, None, None, :]),
            "biased": attend(x, x, x, mask[:, None, None, :].float(), scale=0.3),
            "causal": attend(x, repeated, repeated, is_causal=True),
            "grouped": attend(x, grouped, grouped, enable_gqa=True),
            "unmasked": attend(x, x, x, visible).sum(1),
            "three_axes": attend(x[:, 0], x[:, 1], x[:, 2]),
        }


def create_batch(sample_count, length):
    mask = torch.rand(sample_count, length) < 0.6
    mask[0] = False
    return Batch((torch.randn(sample_count, 4, length, 8), mask), size=sample_count)


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_exported_attention_equals_pytorch_without_redundant_nodes(runtime):
    torch.manual_seed(0)
    model, batch = AttentionVariants().eval(), create_batch(5, 11)
    exported = get_runtime(runtime).export_model(model, create_batch(2, 6), [batch], threads=1)
    inputs = dict(zip(("x", "mask"), batch.args, strict=True))
    expected = tuple(batch.call_model(model).values())
    assert not expected[0][0].any()
    tolerance = 1e-5 if runtime == "onnxruntime" else 0.05
    actual = exported.session.compute_outputs(inputs)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)
    op_types = [node.op_type for node in exported._graph.nodes]
    assert "IsNaN" not in op_types
    assert (op_types.count("Where"), op_types.count("ReduceMax")) == (2, 1)
