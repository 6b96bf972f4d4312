import json

import pytest
import tiny_sources as tiny
import torch
import transformers as hf

import prunus
from prunus.errors import PrunusError
from prunus.serialization.source_metadata import set_source_metadata
from prunus.sources.data import open_data
from prunus.sources.options import DataOptions

TEXTS = ["bad", "a film", "good film", "a good good bad film"]
GPT2_OPTIONS = {"n_positions": 16, "bos_token_id": 2, "eos_token_id": 3, **tiny.SIZES}
BERT_OPTIONS = {"intermediate_size": 16, "max_position_embeddings": 16, **tiny.SIZES}
XLNET_OPTIONS = {"d_model": 16, "n_layer": 1, "n_head": 2, "d_inner": 16, "pad_token_id": 0}


def build_model(model_class, config_options, input_names=("attention_mask",), **tokenizer_options):
    torch.manual_seed(0)
    config = model_class.config_class(
        vocab_size=len(tiny.WORDS), initializer_range=0.5, **config_options
    )
    tokenizer = hf.BertTokenizer(
        vocab={word: index for index, word in enumerate(tiny.WORDS)},
        model_input_names=["input_ids", *input_names],
        **tokenizer_options,
    )
    model = model_class(config).eval()
    set_source_metadata(model, processor=tokenizer)
    return model, tokenizer


def read_records(directory, model, records):
    (directory / "a.json").write_text(json.dumps(records))
    return list(open_data(str(directory / "a.json"), model))


@pytest.mark.parametrize(
    ("model_class", "config_options", "side", "expected_sizes"),
    [
        (hf.GPT2ForSequenceClassification, GPT2_OPTIONS | {"pad_token_id": 4}, "right", [4]),
        (hf.GPT2ForSequenceClassification, GPT2_OPTIONS | {"pad_token_id": 4}, "left", [4]),
        (hf.GPT2ForSequenceClassification, GPT2_OPTIONS, "right", [1, 1, 1, 1]),
        (hf.XLNetForSequenceClassification, XLNET_OPTIONS, "left", [4]),
        (hf.FNetForSequenceClassification, BERT_OPTIONS, "right", [1, 2, 1]),
    ],
)
@torch.no_grad()
def test_batched_logits_equal_unbatched(
    tmp_path, model_class, config_options, side, expected_sizes
):
    input_names = () if model_class is hf.FNetForSequenceClassification else ("attention_mask",)
    model, tokenizer = build_model(model_class, config_options, input_names, padding_side=side)
    batches = read_records(tmp_path, model, [{"text": text} for text in TEXTS])
    assert [batch.size for batch in batches] == expected_sizes
    expected = [model(**tokenizer(text, return_tensors="pt")).logits for text in TEXTS]
    actual = [batch.call_model(model).logits for batch in batches]
    torch.testing.assert_close(torch.cat(actual), torch.cat(expected), atol=1e-4, rtol=1e-4)


def test_tags_given_as_classes_are_scored_by_entity_f1(tmp_path):
    model, _ = build_model(hf.BertForTokenClassification, BERT_OPTIONS | {"num_labels": 3})
    model.classifier.bias.data[1] = 99  # Every word is predicted to be an entity.
    (tmp_path / "a.csv").write_text("tokens,tags\na good film,B-X B-X I-X")
    data = open_data(str(tmp_path / "a.csv"), model, DataOptions(classes=["O", "B-X", "I-X"]))
    assert prunus.evaluate(model, data) == {"score": 40, "metric": "entity F1", "rows": 1}


def test_columns_named_after_the_classes_are_labels(tmp_path):
    model, _ = build_model(
        hf.BertForSequenceClassification, BERT_OPTIONS | {"id2label": {0: "a", 1: "b", 2: "c"}}
    )
    [batch] = read_records(tmp_path, model, [{"text": "film", "c": 1, "b": True, "a": 0}])
    assert batch.target.tolist() == [[0, 1, 1]]


def test_chat_messages_use_the_template_or_are_rejected(tmp_path):
    model, tokenizer = build_model(hf.GPT2LMHeadModel, GPT2_OPTIONS)
    records = [
        {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "good"}]},
        {"messages": [{"from": "human", "value": "bad film"}, {"from": "gpt", "value": "a"}]},
    ]
    with pytest.raises(PrunusError, match="chat template"):
        read_records(tmp_path, model, records)
    tokenizer.chat_template = (
        "{% for m in messages %}{{ '[CLS]' if m.role == 'user' else '[SEP]' }} "
        "{{ m.content }} {% endfor %}"
    )
    [batch] = read_records(tmp_path, model, records)
    assert batch.kwargs["input_ids"].tolist() == [[2, 5, 3, 6, 0], [2, 7, 8, 3, 5]]
    with pytest.raises(PrunusError, match="must hold text"):
        read_records(tmp_path, model, [{"text": {"en": "a film"}}])


def test_squad_answers_become_token_spans(tmp_path):
    model, tokenizer = build_model(hf.BertForQuestionAnswering, BERT_OPTIONS)

    def build_paragraph(context, *answers):
        spans = [{"text": text, "answer_start": context.index(text)} for text in answers]
        return {"context": context, "qas": [{"question": "a", "answers": spans}]}

    paragraphs = [
        build_paragraph("good"),
        build_paragraph("a bad films a", "bad films", "films"),
        build_paragraph(f"{'a ' * 30}good film{' a' * 30}", "good film"),
    ]
    [batch] = read_records(tmp_path, model, {"data": [{"paragraphs": paragraphs}]})
    answers = [
        [tokenizer.decode(ids[start : end + 1]) for start, end in spans if start >= 0]
        for ids, spans in zip(batch.kwargs["input_ids"], batch.target, strict=True)
    ]
    assert answers == [["[CLS]"], ["bad films", "films"], ["good film"]]
    scores = prunus.evaluate(model, [batch])
    assert (scores["metric"], scores["rows"]) == ("F1", 3)
    record = {"question": "a", "context": "a film", "answers": {"text": ["a"], "answer_start": [2]}}
    with pytest.raises(PrunusError, match="answer_start=2"):
        read_records(tmp_path, model, [record])
