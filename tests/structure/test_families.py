"""A few real architectures of each library. The architectures benchmark runs them all."""

import pytest
import torch
from pruning_helpers import assert_outputs_close
from reference import build_zeroed_reference
from zoo import ZOO

import prunus

pytestmark = pytest.mark.filterwarnings("ignore::prunus.errors.PrunusWarning")


def compress_zoo_model(name, **options):
    spec = ZOO[name]
    model, data = spec.build_model(), [spec.make_inputs(4) for _ in range(4)]
    options = {"macs": 0.6, "recover": "none"} | options
    return model, prunus.compress(model, data, unpack=lambda batch: (*batch, None), **options)


@pytest.mark.parametrize(
    "name",
    [
        "timm/mobilenetv3_small_050",
        "timm/edgenext_xx_small",
        "torchvision/shufflenet_v2_x0_5",
        "torchvision/lraspp_mobilenet_v3_large",
        "transformers/bert",
        "transformers/detr",
        "transformers/swin",
        "transformers/wav2vec2",
    ],
)
def test_meets_the_goal_matches_the_reference_and_reloads(name, tmp_path):
    model, result = compress_zoo_model(name)
    inputs = ZOO[name].make_inputs(3)
    assert result.report.goals[0].met
    assert_outputs_close(
        result.model, build_zeroed_reference(model, result.model, result.kept), *inputs
    )
    result.save(tmp_path / "out")
    assert_outputs_close(prunus.load(tmp_path / "out"), result.model, *inputs)


def test_a_detector_is_refitted_and_still_trains():
    name = "torchvision/fasterrcnn_mobilenet_v3_large_fpn"
    _, result = compress_zoo_model(name, recover="refit")
    (images,), _ = ZOO[name].make_inputs(2)
    target = {"boxes": torch.tensor([[10.0, 10, 60, 60]]), "labels": torch.tensor([1])}
    assert result.report.goals[0].met
    assert sum(result.model.train()(images, [target] * 2).values()).isfinite()


@pytest.mark.parametrize("method", ["auto", "magnitude"])
@pytest.mark.parametrize(
    ("family", "keep", "query"),
    [
        ("gpt2", ["*.c_fc", "*.c_proj"], "c_attn"),
        ("llama", ["*.up_proj", "*.o_proj"], "q_proj"),
        ("t5", ["*.wi", "*.o", "encoder.*.q", "*.EncDecAttention.q"], "SelfAttention.q"),
    ],
)
def test_language_models_generate_the_same_with_and_without_their_cache(
    family, keep, query, method
):
    name = f"transformers/{family}"
    # With every other width kept, and no block droppable, only heads can meet the goal.
    _, result = compress_zoo_model(name, method=method, macs=0.95, recover="refit", keep=keep)
    prompt = torch.randint(3, 90, (2, 6))
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "output_logits": True}
    cached, uncached = (
        result.model.generate(prompt, use_cache=use_cache, return_dict_in_generate=True, **options)
        for use_cache in (True, False)
    )
    assert any(name.endswith(f"{query}.weight") for name in result.kept)
    assert torch.equal(cached.sequences, uncached.sequences)
    torch.testing.assert_close(cached.logits, uncached.logits, atol=1e-4, rtol=1e-3)
