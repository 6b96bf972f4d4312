"""Results of jobs without `uniform` get a config exactly when one describes them."""

from functools import cache

import numpy as np
import pytest
import torch
from results import save_result
from zoo import GROUPED, TEXT, make_classifier_spec

import prunus
from prunus.data.batch import Batch
from prunus.quantization.groups import WeightFormat, round_to_nearest
from prunus.quantization.packed import pack_layer
from prunus.structure.analysis import analyze_model
from prunus.structure.edits import DropSpec, Edits, apply_edits
from prunus.structure.groups import Selection
from prunus.structure.pruning import prune_model

SPECS = {
    "bert": make_classifier_spec("Bert", **TEXT),
    "llama": make_classifier_spec("Llama", **GROUPED),
}
EXAMPLE = Batch((), {"input_ids": torch.arange(3, 15)[None]})


@cache
def analyze_family(family):
    return analyze_model(SPECS[family].build_model(), [], EXAMPLE)


def halve_groups(family, *name_parts):
    """Return the model with half of the units in each group whose name has one of `name_parts`."""
    structure = analyze_family(family)
    kept = tuple(
        np.arange(0, group.unit_count, 1 + any(part in group.name for part in name_parts))
        for group in structure.groups
    )
    return prune_model(structure.model, structure, Selection(kept)).model


def save_and_load_checkpoint(model, directory):
    save_result(model, directory, example=EXAMPLE)
    assert [path.name for path in directory.glob("*.safetensors")] == ["model.safetensors"]
    loaded, loading_info = type(model).from_pretrained(directory, output_loading_info=True)
    assert not any(loading_info.values()), loading_info
    for reloaded in (loaded, prunus.load(directory)):
        actual, expected = (EXAMPLE.call_model(each).logits for each in (reloaded, model))
        torch.testing.assert_close(actual, expected)
    return loaded


@pytest.mark.parametrize(
    ("family", "name_parts", "expected"),
    [
        ("bert", [""], {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 96}),
        ("llama", ["attn"], {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}),
    ],
)
def test_equal_widths_get_a_config(tmp_path, family, name_parts, expected):
    model = halve_groups(family, *name_parts)
    config = save_and_load_checkpoint(model, tmp_path / "out").config
    assert {name: getattr(config, name) for name in expected} == expected


def test_quantized_model_with_a_dropped_layer_gets_a_config(tmp_path):
    pytest.importorskip("compressed_tensors")
    model = halve_groups("bert", "intermediate")
    apply_edits(model, Edits(drops={"bert.encoder.layer.0": DropSpec("input")}))
    layer = model.bert.encoder.layer[1].output.dense
    weight_format = WeightFormat(4, 32)
    pack_layer(layer, weight_format, round_to_nearest(layer.weight.detach(), weight_format))
    config = save_and_load_checkpoint(model, tmp_path / "out").config
    assert (config.num_hidden_layers, config.intermediate_size) == (1, 96)
    assert config.quantization_config


def assert_only_prunus_loads(model, directory):
    save_result(model, directory, example=EXAMPLE)
    with pytest.raises(ValueError, match=r"prunus\.load"):
        type(model).from_pretrained(directory)
    actual, expected = (EXAMPLE.call_model(m).logits for m in (prunus.load(directory), model))
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("name_part", ["layer.0.intermediate", "attention"])
def test_widths_without_a_config_field_get_no_config(tmp_path, name_part):
    assert_only_prunus_loads(halve_groups("bert", name_part), tmp_path / "out")


def test_renumbering_that_changes_a_layer_type_gets_no_config(tmp_path):
    """The example is shorter than the sliding window, so its outputs do not show the change."""
    layer_types = ["full_attention", "sliding_attention", "full_attention"]
    settings = TEXT | {
        "num_hidden_layers": 3,
        "layer_types": layer_types,
        "local_rope_theta": 160e3,
    }
    spec = make_classifier_spec("ModernBert", cls_token_id=1, sep_token_id=2, **settings)
    model = spec.build_model()
    apply_edits(model, Edits(drops={"model.layers.1": DropSpec("input")}))
    assert_only_prunus_loads(model, tmp_path / "out")
