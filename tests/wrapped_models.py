"""Small models with a lower resolution, merged tokens or a first-token block."""

import timm
import torch
import transformers
from zoo import BLOCKS, TEXT, ModelSpec, make_image_generator, make_text_inputs

from prunus.data.batch import Batch
from prunus.structure.edits import Edits, create_edited_copy
from prunus.transforms.dead_computation import find_dead_computation_options
from prunus.transforms.resolution import find_resolution_options
from prunus.transforms.token_merging import find_token_merging_options


def build_cnn():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
    return transformers.ResNetForImageClassification(config)


def build_vit(**options):
    sizes = {"img_size": 32, "patch_size": 4, "embed_dim": 48, "depth": 3, "num_classes": 10}
    return timm.create_model("vit_tiny_patch16_224", **sizes | options)


def build_transformers_vit():
    sizes = {"image_size": 32, "patch_size": 4, "num_labels": 10, "num_hidden_layers": 3}
    return transformers.ViTForImageClassification(transformers.ViTConfig(**BLOCKS | sizes))


def build_bert():
    config = transformers.BertConfig(initializer_range=0.2, **TEXT | BLOCKS)
    return transformers.BertForSequenceClassification(config)


SPECS = {
    "cnn": ModelSpec(build_cnn, make_image_generator(48)),
    "vit": ModelSpec(build_vit, make_image_generator(32)),
    "transformers_vit": ModelSpec(build_transformers_vit, make_image_generator(32)),
    "bert": ModelSpec(build_bert, lambda n: ((), make_text_inputs(n))),
}


def make_batch(name, size):
    """Return `size` random samples for the model `name` of `SPECS`."""
    return Batch(*SPECS[name].make_inputs(size), size=size)


def find_options(find, model, batch):
    """Return the options that the function `find` gives for `model` and `batch`."""
    return find(model.eval(), [batch], batch.slice_samples(0, 1))


def build_wrapped_model(name):
    """Return the model `name` of `SPECS`, and a copy with the middle option of each transform."""
    model, batch, edits = SPECS[name].build_model(), make_batch(name, 2), Edits()
    for find in (
        find_resolution_options,
        find_token_merging_options,
        find_dead_computation_options,
    ):
        if options := find_options(find, model, batch):
            edits = edits.compose_with(options[len(options) // 2])
    assert edits.wrappers
    return model, create_edited_copy(model, edits)


@torch.no_grad()
def compute_logits(model, batch):
    """Return the logits of `model` on `batch`."""
    output = batch.call_model(model)
    return getattr(output, "logits", output)
