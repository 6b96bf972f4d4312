import datasets
import numpy as np
import pytest
import soundfile
import tiny_sources as tiny
import torch
import transformers as hf
from PIL import Image

from prunus.errors import PrunusError
from prunus.sources.data import open_data
from prunus.sources.labels import ClassMap
from prunus.sources.media import read_audio, read_image
from prunus.sources.models import open_model
from prunus.sources.options import DataOptions


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return open_model(tiny.save_text_model(tmp_path_factory.mktemp("bert")))


def read_batches(path, model, content=None, **options):
    if content is not None:
        path.write_bytes(content.encode())
    return list(open_data(str(path), model, DataOptions(**options)))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "text,label\nbad,1\na good film,0\n"),
        ("a.CSV", "\ufeffText;LABEL\r\nbad;Negative\r\n;\r\n\r\na good film;positive\r\n"),
        ("a.csv", "My reviews,\n\nsentence,label\nbad,1.0\na good film,0\n"),
        ("a.tsv", "label\ttext\n1\tbad\n0\ta good film"),
        ("a.jsonl", '{"text": "bad", "label": 1}\n\n{"text": "a good film", "label": "POSITIVE"}'),
    ],
)
def test_file_dialects_give_the_same_batch(tmp_path, bert, name, content):
    [batch] = read_batches(tmp_path / name, bert, content)
    assert batch.kwargs["input_ids"].tolist() == [[2, 7, 3, 0, 0], [2, 5, 6, 8, 3]]
    assert batch.target.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("text,label\ngood, bad,1", "line 2"),
        ("text,label\ngood,happy", "'happy' is not among"),
        ("text,label\ngood,2", "not a class id"),
        ("text,label\ngood,1\nbad,", "row 2"),
        ("words,label\ngood,1", "--input-column"),
        ("text,label\n", "empty"),
    ],
)
def test_errors_name_the_cause(tmp_path, bert, content, cause):
    with pytest.raises(PrunusError, match=cause):
        read_batches(tmp_path / "a.csv", bert, content)


def test_pairs_and_long_texts(tmp_path, bert):
    [batch] = read_batches(tmp_path / "a.csv", bert, f"premise,hypothesis\n{'good ' * 99},bad")
    assert batch.kwargs["input_ids"].shape == (1, 32)
    assert batch.kwargs["token_type_ids"][0, -2:].tolist() == [1, 1]


def test_words_are_tagged_on_their_first_token(tmp_path):
    model = open_model(tiny.save_text_model(tmp_path / "m", hf.BertForTokenClassification))
    [batch] = read_batches(
        tmp_path / "a.jsonl", model, '{"tokens": ["films", "a"], "ner_tags": [1, 0]}'
    )
    assert batch.target.tolist() == [[-100, 1, -100, 0, -100]]


def test_dataset_class_order_is_translated(tmp_path, bert):
    data = datasets.Dataset.from_dict({"text": ["bad", "a film"], "label": [0, 1]})
    data = data.cast_column("label", datasets.ClassLabel(names=["negative", "positive"]))
    data.to_parquet(tmp_path / "a.parquet")
    data.save_to_disk(tmp_path / "saved")
    for name in ("a.parquet", "saved"):
        assert read_batches(tmp_path / name, bert)[0].target.tolist() == [1, 0]


def test_class_directories_follow_model_order(tmp_path):
    model, images = open_model(tiny.save_image_model(tmp_path / "m")), tmp_path / "images"
    tiny.write_image_directory(images, images_per_class=1)
    (images / "ant" / ".DS_Store").write_text("stray")
    assert read_batches(images, model)[0].target.tolist() == [1, 0]
    (images / "ant" / "broken.jpg").write_text("not an image")
    with pytest.raises(PrunusError, match=r"broken\.jpg"):
        read_batches(images, model)


def test_coco_boxes_and_categories(tmp_path):
    tiny.write_coco_file(tmp_path / "a.json")
    batches = read_batches(
        tmp_path / "a.json", open_model(tiny.save_detection_model(tmp_path / "m"))
    )
    [target] = batches[0].target
    assert target["class_labels"].tolist() == [1]
    torch.testing.assert_close(target["boxes"], torch.tensor([[0.5, 0.25, 0.5, 0.5]]))
    assert len(batches[5].target[0]["boxes"]) == 0


@pytest.mark.parametrize("mode", ["L", "RGBA", "CMYK"])
def test_images_are_exif_transposed_and_rgb(tmp_path, mode):
    name = "a.png" if mode == "RGBA" else "a.jpg"
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (8, 4), (90, 90, 90)).convert(mode).save(tmp_path / name, exif=exif)
    pixels = np.asarray(read_image(name, tmp_path))
    assert pixels.shape == (8, 4, 3)
    np.testing.assert_allclose(pixels, 90, atol=2)


def test_stereo_audio_is_mixed_and_resampled(tmp_path):
    def generate_tone(sampling_rate):
        return np.sin(2 * np.pi * 200 * np.arange(sampling_rate) / sampling_rate) / 2

    soundfile.write(tmp_path / "a.wav", np.stack([generate_tone(44_100)] * 2, axis=1), 44_100)
    waveform = read_audio("a.wav", tmp_path, 16_000)
    np.testing.assert_allclose(waveform[50:-50], generate_tone(16_000)[50:-50], atol=2e-3)


@pytest.mark.parametrize(
    ("names", "label", "expected"),
    [
        (["tea", "caf\u00e9"], "Cafe\u0301", 1),
        (["1", "0"], "1.0", 0),
        (["1", "0"], True, 0),
        (["1.0", "0.0"], 0, 1),
        (["no", "yes"], "TRUE", 1),
        (["true", "false"], True, 0),
        (["1", "0", "-1"], "-1", 2),
        (["no", "yes"], "\u22121", -1),
        (["A", "A-"], "A-", 1),
    ],
)
def test_labels_map_to_class_ids(names, label, expected):
    assert ClassMap(names).get_id(label) == expected


@pytest.mark.parametrize("label", [0, "0.5", -1])
def test_number_outside_numeric_class_names_is_rejected(label):
    with pytest.raises(PrunusError, match="--classes"):
        ClassMap(["1", "2", "3"]).get_id(label)


def test_files_are_concatenated_and_drawn_in_the_requested_order(tmp_path):
    (tmp_path / "a.csv").write_text(",x,y,label\n0,1.5,-2e3,1\n1,3,True,0\n")
    (tmp_path / "b.csv").write_text("label,y,x\n2,6,5\n")
    data = open_data(str(tmp_path / "*.csv"), torch.nn.Linear(2, 3))
    [batch] = data.load_batches([2, 0, 1])
    assert batch.args[0].tolist() == [[5, 6], [1.5, -2000], [3, 1]]
    assert batch.target.tolist() == [2, 1, 0]


def test_single_output_model_gets_float_labels(tmp_path):
    content = "x,price\n1,250\n2,-3.5"
    [batch] = read_batches(tmp_path / "a.csv", torch.nn.Linear(1, 1), content, label_column="price")
    assert batch.target.tolist() == [250, -3.5]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("x,y,label\n1,2,0\n3,red,1", "row 2: column 'y' must be a finite number.*'red'"),
        ("x;y;label\n1,5;2,5;0", "column 'x' must be a finite number.*'1,5'"),
        ("x,y,label\n1,2,0\n3,,1", "row 2: column 'y' is empty"),
        ("id,x,y,label\n7,1,2,0", "3 input columns are 'id', 'x', 'y'"),
        ("1,2,0\n3,4,1", "Add a header"),
    ],
)
def test_numeric_errors_name_the_cause(tmp_path, content, cause):
    with pytest.raises(PrunusError, match=cause):
        read_batches(tmp_path / "a.csv", torch.nn.Linear(2, 2), content)


@pytest.mark.parametrize(
    "content",
    [
        'text,labels\nbad,negative\na film,"positive, negative"\na good film,',
        'text,labels\nbad,[1]\na film,"[0, 1]"\na good film,[]',
        'text,labels\nbad,"[0, 1]"\na film,"[1, 1]"\na good film,"[0, 0]"',
        "text,negative,positive\nbad,1,0\na film,1,1\na good film,0,0",
    ],
)
def test_multi_label_layouts(tmp_path, bert, monkeypatch, content):
    monkeypatch.setattr(bert.config, "problem_type", "multi_label_classification")
    [batch] = read_batches(tmp_path / "a.csv", bert, content)
    assert batch.target.tolist() == [[0, 1], [1, 1], [0, 0]]


def test_segmentation_mask_follows_the_processor(tmp_path):
    sizes = {"depths": [1], "sr_ratios": [1], "hidden_sizes": [8], "num_attention_heads": [1]}
    config = hf.SegformerConfig(num_encoder_blocks=1, decoder_hidden_size=8, **sizes)
    processor = hf.SegformerImageProcessor(size={"height": 8, "width": 8}, do_reduce_labels=True)
    model_class = hf.SegformerForSemanticSegmentation
    model = open_model(tiny.save_model(tmp_path / "model", model_class, config, processor))
    Image.new("RGB", (16, 16)).save(tmp_path / "a.png")
    Image.fromarray(np.tile(np.uint8([0] * 8 + [2] * 8), (16, 1))).save(tmp_path / "mask.png")
    [batch] = read_batches(tmp_path / "a.csv", model, "image,mask\na.png,mask.png")
    assert batch.target.tolist() == [[[255] * 4 + [1] * 4] * 8]
    with pytest.raises(PrunusError, match="mode RGB"):
        read_batches(tmp_path / "a.csv", model, "image,mask\na.png,a.png")


def test_audio_directory_uses_its_metadata(tmp_path):
    model = open_model(tiny.save_speech_model(tmp_path / "model"))
    (tmp_path / "data" / "test").mkdir(parents=True)
    tiny.write_speech_file(tmp_path / "data" / "test" / "metadata.csv")
    for spec in ("data/test", "data@test"):
        batches = read_batches(tmp_path / spec, model)
        assert [batch.target.tolist() for batch in batches] == [[[5, 6, 6, 5, 4, 6]]] * 6
    with pytest.raises(PrunusError, match="metadata"):
        read_batches(tmp_path / "data", model)
