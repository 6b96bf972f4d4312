import pytest
import torch
from torch import nn

from prunus.data.batch import Batch
from prunus.quantization.plan import QuantizationPlan
from prunus.runtimes import graph_quantizer
from prunus.runtimes.comparison import compute_output_error
from prunus.runtimes.registry import get_runtime


class UnevenChannelModel(nn.Module):
    """Each activation has a channel that is 100 times the others, with weights to match."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(4, 16, 3, padding=1)
        self.grouped = nn.Conv2d(16, 16, 3, padding=2, dilation=2, groups=2)
        self.strided = nn.Conv2d(16, 16, (3, 2), stride=2)
        self.norm, self.first, self.second = nn.LayerNorm(16), nn.Linear(16, 32), nn.Linear(32, 16)
        for layer in (self.stem, self.grouped, self.norm, self.first):
            layer.weight.data[0] *= 100
            layer.bias.data[0] = 100
        self.grouped.weight.data[:8, 0] /= 100
        for layer in (self.strided, self.first, self.second):
            layer.weight.data[:, 0] /= 100

    def forward(self, images):
        x = nn.functional.max_pool2d(self.stem(images).relu(), 2)
        x = (x + self.grouped(x)).relu()
        features = self.strided(x)
        tokens = self.second(self.first(self.norm(features.flatten(2).mT)).relu())
        return tokens, features, x.mean((2, 3))


def make_images(sample_count):
    return Batch((torch.randn(sample_count, 4, 12, 12),), size=sample_count)


@pytest.fixture(scope="module", params=["onnxruntime", "openvino"])
def exported(request):
    torch.manual_seed(0)
    model, runtime = UnevenChannelModel().eval(), get_runtime(request.param)
    return runtime.export_model(model, make_images(1), [make_images(64)], threads=1)


@pytest.mark.parametrize("float_layer", [None, "stem", "grouped", "strided", "first"])
def test_outlier_channels_are_accurate_in_any_subset_of_layers(exported, float_layer):
    torch.manual_seed(1)
    layers = [name for name in exported.quantizable_layers if name != float_layer]
    for scheme in exported.schemes:
        deployed = exported.apply_quantization(QuantizationPlan(tuple(layers), scheme))
        assert deployed.int8_layers == layers
        assert 0 < compute_output_error(deployed, exported.source.model, make_images(8)) < 0.05


def test_graph_is_calibrated_once_and_a_trial_reads_one_batch(exported, monkeypatch):
    feed_counts, calibrate_graph = [], graph_quantizer.calibrate_graph

    def count_feeds(model, layers, feeds, *args, **options):
        feed_counts.append(len(feeds))
        return calibrate_graph(model, layers, feeds, *args, **options)

    layers = tuple(exported.quantizable_layers)
    final = exported.apply_quantization(QuantizationPlan(layers, "static"))
    monkeypatch.setattr(graph_quantizer, "calibrate_graph", count_feeds)
    exported.apply_quantization(QuantizationPlan(layers[1:], "static"))
    trial = exported.apply_quantization(QuantizationPlan(layers, "static", is_trial=True))
    assert feed_counts == [1]
    assert trial.size_bytes == pytest.approx(final.size_bytes, rel=0.05)
