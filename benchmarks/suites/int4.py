"""SmolLM2-135M-Instruct with int4 weights: calibrated on WikiText-2, scored by KL divergence."""

import torch
import torch.nn.functional as F
import transformers

import prunus
from benchmarks.case import Case
from benchmarks.workloads import SMALL_ENCODER, load_transformer
from prunus.measure.size import compute_weight_bytes
from prunus.quantization.groups import SCALE_DTYPE, PackedMatrix, WeightFormat, pack_levels
from prunus.quantization.weight_only import WeightOnlyQuantizer

MODEL_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
_BLOCK_LENGTH, _TRAIN_BLOCK_COUNT, _TEST_BLOCK_COUNT, _GROUP_SIZE = 256, 40, 16, 32


def _load_model(run):
    smoke_config = SMALL_ENCODER | {"num_key_value_heads": 2, "head_dim": 8}
    return load_transformer(run, transformers.AutoModelForCausalLM, MODEL_NAME, smoke_config)


def _read_blocks(run, split, count):
    """Return `count` blocks of token ids, spread evenly over WikiText-2's `split`."""

    def tokenize_blocks():
        text = (run.data / f"wikitext2/{split}.txt").read_text("utf-8")
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL_NAME)
        ids = torch.tensor(tokenizer(text, verbose=False).input_ids)
        return ids.unfold(0, _BLOCK_LENGTH, len(ids) // count)[:count].clone()

    blocks = run.load_or_compute(f"int4-{split}-{count}", tokenize_blocks)
    return run.select_scale(blocks, blocks[:6, :16])


@torch.no_grad()
def _compute_divergence(run, model):
    """Return the mean KL divergence of `model` from the float32 original on the test blocks."""
    original, blocks = _load_model(run), _read_blocks(run, "test", _TEST_BLOCK_COUNT).split(1)
    states = run.load_or_compute(
        "int4-test-states", lambda: [original.model(ids).last_hidden_state[0] for ids in blocks]
    )
    divergences = [
        F.kl_div(
            model(ids).logits[0].log_softmax(-1),
            original.lm_head(state).log_softmax(-1),
            reduction="batchmean",
            log_target=True,
        )
        for ids, state in zip(blocks, states, strict=True)
    ]
    return torch.stack(divergences).mean().item()


def _get_megabytes(directory):
    return (directory / "model.safetensors").stat().st_size / 1e6


def run_prunus(run):
    """Scores the saved directory, as plain `from_pretrained` loads it."""
    # prunus holds out some blocks for its own report, so it calibrates on no more than GPTQ.
    blocks = _read_blocks(run, "validation", _TRAIN_BLOCK_COUNT)
    data = [{"input_ids": ids} for ids in blocks.split(2)]
    # Without its tokenizer, prunus adds no generated answers to the data.
    (model := _load_model(run)).config.name_or_path = ""
    result = prunus.compress(model, data, precision="int4", steps=0)
    result.save(directory := run.directory / "out")
    model = transformers.AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
    divergence = _compute_divergence(run, model)
    yield {"name": "prunus", "kl": divergence, "megabytes": _get_megabytes(directory)}


def run_nearest(run):
    """Each group's peak maps to the level -8, as in llama.cpp's Q4_0. Embeddings are int8."""
    quantizer, matrices = WeightOnlyQuantizer(_load_model(run)), {}
    for name in quantizer.options:
        groups = quantizer.model.get_submodule(name).weight.detach().unflatten(1, (-1, _GROUP_SIZE))
        scales = (groups.take_along_dim(groups.abs().argmax(2, True), 2) / -8).to(SCALE_DTYPE)
        levels = (groups / scales).round().clamp(-8, 7).flatten(1).to(torch.int8)
        matrices[name] = PackedMatrix(pack_levels(levels, 4), scales[..., 0])
    model = quantizer.build_model(dict.fromkeys(matrices, WeightFormat(4, _GROUP_SIZE)), matrices)
    megabytes = compute_weight_bytes(model) / 1e6
    yield {
        "name": "Round to nearest",
        "kl": _compute_divergence(run, model),
        "megabytes": megabytes,
    }


def run_gptq(run):
    """llm-compressor's defaults with groups of 32. It leaves the tied embedding in float."""
    import datasets
    import llmcompressor
    from compressed_tensors.quantization import disable_quantization
    from llmcompressor.modifiers.quantization import GPTQModifier

    model, blocks = _load_model(run), _read_blocks(run, "validation", _TRAIN_BLOCK_COUNT)
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": _GROUP_SIZE}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    columns = {"input_ids": blocks.tolist(), "attention_mask": torch.ones_like(blocks).tolist()}
    llmcompressor.oneshot(
        model=model,
        processor=transformers.AutoTokenizer.from_pretrained(MODEL_NAME),
        dataset=datasets.Dataset.from_dict(columns),
        recipe=GPTQModifier(config_groups=groups, ignore=["lm_head"]),
        num_calibration_samples=len(blocks),
    )
    model.apply(disable_quantization)  # the weights are already rounded
    divergence = _compute_divergence(run, model)
    model.bfloat16().save_pretrained(directory := run.directory / "out", save_compressed=True)
    name = f"llm-compressor {llmcompressor.__version__} GPTQ"
    yield {"name": name, "kl": divergence, "megabytes": _get_megabytes(directory)}


_SIDES = {"nearest": run_nearest, "gptq": run_gptq, "prunus": run_prunus}
CASES = {"smollm2": Case("SmolLM2-135M-Instruct, int4", _SIDES)}
COLUMNS = {"KL divergence": "{kl:.4f}", "MB": "{megabytes:.2f}"}
