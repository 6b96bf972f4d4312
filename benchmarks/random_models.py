"""Models and batches with random values, which need no download and no data."""

import torch
import transformers

LLAMA_1B = {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 22,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
}
LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
_SMALL_TRANSFORMER = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 128,
}


def _draw_tokens(run, model, shape):
    tokens = torch.randint(model.config.vocab_size, run.select_scale(shape, (4, 4, 16)))
    return [{"input_ids": ids} for ids in tokens]


def build_llama(run, sizes, shape, dtype=torch.bfloat16):
    """Return a Llama of `sizes`, and tokens of `shape`: (batches, samples, length)."""
    config = transformers.LlamaConfig(**run.select_scale(sizes, _SMALL_TRANSFORMER))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    return model, _draw_tokens(run, model, shape)


def build_bert(run):
    config = transformers.BertConfig(**run.select_scale({}, _SMALL_TRANSFORMER))
    model = transformers.BertForSequenceClassification(config).eval()
    return model, _draw_tokens(run, model, (33, 64, 128))


def build_resnet50(run):
    small = {"embedding_size": 16, "hidden_sizes": [64, 64], "depths": [1, 1]}
    config = transformers.ResNetConfig(num_labels=1000, **run.select_scale({}, small))
    model = transformers.ResNetForImageClassification(config)
    shape = run.select_scale((17, 64, 3, 224, 224), (4, 8, 3, 32, 32))
    batches = [{"pixel_values": images} for images in torch.randn(shape)]
    # The initial BatchNorm statistics would let the activations grow with depth.
    torch.optim.swa_utils.update_bn([batches[0]["pixel_values"]], model)
    return model.eval(), batches
