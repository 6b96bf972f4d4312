"""Whisper within one point of word error rate, timed and scored through `generate`."""

import io
import os
import re
import subprocess
import sys
from functools import partial
from multiprocessing import Pipe
from pathlib import Path

import pandas as pd
import soundfile
import torch
import transformers
from torchmetrics.functional.text import word_error_rate

import prunus
from benchmarks.case import CACHE_DIRECTORY, Case
from benchmarks.model_files import load_model, save_module, save_result
from benchmarks.scoring import IGNORED_LABEL
from benchmarks.tables import LATENCY_COLUMNS
from benchmarks.workloads import Workload, load_transformer

_MODEL_NAME, _BATCH_SIZE = "openai/whisper-tiny", 4
_GENERATION_OPTIONS = {"language": "en", "task": "transcribe", "max_new_tokens": 128}
_OPTIMUM_PACKAGES = CACHE_DIRECTORY / "optimum"
_OPTIMUM_WORKER = Path(__file__).parents[1] / "peers/optimum_worker.py"


def load_workload(run):
    """Return LibriSpeech clips, split by speaker. The example is the median clip of `val`."""
    processor = transformers.AutoProcessor.from_pretrained(_MODEL_NAME)
    processor.tokenizer.set_prefix_tokens(language="en", task="transcribe")
    smoke_config = {"d_model": 24, "encoder_layers": 1, "decoder_layers": 1}
    smoke_config |= {"encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
    model = load_transformer(run, transformers.AutoModelForSpeechSeq2Seq, _MODEL_NAME, smoke_config)
    model.generation_config = transformers.GenerationConfig.from_pretrained(_MODEL_NAME)

    def build_batch(clips):
        waves = [soundfile.read(io.BytesIO(audio["bytes"]))[0] for audio in clips.audio]
        features = processor(waves, sampling_rate=16000, return_tensors="pt")["input_features"]
        texts = [f" {text.capitalize()}." for text in clips.text]
        tokens = processor.tokenizer(texts, padding=True, return_tensors="pt")
        labels = tokens["input_ids"].masked_fill(tokens["attention_mask"] == 0, IGNORED_LABEL)
        return {"input_features": features}, labels[:, 1:]  # the model adds the start token

    def build_batches(clips):
        clips = clips[: run.select_scale(None, 2)]
        return [build_batch(clips[i : i + _BATCH_SIZE]) for i in range(0, len(clips), _BATCH_SIZE)]

    table = pd.read_parquet(run.data / "librispeech/test_other.parquet")
    table = table.sort_values("text", key=lambda texts: texts.str.len())
    speakers = sorted(set(table.speaker_id))
    train, val, test = (
        table[table.speaker_id.isin(part)] for part in (speakers[:4], speakers[4:7], speakers[7:])
    )
    example, _ = build_batch(val[len(val) // 2 :][:1])
    splits = build_batches(train), example, build_batches(val), build_batches(test)
    return Workload("whisper-tiny", model, *splits, tokenizer=processor.tokenizer)


def _start_optimum(*arguments, **options):
    if not _OPTIMUM_PACKAGES.exists():
        raise SystemExit(f"Install Optimum in {_OPTIMUM_PACKAGES}; see docs/benchmarks.md.")
    command = [sys.executable, "-P", _OPTIMUM_WORKER, *map(str, arguments)]
    return subprocess.Popen(command, env=os.environ | {"PYTHONPATH": _OPTIMUM_PACKAGES}, **options)


def _connect_optimum(path):
    connection, remote = Pipe()
    with remote:
        descriptor = remote.fileno()
        _start_optimum("serve", path, torch.get_num_threads(), descriptor, pass_fds=[descriptor])
    connection.recv()

    def generate_tokens(input_features, **options):
        connection.send((input_features.numpy(), options))
        return torch.from_numpy(connection.recv())

    return generate_tokens


def load_generator(path):
    if path.name == "optimum":
        generate = _connect_optimum(path)
    else:
        generate = (
            prunus.load_deployed_model(path) if path.is_dir() else load_model(path)
        ).generate
    return partial(generate, **_GENERATION_OPTIONS)


def _score_file(run, workload, file):
    def decode_words(token_ids):
        texts = (
            workload.tokenizer.decode(ids[ids >= 0], skip_special_tokens=True) for ids in token_ids
        )
        return [re.sub(r"[^\w\s]", "", text.lower().replace("-", " ")) for text in texts]

    generate = load_generator(run.directory / file)
    actual = [text for inputs, _ in workload.test for text in decode_words(generate(**inputs))]
    expected = [text for _, labels in workload.test for text in decode_words(labels)]
    return {"file": file, "wer": 100 * word_error_rate(actual, expected).item()}


def run_original(run):
    workload = load_workload(run)
    file = save_module(run, workload.model)
    yield {"name": "Original, in PyTorch"} | _score_file(run, workload, file)


def run_prunus(run):
    workload = load_workload(run)
    result = prunus.compress(
        workload.model,
        workload.train,
        val=workload.val,
        test=workload.test[:1],  # the files are scored below, like the peer's
        example=workload.example,
        max_drop=1,
        precision="auto",
        runtime="auto",
        time_budget=run.get_budget(600),
    )
    yield save_result(run, result, workload.model) | _score_file(run, workload, "out")


def run_optimum(run):
    workload, checkpoint = load_workload(run), run.directory / "checkpoint"
    workload.model.save_pretrained(checkpoint)
    if code := _start_optimum("export", checkpoint, run.directory / "optimum").wait():
        raise SystemExit(f"Optimum's export exited with code {code}.")
    yield {"name": "Optimum, ONNX Runtime int8"} | _score_file(run, workload, "optimum")


CASES = {
    "whisper-tiny": Case(
        "whisper-tiny, LibriSpeech",
        {"original": run_original, "prunus": run_prunus, "optimum": run_optimum},
        lambda run: load_workload(run).example,
        load_generator,
    )
}
COLUMNS = {"Word error rate": "{wer:.2f}", **LATENCY_COLUMNS, "Seconds": "{seconds:.0f}"}
