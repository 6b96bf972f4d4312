"""The models and data of the named methods' benchmark."""

import io
import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import soundfile
import transformers
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import cifar
from prunus.serialization.source_metadata import set_source_metadata

_IMAGE_SIZE = {"shortest_edge": 480, "longest_edge": 800}


@dataclass(frozen=True)
class Workload:
    model: nn.Module
    train: Any  # a DataLoader or a list of batches
    test: Any


def load_cifar_resnet(depth: int, data: Path) -> Workload:
    """Return a CIFAR-10 ResNet and the odd test rows. The even rows select settings."""
    train, test = (cifar.load_images(data / "cifar10", split) for split in ("train", "test"))
    loaders = DataLoader(train, 32), DataLoader(TensorDataset(*test[1::2]), 100)
    return Workload(cifar.load_resnet(data / "cifar10", depth), *loaders)


def _load_model(name: str, head: str) -> tuple[Any, Any]:
    model = getattr(transformers, f"AutoModelFor{head}").from_pretrained(name).eval()
    processor = transformers.AutoProcessor.from_pretrained(name)
    set_source_metadata(model, name=name, processor=processor)
    return model, processor


def load_distilbert(data: Path) -> Workload:
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model, tokenizer = _load_model(name, "SequenceClassification")

    def load_batches(split: str) -> list[dict[str, Any]]:
        table = pd.read_parquet(data / "sst2" / f"{split}.parquet")
        table, batches = table.sort_values("sentence", key=lambda texts: texts.str.len()), []
        for start in range(0, len(table), 32):
            part = table[start : start + 32]
            tokens = tokenizer(part["sentence"].tolist(), padding=True, return_tensors="pt")
            inputs = {key: tokens[key] for key in ("input_ids", "attention_mask")}
            labels = inputs["input_ids"].new_tensor(part["label"].tolist())
            batches.append(inputs | {"labels": labels})
        return random.Random(0).sample(batches, len(batches))

    return Workload(model, load_batches("train"), load_batches("test"))


def load_wav2vec2(data: Path) -> Workload:
    """Return wav2vec2 on LibriSpeech, with the speakers split evenly into train and test."""
    model, processor = _load_model("facebook/wav2vec2-base-960h", "CTC")
    table = pd.read_parquet(data / "librispeech" / "test_other.parquet")
    is_train = table["speaker_id"].isin(sorted(table["speaker_id"].unique())[::2])

    def encode_clip(clip: Any) -> dict[str, Any]:
        samples, rate = soundfile.read(io.BytesIO(clip.audio["bytes"]), dtype="float32")
        return dict(
            processor(audio=samples, text=clip.text, sampling_rate=rate, return_tensors="pt")
        )

    parts = table[is_train], table[~is_train]
    return Workload(model, *(list(map(encode_clip, part.itertuples())) for part in parts))


def load_detr(data: Path) -> Workload:
    model, processor = _load_model("facebook/detr-resnet-50", "ObjectDetection")

    def load_batches(split: str) -> list[dict[str, Any]]:
        coco, batches = json.loads((data / "coco" / f"{split}.json").read_bytes()), []
        for entry in coco["images"]:
            image = Image.open(data / "coco" / "images" / entry["file_name"]).convert("RGB")
            boxes = [box for box in coco["annotations"] if box["image_id"] == entry["id"]]
            annotations = {"image_id": entry["id"], "annotations": boxes}
            inputs = processor(
                image, annotations=annotations, size=_IMAGE_SIZE, return_tensors="pt"
            )
            batches.append(dict(inputs) | {"labels": [dict(each) for each in inputs["labels"]]})
        return batches

    return Workload(model, load_batches("train"), load_batches("validation"))
