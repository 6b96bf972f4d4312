"""Compress an object detector on COCO annotations.

python examples/detection.py facebook/detr-resnet-50 annotations.json OUTPUT_DIR
"""

import sys

from PIL import Image
from transformers import AutoImageProcessor, pipeline

import prunus
from prunus.sources.data import open_data
from prunus.sources.models import open_model


def main(model_name, data_path, output_directory):
    model = open_model(model_name)
    result = prunus.compress(model, open_data(data_path, model), macs=0.8, recover="refit")
    print(result)
    result.save(output_directory)

    processor = AutoImageProcessor.from_pretrained(output_directory)
    detector = pipeline(
        "object-detection", model=prunus.load(output_directory), image_processor=processor
    )
    print(detector(Image.new("RGB", (64, 64))))
    return result


if __name__ == "__main__":
    main(*sys.argv[1:])
