"""A tiny chat model that has learned to answer each of 24 questions with six words."""

from functools import cache

import torch
import transformers as hf

from prunus.serialization.source_metadata import set_source_metadata
from prunus.structure.edits import copy_model

WORDS = [f"w{index}" for index in range(40)]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "user", "assistant", "system", *WORDS]
END_ID = VOCABULARY.index("[SEP]")
TEMPLATE = (
    "{% for m in messages %}[CLS] {{ m.role }} {{ m.content }} [SEP] {% endfor %}"
    "{% if add_generation_prompt %}[CLS] assistant {% endif %}"
)
RECORDS = [
    {"prompt": WORDS[index], "completion": " ".join(WORDS[index + 1 : index + 7])}
    for index in range(24)
]


def build_tokenizer(template=TEMPLATE):
    tokenizer = hf.BertTokenizer(
        vocab={word: index for index, word in enumerate(VOCABULARY)},
        eos_token="[SEP]",
        model_input_names=["input_ids", "attention_mask"],
    )
    tokenizer.chat_template = template
    return tokenizer


def build_untrained_model(template=TEMPLATE):
    torch.manual_seed(0)
    config = hf.LlamaConfig(
        vocab_size=len(VOCABULARY),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=48,
        eos_token_id=END_ID,
    )
    model = hf.LlamaForCausalLM(config).eval()
    set_source_metadata(model, processor=build_tokenizer(template))
    return model


def train_model(model, texts, step_count):
    """Train `model` in place on `texts`, which have equal lengths, and return it."""
    token_ids = build_tokenizer()(texts, add_special_tokens=False, return_tensors="pt").input_ids
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(step_count):
        optimizer.zero_grad()
        model(input_ids=token_ids, labels=token_ids).loss.backward()
        optimizer.step()
    return model


@cache
def _train_chat_model():
    chats = [
        f"[CLS] user {record['prompt']} [SEP] [CLS] assistant {record['completion']} [SEP]"
        for record in RECORDS
    ]
    return train_model(build_untrained_model(), chats, 60)


def build_chat_model():
    return copy_model(_train_chat_model())
