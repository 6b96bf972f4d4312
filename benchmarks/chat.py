"""SmolLM2-135M-Instruct, its own answers to templated prompts, and the scores of a variant."""

import re

import torch
import torch.nn.functional as F
import transformers

from benchmarks.scoring import IGNORED_LABEL, compute_label_logits
from benchmarks.workloads import (
    SMALL_ENCODER,
    Workload,
    load_transformer,
    read_sentences,
    read_table,
)

MODEL_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
_ANSWER_LENGTH, _BATCH_SIZE, _GENERATION_BATCH_SIZE, _ANSWERED_PROMPT_COUNT = 64, 4, 32, 16
_TEMPLATES = (
    "What do you know about {topic}?",
    "Explain this sentence to a child: {sentence}",
    "Is this film review positive or negative, and why? {review}",
    "Write a short story about {topic}.",
    "Ask two questions about this text: {sentence}",
    "Write a polite reply to this comment: {review}",
    "Give me three tips for learning about {topic}.",
    "What is {number} plus 17? Explain each step.",
)


def _build_prompts(run, split, count):
    """Return `count` prompts from the split `split` of WikiText-2 and of SST-2."""
    text = (run.data / f"wikitext2/{split}.txt").read_text("utf-8")
    topics = re.findall(r"^ = ([^=\n]+) = $", text, re.MULTILINE)
    sentences = [each for each in read_sentences(run, split) if len(each.split()) < 25]
    reviews = [each for each in read_table(run, f"sst2/{split}").sentence if len(each.split()) < 25]
    return [
        _TEMPLATES[index % len(_TEMPLATES)].format(
            topic=topics[index // len(_TEMPLATES) % len(topics)],
            sentence=sentences[index],
            review=reviews[index % len(reviews)],
            number=2 * index + (split == "test"),
        )
        for index in range(count)
    ]


def generate_answers(model, tokenizer, prompts, length=_ANSWER_LENGTH):
    """Return the token ids of the greedy answer to each of `prompts`, lists of token ids."""
    answers, end = [], tokenizer.eos_token_id
    for start in range(0, len(prompts), _GENERATION_BATCH_SIZE):
        batch = {"input_ids": prompts[start : start + _GENERATION_BATCH_SIZE]}
        inputs = tokenizer.pad(batch, padding_side="left", return_tensors="pt")
        output = model.generate(**inputs, max_new_tokens=length, do_sample=False, use_cache=True)
        rows = output[:, inputs["input_ids"].shape[1] :].tolist()
        answers += [ids[: ids.index(end) + 1] if end in ids else ids for ids in rows]
    return answers


def load_chat_workload(run):
    """Return batches of (inputs, labels), in which only the original's answers are labelled."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL_NAME)
    smoke_config = SMALL_ENCODER | {"num_key_value_heads": 2, "head_dim": 8, "num_hidden_layers": 4}
    smoke_config |= {"intermediate_size": 4096}  # so that the embeddings are not most of it
    model = load_transformer(run, transformers.AutoModelForCausalLM, MODEL_NAME, smoke_config)

    def generate_conversations(split, count):
        chats = [[{"role": "user", "content": text}] for text in _build_prompts(run, split, count)]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
        answers = generate_answers(model, tokenizer, prompts, run.select_scale(_ANSWER_LENGTH, 4))
        return list(zip(prompts, answers, strict=True))

    def build_batch(conversations):
        ids = {"input_ids": [prompt + answer for prompt, answer in conversations]}
        inputs = dict(tokenizer.pad(ids, padding_side="right", return_tensors="pt"))
        labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, IGNORED_LABEL)
        for row, (prompt, _) in zip(labels, conversations, strict=True):
            row[: len(prompt)] = IGNORED_LABEL
        return inputs, labels

    def load_batches(split, count):
        pairs = run.load_or_compute(f"chat-{split}", lambda: generate_conversations(split, count))
        return [build_batch(pairs[i : i + _BATCH_SIZE]) for i in range(0, count, _BATCH_SIZE)]

    batches = load_batches("validation", run.select_scale(384, 16))
    test, val_count = load_batches("test", run.select_scale(48, 4)), run.select_scale(4, 1)
    example = {"input_ids": torch.tensor(_extract_prompts(batches[:1])[1:2])}
    example["attention_mask"] = torch.ones_like(example["input_ids"])
    train, val = batches[val_count:], batches[:val_count]
    return Workload("smollm2", model, train, example, val, test, tokenizer=tokenizer)


def _extract_prompts(batches):
    return [
        ids[: (row != IGNORED_LABEL).int().argmax()].tolist()
        for inputs, labels in batches
        for ids, row in zip(inputs["input_ids"], labels, strict=True)
    ]


@torch.no_grad()
def score_chat_model(run, workload, model):
    """Return the KL divergence per answer token on `test`, and statistics of generated answers."""

    def compute_states():  # a hundredth of the size of the logits
        return [
            workload.model.model(**inputs).last_hidden_state[:, :-1][labels[:, 1:] != IGNORED_LABEL]
            for inputs, labels in workload.test
        ]

    states, divergence = run.load_or_compute("chat-test-states", compute_states), 0.0
    for batch, batch_states in zip(workload.test, states, strict=True):
        actual = compute_label_logits(model, *batch)[0].log_softmax(-1)
        expected = workload.model.lm_head(batch_states).log_softmax(-1)
        divergence += F.kl_div(actual, expected, reduction="sum", log_target=True).item()
    prompts = _extract_prompts(workload.test)[:_ANSWERED_PROMPT_COUNT]
    length = run.select_scale(_ANSWER_LENGTH, 6)
    answers = generate_answers(model, workload.tokenizer, prompts, length)
    grams = [[tuple(ids[i : i + 4]) for i in range(len(ids) - 3)] for ids in answers]
    repeated_count = sum(len(each) - len(set(each)) for each in grams)
    return {
        "kl": max(0.0, divergence / sum(map(len, states))),
        "repetition": repeated_count / max(1, sum(map(len, grams))),
        "answers": workload.tokenizer.batch_decode(answers[:4], skip_special_tokens=True),
    }
