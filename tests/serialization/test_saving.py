import errno
import json
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from results import TOKEN_IDS, Tagger, build_edited_tagger, build_sample_report, save_result
from torch import nn

import prunus
from prunus.measure.size import compute_weight_bytes
from prunus.pipeline.result import Result
from prunus.quantization.int8 import dequantize_model
from prunus.serialization import directory as directory_module
from prunus.serialization.manifest import Export
from prunus.serialization.paths import strip_paths
from prunus.serialization.saving import write_model
from prunus.serialization.source_metadata import set_source_metadata
from prunus.structure.edits import Edits, apply_edits

FORMAT_1 = Path(__file__).parent / "format_1"


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.fixture
def saved_directory(tmp_path):
    return save_result(build_edited_tagger(), tmp_path / "out")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_every_edit_round_trips(tmp_path, dtype):
    model, original = build_edited_tagger().to(dtype), Tagger()
    before = original(TOKEN_IDS)
    loaded = prunus.load(save_result(model, tmp_path / "out"), model=original)
    assert torch.equal(loaded(TOKEN_IDS), model(TOKEN_IDS))
    assert loaded(TOKEN_IDS).dtype == dtype
    assert loaded.head.weight is loaded.embed.weight
    assert (tmp_path / "out/model.safetensors").stat().st_size == compute_weight_bytes(model)
    assert torch.equal(original(TOKEN_IDS), before)


def test_format_1_loads():
    edits = json.loads((FORMAT_1 / "prunus.json").read_text())["edits"]
    assert len({edit["edit"] for edit in edits}) == 6
    expected = torch.tensor(json.loads((FORMAT_1 / "outputs.json").read_text()))
    actual = prunus.load(FORMAT_1, model=Tagger())(TOKEN_IDS)
    torch.testing.assert_close(actual, expected, atol=0.05, rtol=0.01)


def test_loaded_model_can_be_trained_pruned_and_saved(saved_directory, tmp_path):
    model = prunus.load(saved_directory, model=Tagger())
    assert torch.equal(pickle.loads(pickle.dumps(model))(TOKEN_IDS), model(TOKEN_IDS))
    model.train()(TOKEN_IDS).square().sum().backward()
    assert model.up.weight.grad.any()
    model = dequantize_model(model).eval()
    shapes = {n: model.get_parameter(n) for n in ("up.weight", "up.bias")} | {"gain": model.gain}
    values = {n: t.data[:5] for n, t in shapes.items()}
    shapes["down.weight"], values["down.weight"] = model.down.weight, model.down.weight.data[:, :5]
    apply_edits(model, Edits({n: (t.shape, values[n].shape) for n, t in shapes.items()}), values)
    again = prunus.load(save_result(model, tmp_path / "again"), model=Tagger())
    torch.testing.assert_close(again(TOKEN_IDS), model(TOKEN_IDS))


def test_sparse_weights_take_at_most_15_percent(tmp_path):
    model = nn.Linear(300, 100, bias=False)
    model.weight.data *= (torch.randperm(30_000) < 3_000).reshape(100, 300)
    out = save_result(model, tmp_path / "out")
    assert (out / "model.safetensors").stat().st_size <= 0.15 * model.weight.nbytes
    assert torch.equal(prunus.load(out, nn.Linear(300, 100, bias=False)).weight, model.weight)


def test_replacing_requires_overwrite_and_existing_result(saved_directory, tmp_path):
    with pytest.raises(prunus.PrunusError, match="overwrite=True"):
        save_result(Tagger(), saved_directory)
    with pytest.raises(prunus.PrunusError, match="not a prunus result"):
        save_result(Tagger(), tmp_path, overwrite=True)
    with pytest.raises(prunus.PrunusError, match="is a file"):
        save_result(Tagger(), saved_directory / "report.json", overwrite=True)
    assert prunus.load(saved_directory, Tagger()).up.out_features == 24


@pytest.mark.parametrize("can_exchange", [True, False])
def test_overwrite_keeps_user_files(saved_directory, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(directory_module, "_exchange_atomically", lambda *_: False)
    (saved_directory / "notes.txt").write_text("mine")
    save_result(Tagger(), saved_directory, overwrite=True)
    assert prunus.load(saved_directory, Tagger()).up.out_features == 32
    assert (saved_directory / "notes.txt").read_text() == "mine"
    assert list(saved_directory.parent.iterdir()) == [saved_directory]


def save_with_export(path, content):
    with directory_module.stage_directory(path, overwrite=True) as staging:
        (staging / "model.onnx").write_bytes(content)
        write_model(Tagger(), staging, export=Export(runtime="onnxruntime", files=("model.onnx",)))


@pytest.mark.parametrize("has_checksums", [True, False])
def test_overwrite_deletes_only_files_of_earlier_result(tmp_path, has_checksums):
    path = tmp_path / "out"
    save_with_export(path, b"exported")
    if not has_checksums:
        manifest = json.loads((path / "prunus.json").read_text())
        del manifest["file_sha256"]
        (path / "prunus.json").write_text(json.dumps(manifest))
    (path / "model.onnx.data").write_bytes(b"user")
    save_result(Tagger(), path, overwrite=True)
    assert not (path / "model.onnx").exists()
    assert (path / "model.onnx.data").read_bytes() == b"user"


@pytest.mark.parametrize("was_exported", [True, False])
def test_overwrite_rejects_collision_with_user_file(saved_directory, was_exported):
    if was_exported:
        save_with_export(saved_directory, b"exported")
    (saved_directory / "model.onnx").write_bytes(b"user")
    before = read_files(saved_directory)
    with pytest.raises(prunus.PrunusError, match=r"would overwrite .*model\.onnx"):
        save_with_export(saved_directory, b"exported")
    assert read_files(saved_directory) == before
    save_with_export(saved_directory, b"user")


def test_saved_files_contain_no_absolute_path(tmp_path):
    model, source = Tagger(), tmp_path / "private project" / "tagger"
    set_source_metadata(model, name=str(source))
    settings = {"method": f"Hotspot(times={source / 'times.json'!r})", "recipe": source / "a.toml"}
    notes = [f"Cannot read {tmp_path}/table.csv, so it was skipped."]
    result = Result(
        model, {}, build_sample_report(model=str(source), settings=settings, notes=notes)
    )
    result.save(tmp_path / "out")
    files = read_files(tmp_path / "out")
    for name, content in files.items():
        assert tmp_path.name.encode() not in content and b"private" not in content, name
    assert json.loads(files["prunus.json"])["name"] == "tagger"
    assert json.loads(files["report.json"])["notes"] == [
        "Cannot read table.csv, so it was skipped."
    ]


@pytest.mark.parametrize(
    "value",
    [
        {"id2label": {"0": "/tmp/a/b"}, "name": "/m/09x0r", "sep_token": "</s>"},
        {
            "model": "google/bert",
            "url": "https://example.org/tmp/a/b",
            "note": "3/4 of /layer1/add",
        },
    ],
)
def test_strip_paths_keeps_other_strings(value):
    assert strip_paths(value) == value


def test_full_disk_preserves_earlier_result(saved_directory, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = read_files(saved_directory)
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(prunus.PrunusError, match="No space"):
        save_result(Tagger(), saved_directory, overwrite=True)
    assert read_files(saved_directory) == before
    assert list(saved_directory.parent.iterdir()) == [saved_directory]


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_new_process_loads_result_and_sigkill_preserves_it(saved_directory):
    script = f"""
import os, torch, prunus
from results import TOKEN_IDS as ids, Tagger, build_edited_tagger, save_result
assert torch.equal(prunus.load({str(saved_directory)!r}, Tagger())(ids), build_edited_tagger()(ids))
os.fsync = lambda _: os.kill(os.getpid(), 9)
save_result(Tagger(), {str(saved_directory)!r}, overwrite=True)
"""
    before = read_files(saved_directory)
    run = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[1])
    assert run.returncode == -signal.SIGKILL
    assert read_files(saved_directory) == before


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (None, "model="),
        (Tagger(hidden=40), "up.weight"),
        (nn.ReLU(), "Tagger"),
        (Tagger, "instance"),
    ],
)
def test_wrong_model_is_rejected(saved_directory, model, message):
    with pytest.raises(prunus.PrunusError, match=message):
        prunus.load(saved_directory, model)


def append_edit(**edit):
    return lambda manifest: manifest["edits"].append(edit)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(format=2), "Upgrade"),
        (lambda m: m.update(processor_files=["../notes.txt"]), "processor_files"),
        (lambda m: m.update(origin={"library": "json", "architecture": "loads"}), "library"),
        (lambda m: m.update(weights_sha256="0" * 64), "checksum"),
        (append_edit(edit="call", module="up"), "unknown edit, 'call'"),
        (append_edit(edit="resize", tensor="gain", fresh=[32], shape=[10**9]), "cannot be pruned"),
        (append_edit(edit="add_bias", module="head", length=10**9), "length"),
        (append_edit(edit="set_size", attribute="up.training", fresh=1, value=0), "no size"),
        (append_edit(edit="set_size", attribute="up.in_features", fresh=8, value=10**9), "grow"),
    ],
)
def test_invalid_manifest_is_rejected_with_cause(saved_directory, change, message):
    manifest = json.loads((saved_directory / "prunus.json").read_text())
    change(manifest)
    (saved_directory / "prunus.json").write_text(json.dumps(manifest))
    with pytest.raises(prunus.PrunusError, match=message):
        prunus.load(saved_directory, Tagger())


def test_external_symlink_is_rejected(saved_directory, tmp_path):
    (saved_directory / "model.safetensors").rename(tmp_path / "elsewhere")
    (saved_directory / "model.safetensors").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(prunus.PrunusError, match="leaves the directory"):
        prunus.load(saved_directory, Tagger())


@pytest.fixture(scope="module")
def saved_files(tmp_path_factory):
    out = save_result(build_edited_tagger(), tmp_path_factory.mktemp("fuzz") / "out")
    return out, read_files(out)


def iterate_entries(tree):
    for key in tree if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from iterate_entries(tree[key])


NAMES = st.sampled_from(["", "up", "up.weight", "gain", "__class__", "_modules", "../x", "block"])
VALUES = (
    st.none() | st.integers() | st.floats() | NAMES | st.lists(st.integers(0, 2**40), max_size=3)
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.data())
def test_mutated_manifest_loads_or_is_rejected(saved_files, data):
    out, files = saved_files
    manifest = json.loads(files["prunus.json"])
    entries = list(iterate_entries(manifest))
    container, key = entries[data.draw(st.integers(0, len(entries) - 1))]
    container[key] = data.draw(VALUES)
    (out / "prunus.json").write_text(json.dumps(manifest))
    (out / "model.safetensors").write_bytes(files["model.safetensors"])
    original = Tagger()
    before = original(TOKEN_IDS)
    try:
        loaded = prunus.load(out, original)
    except prunus.PrunusError as error:
        assert len(str(error)) < 600
    else:
        assert torch.equal(loaded(TOKEN_IDS), build_edited_tagger()(TOKEN_IDS))
    assert torch.equal(original(TOKEN_IDS), before)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.sampled_from(["prunus.json", "model.safetensors"]), st.floats(0, 0.99))
def test_truncated_file_is_named_in_error(saved_files, name, fraction):
    out, files = saved_files
    for other, content in files.items():
        end = int(fraction * len(content)) if other == name else None
        (out / other).write_bytes(content[:end])
    with pytest.raises(prunus.PrunusError, match=f"{name} is damaged"):
        prunus.load(out, Tagger())
