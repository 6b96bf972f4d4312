"""Compress a CTC speech recogniser on audio with transcripts.

python examples/speech.py facebook/wav2vec2-base-960h clips.parquet OUTPUT_DIR
"""

import sys

import numpy as np
from transformers import AutoProcessor

import prunus
from prunus.sources.data import open_data
from prunus.sources.models import open_model


def main(model_name, data_path, output_directory):
    model = open_model(model_name)
    result = prunus.compress(model, open_data(data_path, model), macs=0.8, recover="refit")
    print(result)
    result.save(output_directory)

    processor = AutoProcessor.from_pretrained(output_directory)
    compressed = prunus.load(output_directory)
    silence = processor(np.zeros(16_000), sampling_rate=16_000, return_tensors="pt")
    print(processor.batch_decode(compressed(**silence).logits.argmax(-1)))
    return result


if __name__ == "__main__":
    main(*sys.argv[1:])
