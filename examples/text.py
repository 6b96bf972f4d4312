"""Compress a text classifier and use it in a pipeline.

python examples/text.py MODEL reviews.csv OUTPUT_DIR

MODEL is, for example, distilbert/distilbert-base-uncased-finetuned-sst-2-english.
"""

import sys

from transformers import AutoTokenizer, pipeline

import prunus
from prunus.sources.data import open_data
from prunus.sources.models import open_model


def main(model_name, data_path, output_directory):
    model = open_model(model_name)
    result = prunus.compress(model, open_data(data_path, model), macs=0.5, recover="refit")
    print(result)
    result.save(output_directory)

    tokenizer = AutoTokenizer.from_pretrained(output_directory)
    classifier = pipeline(
        "text-classification", model=prunus.load(output_directory), tokenizer=tokenizer
    )
    print(classifier("a good film"))
    return result


if __name__ == "__main__":
    main(*sys.argv[1:])
