"""Unprunable axes are pinned with a reason, and the other axes are still pruned."""

import inspect

import numpy as np
import pytest
import torch
from more_topologies import Between, Residual
from pruning_helpers import analyze_inputs, assert_outputs_close, prune_randomly
from reference import build_zeroed_reference
from topologies import HardcodedView, build_conv_block
from torch import nn

import prunus
from prunus.structure.analysis import prune_and_validate
from prunus.structure.edits import Dropped
from prunus.structure.groups import Selection
from prunus.structure.pruning import prune_model
from prunus.structure.rules.registry import RULES
from prunus.structure.validation import find_validation_error

IMAGES = (torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0)),)


@torch.library.custom_op("orchard::squash", mutates_args=())
def squash(x: torch.Tensor) -> torch.Tensor:
    return x / (1 + x.abs())


class FunctionModule(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = lambda x: function(x)  # a custom op itself cannot be copied

    def forward(self, x):
        return self.function(x)


def wrap_function(function):
    torch.manual_seed(0)
    return Between(FunctionModule(function)).eval()


def get_group_names(structure):
    return [group.name for group in structure.groups]


def get_pin(structure, module):
    return next(pin for pin in structure.pins if pin.module == module)


def test_a_literal_size_is_reported_with_its_source_line():
    pin = get_pin(analyze_inputs(HardcodedView().eval(), IMAGES), "down.0")
    lines, first = inspect.getsourcelines(HardcodedView.forward)
    assert "`view`" in pin.reason and "512" in pin.reason
    assert pin.where.endswith(f"topologies.py:{first + len(lines) - 1}")


def test_a_literal_slice_pins_only_the_preceding_positions():
    model = wrap_function(lambda x: torch.cat([x[:, :8].exp(), x[:, 8:]], 1))
    pruned = prune_randomly(model, IMAGES)
    kept = pruned.kept["stem.0.weight"][0]
    assert kept[:8] == list(range(8)) and len(kept) < 48
    assert_outputs_close(
        pruned.model, build_zeroed_reference(model, pruned.model, pruned.kept), IMAGES
    )


def test_an_unknown_operation_pins_only_its_inputs():
    structure = analyze_inputs(wrap_function(squash), IMAGES)
    assert get_group_names(structure) == ["mix.0"]
    assert get_pin(structure, "stem.0").reason == "`orchard::squash` has no rule"


@pytest.mark.parametrize("rule", ["elementwise", lambda wiring, x: x.axes])
def test_a_registered_rule_enables_pruning(rule):
    model = wrap_function(squash)
    prunus.register_rule(squash, rule)
    try:
        pruned = prune_randomly(model, IMAGES)
    finally:
        del RULES["orchard::squash"]
    assert "stem.0.weight" in pruned.kept
    assert_outputs_close(
        pruned.model, build_zeroed_reference(model, pruned.model, pruned.kept), IMAGES
    )


def test_a_wrong_rule_fails_trial_pruning():
    prunus.register_rule("orchard::rotate", "elementwise")
    rotate = torch.library.custom_op(
        "orchard::rotate", lambda x: x.roll(1, 1), mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    structure = analyze_inputs(wrap_function(rotate), IMAGES)
    assert get_group_names(structure) == ["mix.0"]
    assert "different values" in get_pin(structure, "stem.0").reason


def test_a_size_computed_in_numpy_fails_trial_pruning():
    structure = analyze_inputs(wrap_function(lambda x: x * np.sqrt(np.array(x.shape)[1])), IMAGES)
    assert get_group_names(structure) == ["mix.0"]


def test_a_group_that_fails_only_at_the_selected_size_is_not_pruned():
    model = wrap_function(lambda x: x if x.shape[1] > 10 else -x)
    structure = analyze_inputs(model, IMAGES)
    pruned, applied, errors = prune_and_validate(model, structure, Selection((np.arange(8),) * 2))
    assert list(errors) == [0] and [len(kept) for kept in applied.kept] == [48, 8]
    assert_outputs_close(
        pruned.model, build_zeroed_reference(model, pruned.model, pruned.kept), IMAGES
    )


def test_validation_detects_two_swapped_channels():
    model = wrap_function(torch.relu)
    structure = analyze_inputs(model, IMAGES)
    selection = Selection((np.arange(40), np.arange(30)))
    pruned_model = prune_model(model, structure, selection).model
    assert find_validation_error(model, pruned_model, structure, selection) is None
    pruned_model.mix[0].weight.data[:, :2] = pruned_model.mix[0].weight.data[:, :2].flip(1)
    assert "mix.0" in find_validation_error(model, pruned_model, structure, selection)


def test_an_untraced_module_pins_axes_of_its_sizes():
    class Optional(Between):
        def __init__(self):
            super().__init__(build_conv_block(48, 24), 48, 24)
            self.spare = build_conv_block(48, 24)

        def forward(self, x, spare=False):
            x = (self.spare if spare else self.middle)(self.stem(x))
            return self.head(self.mix(x).mean((2, 3)))

    model = Optional().eval()
    pruned = prune_randomly(model, IMAGES)
    assert "spare.0.weight" in get_pin(analyze_inputs(model, IMAGES), "stem.0").reason
    assert "head.weight" in pruned.kept
    assert_outputs_close(
        pruned.model, build_zeroed_reference(model, pruned.model, pruned.kept), (*IMAGES, True)
    )


def test_keep_pins_output_axes():
    model = wrap_function(torch.relu)
    assert get_group_names(analyze_inputs(model, IMAGES, keep=["stem*"])) == ["mix.0"]
    with pytest.raises(prunus.PrunusError, match="'stme' matches no module"):
        analyze_inputs(model, IMAGES, keep=["stme"])


def test_a_residual_block_can_be_dropped_unless_it_is_kept():
    model = Between(Residual()).eval()
    structure = analyze_inputs(model, IMAGES)
    selection = Selection(structure.full_selection.kept, frozenset({"middle"}))
    pruned, _, errors = prune_and_validate(model, structure, selection)
    assert not errors and isinstance(pruned.model.middle, Dropped)
    assert_outputs_close(
        pruned.model, build_zeroed_reference(model, pruned.model, pruned.kept), IMAGES
    )
    assert not analyze_inputs(model, IMAGES, keep=["middle.body.0.0"]).blocks


def test_a_nondeterministic_model_is_rejected():
    generator = np.random.default_rng(0)
    with pytest.raises(prunus.PrunusError, match="not deterministic"):
        analyze_inputs(wrap_function(lambda x: x * generator.uniform(1, 9)), IMAGES)
