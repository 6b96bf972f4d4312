"""Compress a timm image classifier on a directory of images.

python examples/vision.py timm/resnet18.a1_in1k images/ OUTPUT_DIR
"""

import sys

import torch

import prunus
from prunus.sources.data import open_data
from prunus.sources.models import open_model


def main(model_name, data_path, output_directory):
    model = open_model(model_name)
    result = prunus.compress(model, open_data(data_path, model), macs=0.7, recover="refit")
    print(result)
    result.save(output_directory)

    compressed = prunus.load(output_directory)
    print(compressed(torch.zeros(1, *compressed.pretrained_cfg["input_size"])).shape)
    return result


if __name__ == "__main__":
    main(*sys.argv[1:])
