"""Eager PyTorch as a runtime."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from prunus.data.batch import Batch
from prunus.quantization.int8 import (
    dequantize_model,
    find_float_weights,
    find_quantizable_layers,
    find_quantized_layers,
    quantize_modules,
)
from prunus.quantization.plan import QuantizationPlan
from prunus.runtimes.deployed import DeployedModel
from prunus.runtimes.interface import (
    MAX_CALIBRATION_SAMPLES,
    MIN_REPORTED_WEIGHT_SIZE,
    ExportedModel,
    ExportSource,
    LayerSpec,
    Probe,
    select_calibration_batches,
)
from prunus.serialization.manifest import Export
from prunus.structure.edits import copy_model

_POINTWISE_REPEAT_COUNT = 16


class TorchModel:
    """The `ExportedModel` of eager PyTorch."""

    schemes: tuple[str, ...] = ("dynamic",)

    def __init__(self, source: ExportSource) -> None:
        self.source = source
        self.float_model = DeployedModel(dequantize_model(source.model))
        model = self.float_model.model
        self.quantizable_layers = find_quantizable_layers(model)
        weights = {
            owner.get_parameter(name)
            for layer in self.quantizable_layers
            for owner, name in find_float_weights(model.get_submodule(layer))
        }
        self.unsupported_weights = [
            name
            for name, tensor in model.named_parameters()
            if tensor not in weights and tensor.numel() >= MIN_REPORTED_WEIGHT_SIZE
            if tensor.numel() > max(tensor.shape)
        ]

    def apply_quantization(self, plan: QuantizationPlan) -> DeployedModel:
        if plan.packed:
            model = plan.packed.packed_model
        else:
            model = quantize_modules(copy_model(self.float_model.model), plan.layers)
        deployed = DeployedModel(model, layers=find_quantized_layers(model))
        deployed.plan = plan
        return deployed


class TorchRuntime:
    """The `Runtime` that calls the model directly. Its only file is model.safetensors."""

    name = "torch"
    is_eager = True

    def check_available(self) -> None:
        """PyTorch is a required dependency."""

    def export_model(
        self,
        model: nn.Module,
        example: Batch,
        batches: Sequence[Batch],
        threads: int | None,
        *,
        sample_count: int = MAX_CALIBRATION_SAMPLES,
        reference: ExportedModel | None = None,
        static_shapes: bool = False,
        traces: dict[int, Any] | None = None,
    ) -> ExportedModel:
        calibration_batches = select_calibration_batches(batches, sample_count) or [example]
        return TorchModel(ExportSource(model, example, calibration_batches, threads))

    def load_model(
        self, directory: Path, export: Export | None, model: nn.Module, threads: int | None
    ) -> DeployedModel:
        return DeployedModel(model, layers=find_quantized_layers(model))

    def build_probe(self, spec: LayerSpec) -> Probe:
        inputs = torch.ones(spec.input_shape, device=spec.device, dtype=spec.dtype)
        if spec.output_count is None:
            chain = nn.Sequential(*(nn.ReLU() for _ in range(_POINTWISE_REPEAT_COUNT)))
            return Probe(partial(chain, inputs), _POINTWISE_REPEAT_COUNT)
        geometry, widths = spec.geometry, (spec.input_count, spec.output_count)
        layer: nn.Module
        if geometry.kernel:
            layer_class: Any = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[len(geometry.kernel) - 1]
            options = (geometry.kernel, geometry.stride, geometry.padding, geometry.dilation)
            layer = layer_class(*widths, *options, spec.groups, device="meta", dtype=spec.dtype)
        else:
            layer = nn.Linear(*widths, device="meta", dtype=spec.dtype)
        for parameter in layer.to_empty(device=spec.device).eval().parameters():
            nn.init.constant_(parameter, 0.01)
        return Probe(partial(quantize_modules(layer) if spec.is_int8 else layer, inputs), 1)

    def format_usage(self, directory: str) -> list[str]:
        return []

    def format_call(self, output: str | None) -> str:
        return "model(**feed)"
