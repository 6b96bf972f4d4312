"""Optimum's int8 Whisper for ONNX Runtime. It needs transformers 4, and so a process of its own.

`export CHECKPOINT OUTPUT` writes the files. `serve OUTPUT THREADS FD` answers `generate` calls on
the connection FD until it is closed.
"""

import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import onnxruntime
import torch
from optimum.onnxruntime import AutoQuantizationConfig, ORTModelForSpeechSeq2Seq, ORTQuantizer


def export_model(checkpoint, output_directory):
    float_directory = Path(output_directory).with_name("float")
    model = ORTModelForSpeechSeq2Seq.from_pretrained(checkpoint, export=True)
    model.save_pretrained(float_directory)
    config = AutoQuantizationConfig.avx512_vnni(
        is_static=False, per_channel=True, operators_to_quantize=["MatMul"]
    )
    for file in float_directory.glob("*.onnx"):
        quantizer = ORTQuantizer.from_pretrained(float_directory, file.name)
        quantizer.quantize(config, output_directory, file_suffix="")
    model.generation_config.save_pretrained(output_directory)


def serve_model(directory, threads, descriptor):
    torch.set_num_threads(int(threads))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(threads)
    options.add_session_config_entry("session.force_spinning_stop", "1")
    model = ORTModelForSpeechSeq2Seq.from_pretrained(directory, session_options=options)
    with Connection(int(descriptor)) as connection, suppress(EOFError):
        connection.send("ready")
        while True:
            features, arguments = connection.recv()
            connection.send(model.generate(torch.from_numpy(features), **arguments).numpy())


if __name__ == "__main__":
    {"export": export_model, "serve": serve_model}[sys.argv[1]](*sys.argv[2:])
