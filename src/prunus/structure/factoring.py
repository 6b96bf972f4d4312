"""Find the linear layers that can be replaced by low-rank factors."""

from collections import Counter
from collections.abc import Collection, Mapping

from torch import Tensor, nn

from prunus.structure.analysis import find_failing_parts
from prunus.structure.edits import copy_model, get_edits, get_named_tensors, is_inside_modules
from prunus.structure.layers import RESHAPE_OPS, DenseLayer
from prunus.structure.model_structure import Structure
from prunus.structure.validation import find_shape_error

# In a narrower layer, the overhead of a second call cancels the MAC savings.
MIN_FACTORED_WIDTH = 256
_LINEAR_OPS = {"linear", "addmm"}


def find_factorable_layers(structure: Structure, kept: Collection[str]) -> list[int]:
    """Return the indices in `structure.layers` of the factorable layers outside `kept`.

    The last layer is excluded, since users often replace it.
    """
    model, factored = structure.model, get_edits(structure.model).factors
    steps = [step for trace in structure.traces for step in trace.steps]
    modules_with_other_ops = {
        step.module for step in steps if step.site.op not in _LINEAR_OPS | RESHAPE_OPS
    }
    callers = {step.site: step.module for step in steps}
    alias_counts = Counter(id(module) for _, module in model.named_modules(remove_duplicate=False))
    layer_indices = {
        layer.module: index
        for index, layer in enumerate(structure.layers[:-1])
        if is_wide_layer(layer)
        and callers[layer.sites[0]] == layer.module
        and layer.module not in modules_with_other_ops
        and not is_inside_modules(f"{layer.module}.", {*kept, *factored})
        and alias_counts[id(model.get_submodule(layer.module))] == 1
        and _is_plain_linear(model, layer)
    }

    def validate_replacement(names: list[str]) -> str | None:
        # This fails for a layer that changes shapes, and for code that reads its weight or sizes.
        trial = copy_model(model, share_weights=True)
        state = get_named_tensors(trial)
        for name in names:
            linear = _build_linear(structure.layers[layer_indices[name]], state)
            trial.set_submodule(name, nn.Sequential(linear))
        return find_shape_error(trial, structure)

    errors = find_failing_parts(list(layer_indices), validate_replacement)
    return [index for name, index in layer_indices.items() if name not in errors]


def is_wide_layer(layer: DenseLayer) -> bool:
    """Return whether `layer` is linear and has enough inputs and outputs to be factored."""
    if (
        layer.kind == "conv"
        or not layer.is_aligned
        or layer.input_axis is None
        or layer.output_axis is None
    ):
        return False
    return min(len(layer.input_axis), len(layer.output_axis)) >= MIN_FACTORED_WIDTH


def _is_plain_linear(model: nn.Module, layer: DenseLayer) -> bool:
    """Return whether the module of `layer` has no hooks and no tensors but its weight and bias."""
    module = model.get_submodule(layer.module)
    expected_names = {f"{layer.module}.weight", f"{layer.module}.bias"}
    parameter_names = {f"{layer.module}.{name}" for name in dict(module.named_parameters())}
    has_extra_state = module._forward_hooks or module._forward_pre_hooks or list(module.buffers())
    has_expected_parameters = (
        layer.weight in parameter_names
        and parameter_names == {layer.weight, layer.bias} & expected_names
    )
    return has_expected_parameters and not has_extra_state


def _build_linear(layer: DenseLayer, state: Mapping[str, Tensor]) -> nn.Linear:
    """Return an `nn.Linear` that shares storage with the tensors of `layer` in `state`."""
    linear = nn.Linear(1, 1, False, device="meta")
    linear.weight = nn.Parameter(layer.get_weight_view(state).data)
    if (bias := state.get(f"{layer.module}.bias")) is not None:
        linear.bias = nn.Parameter(bias.data)
    return linear
