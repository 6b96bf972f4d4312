"""Pretrained classifiers and their data, as batches of (inputs, labels).

A smoke run gets few samples, and a small random model of the same class.
"""

import io
import random
from dataclasses import dataclass

import pandas as pd
import timm
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import cifar
from benchmarks.case import CACHE_DIRECTORY  # noqa: F401

SMOKE_SAMPLE_COUNT = 48
SMALL_ENCODER = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


@dataclass
class Workload:
    name: str  # the key of the original's cached outputs
    model: torch.nn.Module
    train: object
    example: object  # the inputs that MACs and latency are measured on
    val: object = None  # selects the model
    test: object = None  # only scored, and disjoint from `val`
    validation: object = None  # scored by cases that select nothing; may overlap `val` and `test`
    tokenizer: object = None


def load_transformer(run, model_class, name, smoke_config):
    """Return the float32 checkpoint `name`, or for a smoke run random weights in `smoke_config`."""
    if run.smoke:
        torch.manual_seed(0)
        config = transformers.AutoConfig.from_pretrained(name, **smoke_config)
        return model_class.from_config(config, dtype=torch.float32).eval()
    return model_class.from_pretrained(name, dtype=torch.float32).eval()


def load_timm_resnet(run, name, **options):
    torch.manual_seed(0)
    smoke_options = {
        "layers": (1, 1, 1, 1),
        "channels": (64, 64, 128, 128),
        "zero_init_last": False,
    }
    options |= run.select_scale({"pretrained": True}, smoke_options)
    return timm.create_model(name, **options).eval()


def read_table(run, name):
    return pd.read_parquet(run.data / f"{name}.parquet")[
        : run.select_scale(None, SMOKE_SAMPLE_COUNT)
    ]


def sample_rows(table, count):
    return table.sample(min(count or len(table), len(table)), random_state=0)


def read_sentences(run, split):
    """Return the sentences of WikiText-2's `split`, shuffled and without duplicates."""
    lines = (run.data / f"wikitext2/{split}.txt").read_text("utf-8").splitlines()
    parts = (text.strip() for line in lines if "=" not in line for text in line.split(" . "))
    sentences = list(dict.fromkeys(text for text in parts if len(text.split()) > 3))
    return random.Random(0).sample(sentences, len(sentences))


def load_distilbert(run, train_count=None):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def encode_sentences(sentences, **options):
        tokens = tokenizer(sentences, return_tensors="pt", **options)
        return {key: tokens[key] for key in ("input_ids", "attention_mask")}

    def build_batches(table):
        table = table.sort_values(
            "sentence", key=lambda s: list(map(len, tokenizer(list(s))["input_ids"]))
        )
        parts = [table[start : start + 32] for start in range(0, len(table), 32)]
        random.Random(0).shuffle(parts)
        return [
            (encode_sentences(list(p.sentence), padding=True), torch.tensor(list(p.label)))
            for p in parts
        ]

    train, val, test = (read_table(run, f"sst2/{s}") for s in ("train", "validation", "test"))
    smoke_config = {"dim": 32, "hidden_dim": 64, "n_layers": 2, "n_heads": 8}
    return Workload(
        "distilbert",
        load_transformer(run, transformers.AutoModelForSequenceClassification, name, smoke_config),
        build_batches(sample_rows(train, train_count)),
        encode_sentences([" ".join(train.sentence[:20])], truncation=True, max_length=64),
        val=(val_batches := build_batches(val)),
        test=build_batches(test),
        validation=val_batches,
    )


class ImageBatches:
    """Decodes images lazily, so that only the samples that a tool retains use memory."""

    def __init__(self, table, transform):
        self.table, self.transform = table, transform

    def __iter__(self):
        for start in range(0, len(self.table), 16):
            part = self.table[start : start + 16]
            images = (Image.open(io.BytesIO(image["bytes"])).convert("RGB") for image in part.image)
            yield torch.stack(list(map(self.transform, images))), torch.tensor(list(part.label))


def _load_imagenet(run, name, model, transform, train_count=None, split_count=None, count=None):
    """`split_count` limits `val` and `test`, the even and odd rows. `count` limits `validation`."""
    train = ImageBatches(sample_rows(read_table(run, "imagenet/train"), train_count), transform)
    table = read_table(run, "imagenet/validation")
    tables = table[::2][:split_count], table[1::2][:split_count], sample_rows(table, count)
    splits = (ImageBatches(each, transform) for each in tables)
    return Workload(name, model, train, next(iter(train))[0][:1], *splits)


def load_imagenet_resnet(run, name="resnet50.a1_in1k", train_count=None):
    model = load_timm_resnet(run, name)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return _load_imagenet(run, name, model, transform, train_count)


def load_vit(run):
    name = "google/vit-base-patch16-224"
    smoke_config = SMALL_ENCODER | {"intermediate_size": 512}
    model = load_transformer(run, transformers.AutoModelForImageClassification, name, smoke_config)
    processor = transformers.AutoImageProcessor.from_pretrained(name)

    def transform_image(image):
        return processor(image, return_tensors="pt")["pixel_values"][0]

    return _load_imagenet(run, "vit-b", model, transform_image, split_count=400, count=600)


def _load_cifar(run, name, model, size):
    def load_split(split):
        count = run.select_scale(None, SMOKE_SAMPLE_COUNT)
        images, labels = cifar.load_images(run.data / "cifar10", split, count).tensors
        return TensorDataset(F.interpolate(images, size, mode="bilinear"), labels)

    train, unseen = load_split("train"), load_split("test")
    parts = unseen[::2], unseen[1::2], unseen[:]
    splits = (DataLoader(TensorDataset(*part), 100) for part in parts)
    loader = DataLoader(train, 32, shuffle=True, generator=torch.Generator().manual_seed(0))
    return Workload(name, model, loader, train[:1][0], *splits)


def load_cifar_resnet56(run):
    model = cifar.load_resnet(run.data / "cifar10", run.select_scale(56, 20))
    return _load_cifar(run, "resnet56", model, 32)


def load_cifar_resnet18(run):
    """Return an ImageNet ResNet-18, fine-tuned for one epoch on CIFAR-10 at 64 pixels."""
    model = load_timm_resnet(run, "resnet18.tv_in1k", num_classes=10)
    workload = _load_cifar(run, "resnet18-cifar", model, 64)

    def train_weights():
        loader = DataLoader(workload.train.dataset, 64, shuffle=True)
        optimizer = torch.optim.Adam(model.train().parameters(), fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-4, len(loader), pct_start=0.1)
        for images, labels in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(images), labels).backward()
            optimizer.step()
            schedule.step()
        return model.state_dict()

    model.load_state_dict(run.load_or_compute("resnet18-cifar-weights", train_weights))
    model.eval()
    return workload
