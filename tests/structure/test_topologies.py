import copy

import more_topologies
import numpy as np
import pytest
import topologies
import torch
from pruning_helpers import analyze_inputs, assert_outputs_close, make_random_selection
from reference import build_zeroed_reference
from torch import nn

from prunus.data.batch import Batch
from prunus.measure.macs import count_macs
from prunus.structure.calls import iter_output_tensors
from prunus.structure.edits import apply_edits, copy_model, get_edits, get_named_tensors
from prunus.structure.pruning import prune_model

CASES = topologies.CASES | more_topologies.CASES
# The layers, besides the heads, whose outputs are pinned. All others must be pruned.
UNPRUNABLE = {"hardcoded_view": {"down.0"}, "multi_query": {"middle.kv"}}
FIXED_LENGTH = {"flatten_spatial", "hardcoded_view", "class_token_position"}
FIXED_LENGTH |= {"tabular_embeddings", "two_towers"}

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:LSTM with projections")


@pytest.fixture(scope="module", params=CASES)
def pruning_case(request):
    model, inputs = CASES[request.param]()
    structure = analyze_inputs(model, inputs)
    selection = make_random_selection(structure)
    return (
        request.param,
        model,
        inputs,
        structure,
        selection,
        prune_model(model, structure, selection),
    )


def test_every_layer_is_pruned_without_validation_errors(pruning_case):
    name, model, _, structure, _, pruned = pruning_case
    assert not structure.failed_checks
    output_dims = {nn.Linear: 0, nn.Conv1d: 0, nn.Conv2d: 0, nn.ConvTranspose2d: 1, nn.GRU: 0}
    unpruned = {
        path
        for path, module in model.named_modules()
        if type(module) in output_dims and not path.startswith("head")
        for parameter_name, weight in module.named_parameters()
        if weight.ndim > 1
        and output_dims[type(module)] not in pruned.kept.get(f"{path}.{parameter_name}", {})
    }
    assert unpruned == UNPRUNABLE.get(name, set())
    assert {pin.module for pin in structure.pins if pin.where} >= UNPRUNABLE.get(name, set())


def test_equals_the_original_with_removed_weights_zeroed(pruning_case):
    name, model, inputs, _, _, pruned = pruning_case
    reference = build_zeroed_reference(model, pruned.model, pruned.kept)
    assert_outputs_close(pruned.model, reference, inputs)
    assert_outputs_close(
        pruned.model, reference, [-x if x.is_floating_point() else x for x in inputs]
    )
    assert_outputs_close(pruned.model, reference, [torch.cat([x, x, x[:1]]) for x in inputs])
    if name not in FIXED_LENGTH:
        (x,) = inputs
        length_dim = 1 if x.ndim == 2 or x.shape[1:] == (6, 8) else -1
        assert_outputs_close(pruned.model, reference, [torch.cat([x, x], length_dim)])


def test_trains_and_copies(pruning_case):
    _, model, inputs, _, _, pruned = pruning_case
    pruned_model, original = copy_model(pruned.model).train(), copy_model(model).train()
    outputs = list(iter_output_tensors(pruned_model(*inputs)))
    assert [y.shape for y in outputs] == [y.shape for y in iter_output_tensors(original(*inputs))]
    sum(y.square().sum() for y in outputs).backward()
    assert all(p.grad.shape == p.shape for p in pruned_model.parameters() if p.grad is not None)
    assert_outputs_close(copy.deepcopy(pruned.model), pruned.model, inputs)
    assert len(list(pruned_model.parameters())) == len(list(model.parameters()))


def test_the_edits_reshape_a_new_instance(pruning_case):
    name, _, inputs, _, _, pruned = pruning_case
    new_instance, _ = CASES[name]()
    apply_edits(new_instance, get_edits(pruned.model), get_named_tensors(copy_model(pruned.model)))
    assert_outputs_close(new_instance, pruned.model, inputs)


def test_predicted_macs_are_the_measured_ones(pruning_case):
    _, _, inputs, structure, selection, pruned = pruning_case
    predicted = structure.macs.compute_terms(np.array([len(kept) for kept in selection.kept])).sum()
    assert predicted == pytest.approx(
        count_macs(pruned.model, Batch(inputs, size=2).slice_samples(0, 1))
    )


def test_size_attributes_follow_the_weights(pruning_case):
    pruned_model = pruning_case[-1].model
    for module in pruned_model.modules():
        if isinstance(module, nn.Linear):
            assert (module.out_features, module.in_features) == module.weight.shape
        if isinstance(module, nn.Conv2d):
            assert (
                module.out_channels,
                module.in_channels // module.groups,
            ) == module.weight.shape[:2]
    if hasattr(pruned_model, "head_dim"):
        assert pruned_model.num_heads * pruned_model.head_dim == pruned_model.q.out_features


def test_the_original_is_unmodified(pruning_case):
    name, model, *_ = pruning_case
    new_instance, _ = CASES[name]()
    assert repr(model) == repr(new_instance)
    torch.testing.assert_close(model.state_dict(), new_instance.state_dict(), atol=0, rtol=0)
