"""Tiny random models saved as Hugging Face directories, and data files for them."""

import json

import numpy as np
import soundfile
import timm
import torch
import transformers as hf
from PIL import Image

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "good", "bad", "film", "##s", ","]
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def save_model(directory, model_class, config, processor):
    torch.manual_seed(0)
    model_class(config).save_pretrained(directory)
    processor.save_pretrained(directory)
    return str(directory)


def save_text_model(directory, model_class=hf.BertForSequenceClassification, **config_options):
    config = hf.BertConfig(
        vocab_size=len(WORDS),
        intermediate_size=128,
        max_position_embeddings=32,
        id2label={0: "POSITIVE", 1: "NEGATIVE"},
        **SIZES,
        **config_options,
    )
    return save_model(
        directory, model_class, config, hf.BertTokenizer(vocab={w: i for i, w in enumerate(WORDS)})
    )


def write_text_file(path, row_count=24):
    lines = [
        f"a {'good ' * (row % 5)}film,{['positive', 'negative'][row % 2]}"
        for row in range(row_count)
    ]
    path.write_text("\n".join(["text,label", *lines]))
    return str(path)


def save_image_model(directory):
    torch.manual_seed(0)
    model = timm.create_model("test_resnet", num_classes=2)
    model.pretrained_cfg["input_size"] = (3, 32, 32)
    names = {"label_names": ["zebra", "ant"]}
    timm.models._hub.save_for_hf(model, directory, model_config=names, safe_serialization=True)
    return str(directory)


def write_image_directory(directory, names=("ant", "zebra"), images_per_class=6):
    rng = np.random.default_rng(0)
    for name in names:
        (directory / name).mkdir(parents=True)
        for index in range(images_per_class):
            pixels = rng.integers(256, size=(40, 48, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(directory / name / f"{index}.PNG")
    return str(directory)


def save_speech_model(directory, model_class=hf.Wav2Vec2ForCTC):
    directory.mkdir()
    letters = {c: i for i, c in enumerate(["<pad>", "<s>", "</s>", "<unk>", "|", "A", "B"])}
    (directory / "vocab.json").write_text(json.dumps(letters))
    tokenizer = hf.Wav2Vec2CTCTokenizer(str(directory / "vocab.json"))
    config = hf.Wav2Vec2Config(
        vocab_size=len(letters),
        intermediate_size=256,
        id2label={0: "zebra", 1: "ant"},
        conv_dim=(8, 8),
        conv_kernel=(10, 8),
        conv_stride=(10, 8),
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        **SIZES,
    )
    processor = hf.Wav2Vec2Processor(hf.Wav2Vec2FeatureExtractor(), tokenizer)
    return save_model(directory, model_class, config, processor)


def write_speech_file(path):
    rng = np.random.default_rng(0)
    for index in range(6):
        soundfile.write(path.with_name(f"{index}.wav"), rng.uniform(-0.5, 0.5, (1600, 2)), 8000)
    path.write_text("\n".join(["file_name,text", *(f"{index}.wav,abba b." for index in range(6))]))
    return str(path)


def write_audio_directory(directory):
    rng = np.random.default_rng(0)
    for name in ("ant", "zebra"):
        (directory / name).mkdir(parents=True)
        for index in range(4):
            soundfile.write(directory / name / f"{index}.FLAC", rng.uniform(-0.5, 0.5, 2400), 22050)
    return str(directory)


def save_generative_model(directory, model_class):
    """Save a model of `model_class`, a GPT-2 or T5 class, and return its directory."""
    ids = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3, "decoder_start_token_id": 0}
    sizes = {"n_positions": 32, "n_inner": 128, "d_kv": 8, "d_ff": 128, "num_decoder_layers": 1}
    config = model_class.config_class(vocab_size=len(WORDS), **SIZES, **sizes, **ids)
    tokenizer = hf.BertTokenizer(
        vocab={word: index for index, word in enumerate(WORDS)},
        eos_token="[SEP]",
        model_input_names=["input_ids", "attention_mask"],
    )
    return save_model(directory, model_class, config, tokenizer)


def write_summary_file(path):
    rows = ({"document": f"a {'good ' * row}film", "summary": "good film"} for row in range(12))
    path.write_text("\n".join(map(json.dumps, rows)))
    return str(path)


def save_detection_model(directory):
    config = hf.YolosConfig(
        intermediate_size=128,
        image_size=[32, 32],
        num_detection_tokens=4,
        id2label={0: "zebra", 1: "ant"},
        **SIZES,
    )
    processor = hf.YolosImageProcessor(size={"shortest_edge": 32, "longest_edge": 48})
    return save_model(directory, hf.YolosForObjectDetection, config, processor)


def write_coco_file(path):
    write_image_directory(path.parent, names=["images"])
    content = {
        "images": [{"id": index, "file_name": f"{index}.PNG"} for index in range(6)],
        "categories": [{"id": 7, "name": "ant"}],
        "annotations": [
            {"image_id": i, "category_id": 7, "bbox": [12, 0, 24, 20]} for i in range(5)
        ],
    }
    path.write_text(json.dumps(content))
    return str(path)
