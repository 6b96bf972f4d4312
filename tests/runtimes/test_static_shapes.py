import pytest
import torch
from torch import nn

from prunus.data.batch import Batch
from prunus.quantization.plan import QuantizationPlan
from prunus.runtimes.comparison import compute_output_error
from prunus.runtimes.registry import get_runtime


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


def create_batch(sample_count, length):
    return Batch((torch.randn(sample_count, length, 16),), size=sample_count)


def export_static(model, runtime, batches=()):
    return get_runtime(runtime).export_model(
        model.eval(), create_batch(1, 6), batches, threads=1, static_shapes=True
    )


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_static_file_is_calibrated_and_scored_on_other_shapes(tmp_path, runtime):
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 8))
    exported = export_static(model, runtime, [create_batch(8, 9), create_batch(8, 4)])
    deployed = exported.apply_quantization(QuantizationPlan(("0", "2"), "static"))
    export = deployed.write_files(tmp_path)
    reopened = get_runtime(runtime).load_model(tmp_path, export, model, threads=1)
    assert reopened.session.input_shapes == {"input": [1, 6, 16]}
    assert exported.session.input_shapes == {"input": [1, 6, 16]}

    batch = create_batch(5, 6)
    expected = torch.cat([reopened(sample[None]) for sample in batch.args[0]])
    assert torch.equal(batch.call_model(deployed), expected)
    assert deployed.notes == [
        "The exported file rejects an input unless input.shape == (1, 6, 16)."
    ]

    # The model treats tokens independently, so shorter inputs have the same int8 outputs.
    shorter = deployed(batch.args[0][:, :4])
    torch.testing.assert_close(shorter, expected[:, :4], atol=1e-5, rtol=0)
    assert "dynamic axes" in deployed.notes[-1]
    assert 1e-4 < compute_output_error(deployed, model, batch) < 0.05


def test_static_shapes_follow_the_reference_and_keep_dependent_samples_together():
    class CenteredLinear(nn.Linear):
        def forward(self, x):
            return super().forward(x - 0.5 * x.mean(0))

    model = CenteredLinear(16, 4)
    reference = export_static(model, "onnxruntime")
    exported = get_runtime("onnxruntime").export_model(
        model, reference.source.example, (), threads=1, reference=reference
    )
    assert exported.session.input_shapes == {"x": [1, 6, 16]}
    assert compute_output_error(exported.float_model, model, create_batch(5, 6)) < 1e-5
