"""Deploy a model whose weights were packed in PyTorch."""

from torch import nn

from prunus.errors import wrap_errors
from prunus.quantization.bit_allocation import DEFAULT_BITS
from prunus.quantization.int8 import find_quantized_layers
from prunus.quantization.plan import PackedSource, QuantizationPlan
from prunus.quantization.weight_only import WeightOnlyQuantizer
from prunus.runtimes.deployed import DeployedModel
from prunus.runtimes.interface import ExportedModel


def deploy_packed_model(exported: ExportedModel, packed_model: nn.Module) -> DeployedModel:
    """Return `exported` with the weights of `packed_model`, a quantized copy of its model."""
    float_model, layers = exported.float_model, tuple(find_quantized_layers(packed_model))
    plan = QuantizationPlan(layers, "weights", packed=PackedSource(float_model.model, packed_model))
    with wrap_errors(f"{float_model.runtime} could not quantize the model"):
        deployed = exported.apply_quantization(plan)
    deployed.model, deployed.float_model = packed_model, float_model
    return deployed


def deploy_packed_trial(
    exported: ExportedModel,
    quantizer: WeightOnlyQuantizer | None = None,
    bits: float = DEFAULT_BITS,
) -> DeployedModel:
    """Return `exported` with the latency and size that `bits` per weight give, uncalibrated."""
    quantizer = quantizer or WeightOnlyQuantizer(exported.float_model.model)
    return deploy_packed_model(exported, quantizer.build_model(quantizer.select_formats(bits), {}))
