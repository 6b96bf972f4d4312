"""int8 quantization with ONNX Runtime and NNCF, each as its documentation recommends."""

from types import SimpleNamespace

import nncf
import openvino
import torch
from onnxruntime import quantization
from torch import nn

from benchmarks.scoring import compute_logits
from prunus.runtimes.graph import silence_dependencies


def build_feed(inputs):
    """Return `inputs` as NumPy arrays by input name."""
    named = inputs if isinstance(inputs, dict) else {"images": inputs}
    return {name: tensor.numpy() for name, tensor in named.items()}


class _Logits(nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *tensors):
        named = dict(zip(self.names, tensors, strict=True))
        return compute_logits(self.model, named.get("images", named))


def export_onnx(model, inputs, file):
    """Export `model` to `file` with dynamic batch and sequence axes. `inputs` has 2+ samples."""
    tensors = {name: torch.from_numpy(array) for name, array in build_feed(inputs).items()}
    dynamic = torch.export.Dim.AUTO
    axes = tuple(
        {0: dynamic, 1: dynamic} if t.ndim == 2 else {0: dynamic} for t in tensors.values()
    )
    torch.onnx.export(
        _Logits(model, list(tensors)).eval(),
        tuple(tensors.values()),
        file,
        input_names=list(tensors),
        dynamic_shapes=(axes,),
        external_data=False,
        verbose=False,
    )
    return file


def quantize_onnxruntime(source, feeds, is_transformer):
    """Return the path of `source` quantized per channel, dynamically if `is_transformer`."""
    file = source.with_suffix(".int8.onnx")
    options = {"per_channel": True, "reduce_range": not torch.cpu._is_vnni_supported()}
    if is_transformer:
        quantization.quantize_dynamic(source, file, op_types_to_quantize=["MatMul"], **options)
    else:
        stream = iter(feeds)
        reader = SimpleNamespace(get_next=lambda: next(stream, None))
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(source, file, reader, activation_type=unsigned, **options)
    return file


def quantize_openvino(source, feeds, is_transformer):
    """Return the path of `source` quantized by NNCF, calibrated on `feeds`."""
    file = source.with_suffix(".int8.xml")
    quantized = nncf.quantize(
        openvino.Core().read_model(source),
        nncf.Dataset(feeds),
        subset_size=len(feeds),
        model_type=nncf.ModelType.TRANSFORMER if is_transformer else None,
        advanced_parameters=nncf.AdvancedQuantizationParameters(batchwise_statistics=False),
    )
    openvino.save_model(quantized, file, compress_to_fp16=False)
    return file


def quantize_model(model, inputs, directory):
    """Return the int8 file of each tool for `model`, calibrated on the batches `inputs`."""
    directory.mkdir()
    feeds = list(map(build_feed, inputs))
    is_transformer = any(isinstance(module, nn.LayerNorm) for module in model.modules())
    with silence_dependencies():
        source = export_onnx(model, inputs[0], directory / "model.onnx")
        return {
            "ONNX Runtime int8": quantize_onnxruntime(source, feeds, is_transformer),
            "NNCF int8": quantize_openvino(source, feeds, is_transformer),
        }
