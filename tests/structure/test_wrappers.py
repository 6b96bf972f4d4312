import copy
import json
import pickle

import pytest
import torch
from pruning_helpers import make_random_selection
from results import save_result
from wrapped_models import SPECS, build_wrapped_model, compute_logits, make_batch

import prunus
from prunus.measure.macs import count_macs
from prunus.quantization.int8 import dequantize_model, quantize_modules
from prunus.quantization.plan import QuantizationPlan
from prunus.runtimes.registry import get_runtime
from prunus.structure.analysis import analyze_model, prune_and_validate
from prunus.structure.edits import DropSpec, Edits, create_edited_copy, get_edits


@pytest.fixture(scope="module", params=SPECS)
def case(request):
    original, wrapped = build_wrapped_model(request.param)
    return original, wrapped, make_batch(request.param, 3)


def test_wrapped_model_keeps_its_class_and_state_names_and_can_be_copied(case):
    original, wrapped, batch = case
    assert type(wrapped) is type(original)
    assert list(wrapped.state_dict()) == list(original.state_dict())
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in wrapped.modules())
    for duplicate in (copy.deepcopy(wrapped), pickle.loads(pickle.dumps(wrapped))):
        assert torch.equal(compute_logits(duplicate, batch), compute_logits(wrapped, batch))
        assert count_macs(duplicate, batch) < 0.9 * count_macs(original, batch)


def test_wrapped_model_has_a_gradient_for_each_parameter(case):
    _, wrapped, batch = case
    model = copy.deepcopy(wrapped).train()
    output = batch.call_model(model)
    getattr(output, "logits", output).square().sum().backward()
    assert all(p.grad.isfinite().all() for p in model.parameters())
    assert all(p.grad.any() for p in model.parameters() if p.ndim > 1)


def test_wrapped_model_is_pruned_like_the_original_and_reloads(case, tmp_path):
    original, wrapped, batch = case
    example = batch.slice_samples(0, 1)
    expected, structure = (analyze_model(m, [batch], example) for m in (original, wrapped))
    assert structure.units.sizes == expected.units.sizes
    dropped = [block.module for block in structure.blocks[:1]]
    selection = make_random_selection(structure, dropped=dropped)
    pruned, _, errors = prune_and_validate(wrapped, structure, selection)
    assert not errors
    assert structure.macs.compute_selected_terms(selection).sum() == pytest.approx(
        count_macs(pruned.model, example)
    )
    quantized = quantize_modules(copy.deepcopy(pruned.model))
    for name, model in (("float", pruned.model), ("int8", quantized)):
        loaded = prunus.load(save_result(model, tmp_path / name, example=example))
        assert get_edits(loaded).wrappers == get_edits(wrapped).wrappers
        assert torch.equal(compute_logits(loaded, batch), compute_logits(model, batch))
    assert count_macs(dequantize_model(loaded), example) == count_macs(pruned.model, example)


def test_dropped_block_still_merges_its_tokens(tmp_path):
    _, wrapped = build_wrapped_model("vit")
    dropped = create_edited_copy(wrapped, Edits(drops={"blocks.1": DropSpec("input")}))
    loaded = prunus.load(save_result(dropped, tmp_path / "result"))
    tokens = torch.randn(2, 65, 48)
    assert loaded.blocks[1](tokens).shape == wrapped.blocks[1](tokens).shape != tokens.shape


@pytest.mark.parametrize(
    ("name", "runtime"),
    [
        ("cnn", "onnxruntime"),
        ("cnn", "openvino"),
        ("transformers_vit", "onnxruntime"),
        ("vit", "openvino"),
    ],
)
def test_wrapped_model_exports_with_a_dynamic_batch_axis(name, runtime):
    (_, wrapped), batch = build_wrapped_model(name), make_batch(name, 3)
    exported = get_runtime(runtime).export_model(wrapped, batch.slice_samples(0, 1), [batch], 1)
    plan = QuantizationPlan(tuple(exported.quantizable_layers), exported.schemes[0])
    quantized = exported.apply_quantization(plan)
    for samples in (batch, batch.slice_samples(0, 1)):
        expected = compute_logits(wrapped, samples)
        # OpenVINO computes in bfloat16 where the CPU supports it.
        for deployed, tolerance in ((exported.float_model, 0.03), (quantized, 0.3)):
            error = compute_logits(deployed, samples) - expected
            assert error.norm() < tolerance * expected.norm()


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("cnn", {"size": [96, 96]}, "exceeds original"),
        ("cnn", {"module": "classifier"}, "no Conv2d 'classifier'"),
        ("vit", {"count": 60}, "is not half"),
        ("vit", {"module": "blocks.9"}, "no Module 'blocks.9'"),
    ],
)
def test_load_rejects_invalid_wrapper(tmp_path, name, change, message):
    path = save_result(build_wrapped_model(name)[1], tmp_path / "result") / "prunus.json"
    manifest = json.loads(path.read_text())
    manifest["edits"][0] |= change
    path.write_text(json.dumps(manifest))
    with pytest.raises(prunus.PrunusError, match=message):
        prunus.load(path.parent)
