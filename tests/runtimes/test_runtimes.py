import logging
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from results import save_result
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torchvision.ops import FrozenBatchNorm2d

import prunus
from prunus.data.batch import Batch
from prunus.quantization.int8 import quantize_modules
from prunus.quantization.plan import QuantizationPlan
from prunus.quantization.sensitivity import rank_layer_subsets
from prunus.runtimes.comparison import compute_output_error, compute_relative_error
from prunus.runtimes.graph import silence_dependencies
from prunus.runtimes.int8_savings import measure_int8_savings
from prunus.runtimes.mixed_precision import AccuracyCheck, select_precision
from prunus.runtimes.registry import get_runtime, load_deployed_model
from prunus.tasks.task import Task

FILE_RUNTIMES = ["onnxruntime", "openvino"]


@pytest.fixture(autouse=True)
def set_seed_and_integer_kernel(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr("prunus.quantization.int8._HAS_INTEGER_KERNEL", True)


class OutlierModel(nn.Module):
    """The input of `sensitive` has a large offset that cancels, so rounding loses the signal."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.ReLU())
        self.sensitive = nn.Linear(32, 128, bias=False)
        self.head = nn.Linear(128, 64, bias=False)
        self.register_buffer("outlier", torch.full((32,), 30.0))
        self.sensitive.weight.data -= self.sensitive.weight.data.mean(1, keepdim=True)

    def forward(self, images):
        return self.head(self.sensitive(self.body(images).mean((2, 3)) + self.outlier).relu())


def make_batch(tensor):
    return Batch((tensor,), size=len(tensor))


def make_images(sample_count):
    return make_batch(torch.rand(sample_count, 3, 8, 8))


def make_tokens(sample_count, length):
    mask = torch.ones(sample_count, length, dtype=torch.long)
    mask[1:, length // 2 :] = 0
    ids = torch.randint(20, (sample_count, length))
    return Batch((), {"input_ids": ids, "attention_mask": mask}, size=sample_count)


def export_model(model, example, batches=(), runtime="torch"):
    return get_runtime(runtime).export_model(model.eval(), example, batches, threads=1)


def deploy_model(exported, precision="int8", accuracy=None, **options):
    accuracy = accuracy or AccuracyCheck()
    return select_precision(exported, Task(), accuracy, precision=precision, **options)


def open_saved_file(deployed, directory):
    """Save `deployed`, and return a function that runs its file as the report's usage lines do."""
    directory.mkdir()
    deployed.write_files(directory)
    namespace = {}
    exec("\n".join(get_runtime(deployed.runtime).format_usage(str(directory))), namespace)
    if "session" in namespace:
        return lambda **feed: torch.from_numpy(namespace["session"].run(None, feed)[0])
    return lambda **feed: torch.from_numpy(namespace["compiled"](feed)[0])


@pytest.mark.parametrize("runtime", ["torch", *FILE_RUNTIMES])
def test_int8_excludes_the_sensitive_layer_and_reloads(tmp_path, runtime, capfd):
    model, batch = OutlierModel(), make_images(5)
    deployed = deploy_model(export_model(model, make_images(1), [make_images(32)], runtime))
    assert capfd.readouterr().out == ""
    assert "sensitive" not in deployed.int8_layers
    assert {"body.2", "head"} <= set(deployed.int8_layers)
    assert deployed.notes[0].endswith("to int8: sensitive.")
    assert 0 < compute_output_error(deployed, model, batch) < 0.05
    assert deployed.size_bytes < 0.75 * deployed.float_model.size_bytes
    assert type(model.head) is nn.Linear
    directory = save_result(model, tmp_path / "out", deployed=deployed)
    reopened = load_deployed_model(directory, prunus.load(directory, OutlierModel()))
    assert torch.equal(batch.call_model(reopened), batch.call_model(deployed))
    assert (reopened.precision, reopened.size_bytes) == ("int8", deployed.size_bytes)


@pytest.mark.parametrize("runtime", FILE_RUNTIMES)
def test_saved_transformer_computes_what_was_measured(tmp_path, runtime):
    sizes = {"vocab_size": 20, "dim": 32, "n_layers": 1, "n_heads": 2, "hidden_dim": 64}
    config = transformers.DistilBertConfig(**sizes, initializer_range=0.2)
    model = transformers.DistilBertForSequenceClassification(config)
    exported = export_model(model, make_tokens(1, 6), [make_tokens(4, 8)], runtime)
    assert exported.session.input_shapes == {"input_ids": [None] * 2, "attention_mask": [None] * 2}
    ffn = "distilbert.transformer.layer.0.ffn"
    deployed = deploy_model(exported, int8_modules=[ffn], deadline=0)
    assert sorted(deployed.int8_layers) == [f"{ffn}.lin1", f"{ffn}.lin2"]
    batch = make_tokens(3, 17)
    assert compute_output_error(exported.float_model, model, batch) < 2e-3
    for each in (exported.float_model, deployed):
        run_file = open_saved_file(each, tmp_path / each.precision)
        logits = run_file(**{name: tensor.numpy() for name, tensor in batch.kwargs.items()})
        assert compute_relative_error(logits, batch.call_model(each).logits) < 1e-5
    for file in tmp_path.glob("*/*"):
        for module in (torch, prunus):
            assert str(Path(module.__file__).parents[1]).encode() not in file.read_bytes()


class SequenceModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(2000, 128)
        self.offset = nn.Parameter(torch.zeros(8, 128))
        self.lstm = nn.LSTM(128, 64, batch_first=True, bidirectional=True)
        self.attention = nn.MultiheadAttention(128, 4, batch_first=True)
        self.normalized = weight_norm(nn.Linear(128, 128))
        self.head = nn.Linear(128, 2000, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, ids):
        x = self.embedding(ids) + self.offset
        x = x + self.lstm(x)[0]
        return self.head(self.normalized(x + self.attention(x, x, x)[0]))


@pytest.mark.parametrize("runtime", FILE_RUNTIMES)
def test_tied_parametrized_and_recurrent_weights_are_stored_once_in_int8(runtime):
    model, batch = SequenceModel(), make_batch(torch.randint(2000, (8, 8)))
    exported = export_model(model, batch, runtime=runtime)
    float_bytes = 4 * sum(parameter.numel() for parameter in model.parameters())
    assert exported.float_model.size_bytes < 1.1 * float_bytes
    assert exported.unsupported_weights == ["offset"]
    layers = ["embedding", "lstm", "attention", "normalized", "head"]
    for scheme in exported.schemes:
        deployed = exported.apply_quantization(QuantizationPlan(tuple(layers), scheme))
        assert deployed.int8_layers == layers
        assert deployed.size_bytes < 0.35 * float_bytes
        assert 0 < compute_output_error(deployed, model, batch) < 0.05
    untied = exported.apply_quantization(QuantizationPlan(("lstm", "head"), scheme))
    assert untied.int8_layers == ["lstm"]


def test_openvino_compiles_an_int8_gru_after_a_calibrated_layer():
    model = nn.Sequential(nn.Linear(16, 16), nn.GRU(16, 16, batch_first=True))
    batch = make_batch(torch.randn(4, 5, 16))
    exported = export_model(model, batch, runtime="openvino")
    deployed = exported.apply_quantization(QuantizationPlan(("0", "1"), "static"))
    assert deployed.int8_layers == ["0", "1"]
    assert compute_output_error(deployed, model, batch) < 0.05


def test_notes_name_the_weights_that_stay_in_float():
    exported = export_model(SequenceModel(), make_batch(torch.randint(2000, (2, 8))))
    assert deploy_model(exported).notes[-1].endswith("cannot quantize them: offset.")


class BranchingModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        if x.shape[0] > 16:
            x = x - x.mean(0)
        if x.shape[1] % 4 == 0 or x.shape[1] == 1:
            x = 2 * x
        if x.shape[1] > 9:  # both branches compute the same values
            x = x.clone()
        return self.layer(x)


@pytest.mark.parametrize("runtime", FILE_RUNTIMES)
def test_file_rejects_exactly_the_shapes_that_take_another_branch(tmp_path, runtime):
    model = BranchingModel()
    exported = export_model(model, make_batch(torch.randn(1, 6, 4)), runtime=runtime)
    deployed = exported.apply_quantization(QuantizationPlan(("layer",), exported.schemes[0]))
    assert "batch <= 16" in deployed.notes[0]
    # A rejected input must not return the previous call's outputs.
    assert [exported.session.accepts_inputs({"x": torch.ones(n, 6, 4)}) for n in (2, 17)] == [1, 0]
    for each, tolerance in ((exported.float_model, 5e-3), (deployed, 0.5)):
        run_file = open_saved_file(each, tmp_path / each.precision)
        for shape in [(17, 6, 4), (2, 8, 4), (2, 1, 4)]:
            with pytest.raises(Exception, match="unsupported_input_shape"):
                run_file(x=np.ones(shape, np.float32))
        for x in (torch.randn(1, 3, 4), torch.randn(16, 13, 4)):
            assert compute_relative_error(run_file(x=x.numpy()), model(x)) < tolerance
    assert (
        compute_output_error(exported.float_model, model, make_batch(torch.rand(32, 6, 4))) < 1e-5
    )
    assert "scored in PyTorch" in exported.float_model.notes[-1]


def test_file_with_a_fixed_batch_size_scores_larger_batches_by_sample():
    class FixedBatchModel(nn.Linear):
        def forward(self, x):
            return super().forward(x.reshape(len(x), -1))

    model, batch = FixedBatchModel(16, 4), make_batch(torch.randn(6, 4, 4))
    exported = export_model(model, batch.slice_samples(0, 1), runtime="onnxruntime")
    deployed = exported.apply_quantization(QuantizationPlan(("",), "static"))
    expected = torch.cat([deployed(sample[None]) for sample in batch.args[0]])
    assert torch.equal(batch.call_model(deployed), expected)
    assert len(deployed.notes) == 1 and "== 1" in deployed.notes[0]


def test_layer_keeps_its_name_when_a_norm_is_folded_into_it():
    convolution = weight_norm(nn.Conv2d(8, 8, 3, bias=False))
    layers = [convolution, nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten()]
    model = nn.Sequential(*layers, nn.Linear(32, 16), nn.BatchNorm1d(16))
    exported = export_model(model, make_batch(torch.rand(8, 8, 4, 4)), runtime="onnxruntime")
    assert exported.quantizable_layers == ["0", "4"]


def test_sensitivity_ranks_the_layer_with_an_outlier_first():
    layers = ["body.0", "body.2", "sensitive", "head"]
    model, batch = OutlierModel().eval(), make_images(4)
    subset, fraction = rank_layer_subsets(model, layers, batch, Task(), {})[0]
    assert sorted(subset) == ["body.0", "body.2", "head"]
    macs = dict(zip(layers, [36 * 27 * 32, 16 * 288 * 32, 32 * 128, 128 * 64], strict=True))
    assert fraction == pytest.approx(1 - macs["sensitive"] / sum(macs.values()))


@pytest.mark.parametrize(("savings", "expected"), [((1.0, 1e6), "2"), ((1e6, 1.0), "0")])
def test_layer_that_saves_more_time_stays_in_int8(monkeypatch, savings, expected):
    monkeypatch.setattr("prunus.quantization.sensitivity._SENSITIVITY_REDUCTION", 1.0)
    model = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32), nn.Linear(32, 32))
    layers, batch = ["0", "2", "3"], make_batch(torch.randn(8, 32))
    savings = dict(zip(layers, (*savings, 1e3), strict=True))
    assert rank_layer_subsets(model, layers, batch, Task(), savings)[-1][0] == [expected]


def test_savings_are_the_differences_of_probe_latencies(monkeypatch):
    def measure_layer(table, geometry, widths):
        int8_ms = 2.0 if geometry.kernel else 50.0
        return [int8_ms if table.bench.is_int8 else float(widths[0][0])]

    monkeypatch.setattr("prunus.runtimes.latency_table.LatencyTable.measure_layer", measure_layer)
    exported = export_model(OutlierModel(), make_images(1))
    savings = measure_int8_savings(exported, exported.quantizable_layers)
    assert savings == pytest.approx({"body.0": 1, "body.2": 30, "sensitive": 3.2, "head": 78})


@pytest.mark.parametrize("runtime", FILE_RUNTIMES)
def test_frozen_norm_is_folded_before_int8(runtime):
    convolution, norm = nn.Conv2d(8, 16, 3, bias=False), FrozenBatchNorm2d(16)
    # Channels with such different scales cannot share one activation range.
    scales = torch.logspace(-2, 2, 16)
    convolution.weight.data *= scales.view(-1, 1, 1, 1)
    norm.running_var, norm.bias = scales.square() / 9, torch.rand(16)
    model = nn.Sequential(convolution, norm, nn.ReLU(), nn.Conv2d(16, 16, 3))
    batch = make_batch(torch.rand(16, 8, 8, 8))
    deployed = deploy_model(export_model(model, batch, runtime=runtime))
    assert compute_output_error(deployed.float_model, model, batch) < 1e-5
    assert deployed.int8_layers == ["0", "3"]
    assert compute_output_error(deployed, model, batch) < 0.05


@pytest.mark.parametrize(("max_error", "precision"), [(0.05, "int8"), (0.0, "original")])
def test_required_accuracy_overrides_int8(max_error, precision):
    model, batch = OutlierModel(), make_images(8)
    accuracy = AccuracyCheck(lambda m: compute_output_error(m, model, batch) <= max_error, True)
    deployed = deploy_model(export_model(model, batch), accuracy=accuracy)
    assert deployed.precision == precision
    assert compute_output_error(deployed, model, batch) <= max_error


@pytest.mark.parametrize(("index", "precision"), [(0, "original"), (-1, "int8")])
def test_auto_selects_int8_only_if_it_is_faster(monkeypatch, index, precision):
    target = "prunus.runtimes.mixed_precision.find_fastest"
    monkeypatch.setattr(target, lambda candidates, *_: index % len(candidates))
    assert deploy_model(export_model(OutlierModel(), make_images(4)), "auto").precision == precision


def test_layers_that_are_already_int8_stay_int8():
    exported = export_model(quantize_modules(OutlierModel(), ["body"]), make_images(1))
    assert deploy_model(exported, "original").int8_layers == ["body.0", "body.2"]


def test_unknown_runtime_is_rejected():
    with pytest.raises(prunus.PrunusError, match="onnxruntime"):
        get_runtime("onnx")


def test_only_the_loggers_of_dependencies_are_silenced(caplog):
    with silence_dependencies():
        for name in ("onnxscript.optimizer", "application"):
            logging.getLogger(name).error("during")
    logging.getLogger("onnxscript.optimizer").error("after")
    records = [(record.name, record.message) for record in caplog.records]
    assert records == [("application", "during"), ("onnxscript.optimizer", "after")]
