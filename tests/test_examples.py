import runpy
from pathlib import Path

import pytest
import tiny_sources as tiny
import transformers as hf
from sklearn.datasets import load_breast_cancer

import prunus

pytestmark = pytest.mark.filterwarnings("ignore::prunus.errors.PrunusWarning")


def run_example(name, *arguments):
    script_path = Path(__file__).parents[1] / "examples" / f"{name}.py"
    return runpy.run_path(str(script_path))["main"](*arguments)


@pytest.mark.parametrize(
    ("name", "save_model", "write_data", "file_name", "metric"),
    [
        ("text", tiny.save_text_model, tiny.write_text_file, "a.csv", "accuracy"),
        ("vision", tiny.save_image_model, tiny.write_image_directory, "photos", "accuracy"),
        ("speech", tiny.save_speech_model, tiny.write_speech_file, "a.csv", "word error rate"),
        ("detection", tiny.save_detection_model, tiny.write_coco_file, "a.json", "mAP"),
    ],
    ids=["text", "vision", "speech", "detection"],
)
def test_pretrained_examples(tmp_path, name, save_model, write_data, file_name, metric):
    report = run_example(
        name,
        save_model(tmp_path / "model"),
        write_data(tmp_path / file_name),
        str(tmp_path / "out"),
    ).report
    assert report.scoring.metric == metric
    assert report.after.macs <= 0.8 * report.before.macs


def test_custom_module_example(tmp_path):
    assert run_example("custom_module", tmp_path / "out").met


def test_tabular_example(tmp_path):
    frame = load_breast_cancer(as_frame=True).frame
    frame[:400].to_csv(tmp_path / "a.csv", index=False)
    frame[400:].to_csv(tmp_path / "b.csv", index=False)
    assert run_example(
        "tabular", tmp_path / "a.csv", tmp_path / "b.csv", "target", tmp_path / "out"
    ).met


def test_loaded_model_trains_in_trainer(tmp_path):
    output_directory = str(tmp_path / "out")
    run_example(
        "text",
        tiny.save_text_model(tmp_path / "model"),
        tiny.write_text_file(tmp_path / "a.csv"),
        output_directory,
    )
    model = prunus.load(output_directory)
    tokenizer = hf.AutoTokenizer.from_pretrained(output_directory)
    initial_weight = model.classifier.weight.detach().clone()
    samples = [{**tokenizer("a good film"), "labels": 0}] * 4
    training_arguments = hf.TrainingArguments(
        str(tmp_path / "run"), max_steps=2, save_strategy="no", report_to=[], use_cpu=True
    )
    hf.Trainer(model, training_arguments, train_dataset=samples, processing_class=tokenizer).train()
    assert not model.classifier.weight.equal(initial_weight)
