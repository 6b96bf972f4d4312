import pytest
import torch
import transformers
from results import save_result

import prunus
from prunus.allocation.latency_model import LatencyModel
from prunus.data.batch import Batch
from prunus.errors import PrunusError
from prunus.quantization.plan import QuantizationPlan
from prunus.runtimes.comparison import compute_relative_error
from prunus.runtimes.generation_request import (
    AS_IN_EXAMPLE,
    count_module_calls,
    find_generation_request,
)
from prunus.runtimes.module_times import measure_module_times
from prunus.runtimes.probes import ProbeBuilder
from prunus.runtimes.registry import get_runtime, load_deployed_model
from prunus.structure.analysis import analyze_model
from prunus.structure.edits import DropSpec, Edits, apply_edits

TOKEN_IDS = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LENGTHS = {"min_new_tokens": 6, "max_new_tokens": 6}


def build_gpt2(layer_count=1):
    torch.manual_seed(0)
    sizes = {"n_embd": 32, "n_head": 4, "n_layer": layer_count, "n_positions": 256}
    config = transformers.GPT2Config(**sizes, **TOKEN_IDS, initializer_range=0.2)
    return transformers.GPT2LMHeadModel(config).eval()


def build_whisper():
    torch.manual_seed(0)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
    config = transformers.WhisperConfig(
        **{f"{side}_{name}": sizes[name] for side in ("encoder", "decoder") for name in sizes},
        **TOKEN_IDS | {"vocab_size": 2048},
        d_model=32,
        num_mel_bins=8,
        max_source_positions=10,
        max_target_positions=32,
        decoder_start_token_id=1,
        begin_suppress_tokens=None,
        init_std=0.2,
    )
    return transformers.WhisperForConditionalGeneration(config).eval()


def make_text(sample_count, length=10, target=None):
    token_ids = torch.randint(3, 64, (sample_count, length))
    inputs = {"input_ids": token_ids, "attention_mask": torch.ones_like(token_ids)}
    return Batch((), inputs, target, sample_count)


def make_speech(sample_count):
    features, token_ids = torch.randn(sample_count, 8, 20), torch.randint(3, 64, (sample_count, 7))
    return Batch(
        (), {"input_features": features, "decoder_input_ids": token_ids}, size=sample_count
    )


def keep_first_heads(model, layer_index, head_count):
    prefix, width = f"transformer.h.{layer_index}.attn", 8 * head_count
    attention = model.get_submodule(prefix)
    columns = torch.arange(96).view(3, 32)[:, :width].flatten()
    values = {
        f"{prefix}.c_attn.weight": attention.c_attn.weight[:, columns],
        f"{prefix}.c_attn.bias": attention.c_attn.bias[columns],
        f"{prefix}.c_proj.weight": attention.c_proj.weight[:width],
    }
    shapes = {n: (tuple(model.get_parameter(n).shape), tuple(v.shape)) for n, v in values.items()}
    sizes = {f"{prefix}.split_size": (32, width), f"{prefix}.c_attn.nf": (96, 3 * width)}
    apply_edits(model, Edits(shapes, sizes), {n: v.detach().clone() for n, v in values.items()})


@pytest.fixture(scope="module")
def causal_export():
    """A model whose first block is dropped, and whose other two have 4 heads and 1 head."""
    model = build_gpt2(3)
    keep_first_heads(model, 2, 1)
    apply_edits(model, Edits(drops={"transformer.h.0": DropSpec("input")}), {})
    return get_runtime("onnxruntime").export_model(model, make_text(1), [make_text(4)], 1)


@pytest.fixture(scope="module")
def speech_export():
    return get_runtime("openvino").export_model(
        build_whisper(), make_speech(1), [make_speech(4)], 1
    )


@pytest.mark.parametrize("beam_count", [1, 3])
def test_pruned_causal_model_generates_the_tokens_of_pytorch(causal_export, beam_count):
    deployed, prompts = causal_export.float_model, make_text(2, 5).kwargs
    prompts["attention_mask"][1, :2] = 0
    options = prompts | LENGTHS | {"num_beams": beam_count}
    expected = deployed.model.generate(**options, use_cache=False)
    assert torch.equal(deployed.generate(**options), expected)


def test_suppressed_tokens_get_the_scores_of_pytorch(causal_export):
    deployed, prompt = causal_export.float_model, make_text(1).kwargs
    options = {"output_scores": True, "return_dict_in_generate": True, "use_cache": False}
    options |= prompt | LENGTHS | {"suppress_tokens": [3, 40, 63, 1000]}
    actual, expected = (each.generate(**options).scores for each in (deployed, deployed.model))
    assert actual[0][0, 40] == -float("inf")
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_causal_file_has_the_cache_of_each_remaining_layer(causal_export, tmp_path):
    causal_export.float_model.write_files(tmp_path)
    session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "model.onnx")
    assert {value.name: value.shape[1::2] for value in session.get_inputs()[3:]} == {
        f"past_key_values.{index}.{kind}": [head_count, 8]
        for index, head_count in ((1, 4), (2, 1))
        for kind in ("key", "value")
    }


def test_generate_runs_the_prompt_once_and_computes_only_its_last_logits(causal_export):
    deployed, prompt = causal_export.float_model, make_text(1, 5).kwargs
    runs = deployed.record_feeds(lambda: deployed.generate(**prompt, **LENGTHS))
    assert [(feed["input_ids"].shape[1], count) for _, feed, count in runs] == [(5, 1), (1, 5)]
    assert deployed.session.run(runs[0][1])[0].shape == (1, 1, 64)
    assert compute_relative_error(deployed(**prompt), deployed.model(**prompt)) < 1e-4


def test_unsupported_arguments_are_refused(causal_export, speech_export):
    with pytest.raises(PrunusError, match="does not support token_type_ids"):
        causal_export.float_model(torch.ones(1, 3).long(), token_type_ids=torch.ones(1, 3).long())
    with pytest.raises(PrunusError, match="left padding"):
        mask = torch.tensor([[0, 1, 1, 1, 1, 1, 1]])
        speech_export.float_model(**make_speech(1).kwargs, decoder_attention_mask=mask)


def test_saved_int8_model_generates_what_was_measured(causal_export, tmp_path):
    plan = QuantizationPlan(tuple(causal_export.quantizable_layers), "dynamic")
    deployed, prompt = causal_export.apply_quantization(plan), make_text(1).kwargs
    assert 1e-4 < deployed.compute_decoding_error(make_text(2)) < 0.1
    directory = save_result(deployed.model, tmp_path / "out", deployed=deployed)
    reopened = load_deployed_model(directory)
    assert (reopened.precision, reopened.size_bytes) == ("int8", deployed.size_bytes)
    assert torch.equal(*(each.generate(**prompt, **LENGTHS) for each in (reopened, deployed)))


def test_saved_encoder_decoder_stores_its_decoder_once(speech_export, tmp_path):
    deployed, features = speech_export.float_model, make_speech(2).kwargs["input_features"]
    directory = save_result(deployed.model, tmp_path / "out", deployed=deployed)
    first, second = (
        directory / f"openvino_{n}_model.bin" for n in ("decoder", "decoder_with_past")
    )
    assert first.samefile(second)
    assert first.stat().st_size < sum(p.nbytes for p in deployed.model.parameters())
    reopened = load_deployed_model(directory)
    runs = reopened.record_feeds(lambda: reopened.generate(features, **LENGTHS))
    assert {part: count for part, _, count in runs} == {
        "encoder_model": 1,
        "decoder_model": 1,
        "decoder_with_past_model": 5,
    }
    assert reopened.compute_decoding_error(make_speech(3)) < 0.05  # OpenVINO may use bfloat16


def test_module_times_cover_the_encoder_and_the_decoder(speech_export):
    names = ["model.encoder", "model.decoder"]
    times = measure_module_times(speech_export.float_model, make_speech(1), names, threads=1)
    assert list(times) == names
    assert all(milliseconds > 0 for milliseconds in times.values())


def test_int8_job_in_pytorch_reports_and_runs_generation():
    batches = [make_text(4).kwargs for _ in range(4)]
    result = prunus.compress(build_gpt2(), batches, precision="int8")
    assert (result.report.prompt_tokens, result.report.new_tokens) == (5, 5)
    assert result.report.after.first_token_ms < result.report.after.latency_ms
    assert result.deployed.generate(**batches[0], **LENGTHS).shape == (4, 16)


def test_exports_that_cannot_generate_are_refused():
    runtime, batch = get_runtime("onnxruntime"), make_text(2)
    with pytest.raises(PrunusError, match="Omit static_shapes"):
        runtime.export_model(build_gpt2(), batch, [batch], 1, static_shapes=True)
    config = transformers.MambaConfig(hidden_size=16, num_hidden_layers=1, **TOKEN_IDS)
    with pytest.raises(PrunusError, match=r'key-value cache .* runtime="torch"'):
        runtime.export_model(transformers.MambaForCausalLM(config).eval(), batch, [batch], 1)


@pytest.mark.parametrize(
    ("length", "labels", "expected"),
    [
        (1, None, (1, 1)),
        (10, None, (5, 5)),
        (200, None, (64, 32)),
        (10, [7] * 10, (5, 5)),
        (10, [-100, -100, 7, -100, -100, -100, 7, 7, 7, -100], (6, 3)),
    ],
)
def test_request_has_the_lengths_of_the_example(length, labels, expected):
    model = build_gpt2()
    request = find_generation_request(
        model, make_text(1, length, labels and torch.tensor([labels]))
    )
    assert (request.prompt_token_count, request.new_token_count) == expected
    assert request.call_model(model).shape == (1, sum(expected))


def test_calls_with_other_inputs_or_outputs_are_not_generation():
    model, inputs = build_gpt2(), make_text(1).kwargs
    for extra in ({"output_hidden_states": True}, {"token_type_ids": inputs["attention_mask"]}):
        assert find_generation_request(model, Batch((), inputs | extra)) is None
    assert find_generation_request(model.transformer, Batch((), inputs)) is None


class MemoryBoundLatencyTable:
    bench = ProbeBuilder("onnxruntime", False, 1, torch.device("cpu"), torch.float32)

    def measure_layer(self, geometry, widths):
        return [1e-6 * inputs * outputs for inputs, outputs, _ in widths]

    def measure_pointwise(self, sizes):
        return [1e-12 for _ in sizes]


def test_latency_model_prices_a_decoder_layer_once_per_token():
    model, batch = build_whisper(), make_speech(1)
    calls = count_module_calls(model, batch)
    assert calls["model.encoder.layers.0.fc1"] == {AS_IN_EXAMPLE: 1}
    assert calls["model.decoder.layers.0.encoder_attn.k_proj"] == {AS_IN_EXAMPLE: 1}
    assert calls["model.decoder.layers.0.fc1"] == {1: 7}
    structure = analyze_model(model, [batch], batch)
    budget = LatencyModel(structure, MemoryBoundLatencyTable(), calls).build_budget(structure)
    names, savings = [group.name for group in structure.groups], []
    for side in ("decoder", "encoder"):
        sizes = torch.tensor(structure.units.sizes).numpy()
        sizes[names.index(f"model.{side}.layers.0.fc1")] //= 2
        savings.append(budget.limit - budget.cost.compute_terms(sizes).sum())
    assert savings[0] / savings[1] == pytest.approx(7, rel=0.1)
