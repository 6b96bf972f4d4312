"""all-MiniLM-L6-v2 against stock int8: in size and error, and in speed at a given recall."""

from functools import partial

import onnx
import torch
import torch.nn.functional as F
import transformers
from onnxruntime.quantization import quantize_dynamic
from torch import nn

import prunus
from benchmarks.case import Case
from benchmarks.model_files import load_model, save_module, save_result
from benchmarks.peers import int8
from benchmarks.tables import LATENCY_COLUMNS
from benchmarks.workloads import SMALL_ENCODER, Workload, load_transformer, read_sentences

_MODEL_NAME = "sentence-transformers/all-MiniLM-L6-v2"
_NEIGHBOUR_COUNT, _MIN_RECALL_PERCENT = 10, 90
_BATCH_SIZE, _CALIBRATION_BATCH_COUNT, _SPLIT_SIZE = 16, 20, 512


class SentenceEncoder(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder
        encoder.pooler = None

    def forward(self, input_ids, attention_mask):
        states = self.encoder(input_ids, attention_mask).last_hidden_state
        mask = attention_mask[..., None]
        return (states * mask).sum(1) / mask.sum(1)


def load_workload(run):
    """Return WikiText-2 sentences: its validation split for `train` and `val`, its test split."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(_MODEL_NAME)
    options = {"truncation": True, "return_token_type_ids": False, "return_tensors": "pt"}

    def build_batches(sentences):
        starts = range(0, len(sentences), _BATCH_SIZE)
        return [
            dict(tokenizer(sentences[i : i + _BATCH_SIZE], padding=True, **options)) for i in starts
        ]

    sentences, size = read_sentences(run, "validation"), run.select_scale(_SPLIT_SIZE, 32)
    encoder = load_transformer(run, transformers.AutoModel, _MODEL_NAME, SMALL_ENCODER)
    return Workload(
        "minilm",
        SentenceEncoder(encoder).eval(),
        build_batches(sentences[size : run.select_scale(None, 3 * size)]),
        dict(tokenizer([" ".join(sentences[:9])], max_length=32, **options)),
        build_batches(sentences[:size]),
        build_batches(read_sentences(run, "test")[:size]),
    )


@torch.no_grad()
def score_file(run, workload, file):
    """Return the cosine error of the model `file`, and its recall of the original's neighbours."""

    def embed_sentences(model):
        return F.normalize(torch.cat([model(**batch) for batch in workload.test]))

    def find_neighbours(vectors):
        return (vectors @ vectors.T).fill_diagonal_(-2).topk(_NEIGHBOUR_COUNT).indices

    path = run.directory / file
    expected = run.load_or_compute("minilm-test", lambda: embed_sentences(workload.model))
    actual = embed_sentences(load_model(path))
    is_found = (find_neighbours(expected)[..., None] == find_neighbours(actual)[:, None]).any(-1)
    size = {"bytes": path.stat().st_size} if path.suffix == ".onnx" else {}
    return size | {
        "file": str(path.relative_to(run.directory)),
        "error": max(0.0, 1 - (actual * expected).sum(1).mean().item()),
        "recall": is_found.float().mean().item(),
    }


def run_original(run):
    workload = load_workload(run)
    file = save_module(run, workload.model)
    yield {"name": "Original, in PyTorch"} | score_file(run, workload, file)


def run_prunus(run, batch_count=None, **options):
    workload = load_workload(run)
    result = prunus.compress(
        workload.model,
        workload.train[:batch_count],
        val=workload.val,
        example=workload.example,
        task="embedding",
        time_budget=run.get_budget(600),
        **options,
    )
    if "max_drop" in options and "recall" not in (metric := result.report.scoring.metric).lower():
        raise ValueError(f"max_drop is in points of recall, but the job's metric is {metric!r}.")
    row = save_result(run, result, workload.model)
    yield row | score_file(run, workload, row["file"])


def run_quantize_dynamic(run):
    """Yield the file with the default options, and without the exporter's annotations."""
    workload = load_workload(run)
    source = int8.export_onnx(workload.model, workload.train[0], run.directory / "float.onnx")
    quantize_dynamic(source, run.directory / "int8.onnx")
    yield {"name": "`quantize_dynamic`"} | score_file(run, workload, "int8.onnx")
    stripped = onnx.load(run.directory / "int8.onnx")
    del stripped.graph.value_info[:]
    for node in stripped.graph.node:
        del node.metadata_props[:]
    onnx.save(stripped, run.directory / "stripped.onnx")
    yield {"name": "The same, without annotations"} | score_file(run, workload, "stripped.onnx")


def run_int8(run):
    workload = load_workload(run)
    inputs = workload.train[:_CALIBRATION_BATCH_COUNT]
    for name, file in int8.quantize_model(workload.model, inputs, run.directory / "int8").items():
        yield {"name": name} | score_file(run, workload, file)


def _build_case(title, run_peer, **options):
    sides = {"original": run_original, "prunus": partial(run_prunus, **options), "int8": run_peer}
    return Case(title, sides, lambda run: load_workload(run).example, load_model)


CASES = {
    "minilm-int8": _build_case(
        '`precision="int8"`',
        run_quantize_dynamic,
        batch_count=_CALIBRATION_BATCH_COUNT,
        runtime="onnxruntime",
        precision="int8",
    ),
    "minilm-recall": _build_case(
        "Recall of at least 0.9",
        run_int8,
        max_drop=100 - _MIN_RECALL_PERCENT,
        runtime="auto",
        precision="auto",
    ),
}
COLUMNS = {
    "Bytes": "{bytes:,}",
    "1 − cosine": "{error:.4f}",
    "Recall at 10": "{recall:.3f}",
    **LATENCY_COLUMNS,
    "Seconds": "{seconds:.0f}",
}
