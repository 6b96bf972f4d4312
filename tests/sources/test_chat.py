import json

import datasets
import pytest
import tiny_chat
from hypothesis import given, settings
from hypothesis import strategies as st

from prunus.errors import PrunusError
from prunus.pipeline.inputs import read_data
from prunus.sources.chat import tokenize_chat
from prunus.sources.data import open_data

MODEL, TOKENIZER = tiny_chat.build_untrained_model(), tiny_chat.build_tokenizer()
QUESTION = {"role": "user", "content": "w1 w2"}
ANSWER = {"role": "assistant", "content": "w3"}
RENDERED = "[CLS] user w1 w2 [SEP] [CLS] assistant w3 [SEP]"


def decode_batch(batch):
    """Return the text of the first sample of `batch`, and that of its labels."""
    labels = batch.target[0]
    return TOKENIZER.decode(batch.kwargs["input_ids"][0]), TOKENIZER.decode(labels[labels >= 0])


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [QUESTION, ANSWER]},
        {"conversations": [{"from": "Human", "value": "w1 w2"}, {"from": "gpt", "value": "w3"}]},
        {"prompt": "w1 w2", "completion": "w3"},
        {"prompt": [QUESTION], "completion": [ANSWER]},
        {"prompt": [QUESTION], "completion": "w3"},
        {"instruction": "w1", "input": "w2", "output": "w3"},
        {"system": None, "question": "w1 w2", "response": "w3"},
    ],
)
def test_chat_forms_give_the_same_tokens_from_files_and_python(tmp_path, record):
    (tmp_path / "a.jsonl").write_text(json.dumps(record))
    for data in (
        open_data(str(tmp_path / "a.jsonl"), MODEL),
        [record],
        datasets.Dataset.from_list([record]),
    ):
        [batch] = read_data(data, MODEL)
        assert decode_batch(batch) == (RENDERED, "w3 [SEP]")


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.sampled_from(["w1", "w2", "assistant"]), max_size=3), min_size=2))
def test_labels_are_exactly_the_answers_and_their_end_tokens(turns):
    roles = ["user", "assistant"]
    messages = [{"role": roles[i % 2], "content": " ".join(turn)} for i, turn in enumerate(turns)]
    _, labels = tokenize_chat(TOKENIZER, messages)
    labelled = TOKENIZER.convert_ids_to_tokens([label for label in labels if label >= 0])
    assert labelled == [word for turn in turns[1::2] for word in [*turn, "[SEP]"]]


def test_completion_without_a_template_is_labelled_after_its_prompt():
    model = tiny_chat.build_untrained_model(template=None)
    [batch] = read_data([{"prompt": "w1 w2", "completion": "w3"}], model)
    assert decode_batch(batch) == ("w1 w2 w3 [SEP]", "w3 [SEP]")


def test_blocks_of_a_long_chat_without_an_answer_are_dropped():
    [batch] = read_data([{"prompt": "w1 " * 100, "completion": "w3"}], MODEL)
    assert batch.size == 1 and decode_batch(batch)[1] == "w3 [SEP]"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([{"messages": "user: w1"}], "list of messages"),
        ([{"messages": [QUESTION, {"role": "assistant"}]}], "role and content"),
        ([{"prompt": "w1", "completion": " "}], "'completion' is empty"),
        ([{"messages": [QUESTION, ANSWER | {"role": "asistant"}]}], "got 'asistant'"),
        (["w1", 7], "Row 2"),
    ],
)
def test_malformed_rows_are_rejected(data, message):
    with pytest.raises(PrunusError, match=message):
        list(read_data(data, MODEL))
