import shutil
import subprocess
import sys

import pytest
import torch
import transformers as hf
from zoo import GROUPED, TEXT, TRANSFORMERS, make_causal_lm_spec, make_classifier_spec

import prunus
from prunus.methods import Saliency

ONE_LAYER = {"num_hidden_layers": 1}
SPECS = TRANSFORMERS | {
    "llama": make_classifier_spec("Llama", **GROUPED | ONE_LAYER),
    "bert": make_classifier_spec("Bert", **TEXT | ONE_LAYER),
    "mixtral": make_classifier_spec("Mixtral", num_local_experts=4, **GROUPED),
}
pytestmark = pytest.mark.filterwarnings("ignore::prunus.errors.PrunusWarning")


def compress_family(family, **options):
    model = SPECS[family].build_model()
    batches = [SPECS[family].make_inputs(8)[1] for _ in range(3)]
    options = {"uniform": True, "recover": "refit"} | options
    return prunus.compress(model, batches, test=batches[:1], **options), batches[0]


def assert_loads_everywhere(result, batch, directory, **tolerances):
    result.save(directory)
    assert len({path.stat().st_mode for path in directory.iterdir()}) == 1
    model_class = type(result.model)
    loaded, outcome = model_class.from_pretrained(directory, output_loading_info=True)
    assert not any(outcome.values()), outcome
    for model in (loaded, prunus.load(directory)):
        expected = result.model(**batch).logits
        torch.testing.assert_close(model(**batch).logits, expected, **tolerances)
    return loaded


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("mixtral", {"size": "600KB"}),
        ("vit", {"macs": 0.5, "method": "magnitude"}),
    ],
)
def test_uniform_result_meets_its_goal_and_loads_without_prunus(tmp_path, family, options):
    result, batch = compress_family(family, **options)
    assert all(goal.met for goal in result.report.goals)
    assert result.report.after.params < result.report.before.params
    loaded = assert_loads_everywhere(result, batch, tmp_path / "out")
    assert loaded.num_parameters() == result.report.after.params
    result.model.save_pretrained(tmp_path / "direct")
    assert type(loaded).from_pretrained(tmp_path / "direct").num_parameters() == (
        loaded.num_parameters()
    )


def test_quantized_result_loads_without_prunus(tmp_path):
    pytest.importorskip("compressed_tensors")
    result, batch = compress_family("llama", params=0.7, precision="int4", recover="none")
    assert assert_loads_everywhere(result, batch, tmp_path / "out").config.quantization_config
    result.model.save_pretrained(tmp_path / "direct")
    reloaded = type(result.model).from_pretrained(tmp_path / "direct")
    torch.testing.assert_close(reloaded(**batch).logits, result.model(**batch).logits)


def attenuate_layers(*layers):
    for parameter in torch.nn.ModuleList(layers).parameters():
        if parameter.ndim > 1:
            parameter.data *= 0.01


def test_half_precision_layers_with_normalized_branches_are_dropped_by_period(tmp_path):
    spec = make_classifier_spec("Gemma2", sliding_window=5, **GROUPED | {"num_hidden_layers": 4})
    model, batches = spec.build_model().bfloat16(), [spec.make_inputs(8)[1] for _ in range(3)]
    attenuate_layers(*model.model.layers[1:])
    result = prunus.compress(model, batches, macs=0.5, uniform=True, recover="none")
    assert result.report.dropped == ["model.layers.2", "model.layers.3"]
    loaded = assert_loads_everywhere(result, batches[0], tmp_path / "out", rtol=0, atol=0.02)
    assert loaded.dtype == torch.bfloat16
    assert loaded.config.layer_types == ["sliding_attention", "full_attention"]


def test_t5_encoder_layer_is_dropped_only_with_a_decoder_layer(tmp_path):
    """`generate` sizes the decoder's cache by the encoder's depth."""
    model, batches = SPECS["t5"].build_model(), [SPECS["t5"].make_inputs(8)[1]]
    attenuate_layers(model.encoder.block[1])
    attenuate_layers(model.encoder.block[1], model.decoder.block[1])
    result = prunus.compress(model, batches, params=0.82, uniform=True, recover="none")
    assert "decoder.block.1" in result.report.dropped
    loaded = assert_loads_everywhere(result, batches[0], tmp_path / "out")
    cached, uncached = (
        loaded.generate(batches[0]["input_ids"], max_new_tokens=3, use_cache=use_cache)
        for use_cache in (True, False)
    )
    assert torch.equal(cached, uncached)


def build_tokenizer(directory):
    """Return a tokenizer of the SentencePiece model that this writes to `directory`."""
    directory.mkdir()
    with (directory / "tokenizer.model").open("wb") as file:
        pytest.importorskip("sentencepiece").SentencePieceTrainer.train(
            sentence_iterator=iter(["a bad face", "the big black jacket"]),
            model_writer=file,
            model_type="bpe",
            vocab_size=288,
            byte_fallback=True,
            minloglevel=2,
        )
    return hf.LlamaTokenizer.from_pretrained(directory, pad_token="<unk>")


def save_and_reload(model, tokenizer, directory):
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return type(model).from_pretrained(directory)


@pytest.fixture(scope="module")
def llama_directory(tmp_path_factory):
    """A saved result of a Llama model whose layer 1 adds almost nothing."""
    directory = tmp_path_factory.mktemp("llama")
    tokenizer = build_tokenizer(directory / "source")
    sizes = GROUPED | {
        "vocab_size": len(tokenizer),
        "num_hidden_layers": 3,
        "max_position_embeddings": 32,
    }
    model = make_causal_lm_spec("Llama", tie_word_embeddings=True, **sizes).build_model()
    for layer in (model.model.layers[1].mlp.down_proj, model.model.layers[1].self_attn.o_proj):
        layer.weight.data *= 1e-3
    model.generation_config.repetition_penalty = 1.25
    model = save_and_reload(model, tokenizer, directory / "source")
    batches = [SPECS["llama"].make_inputs(8)[1] for _ in range(3)]
    result = prunus.compress(
        model, batches, test=batches[:1], params=0.7, uniform=True, recover="refit"
    )
    assert "model.layers.1" in result.report.dropped
    assert_loads_everywhere(result, batches[0], directory / "out")
    return directory / "out"


def test_pipeline_generates_the_same_text_with_and_without_the_cache(llama_directory):
    generate = hf.pipeline("text-generation", str(llama_directory))
    assert generate.model.config.num_hidden_layers < 3
    assert generate.model.generation_config.repetition_penalty == 1.25
    cached, uncached = (
        generate("a bad face", max_new_tokens=6, do_sample=False, use_cache=use_cache)
        for use_cache in (True, False)
    )
    assert cached == uncached


def test_sentencepiece_model_is_copied_for_llama_cpp(llama_directory):
    source_path = llama_directory.with_name("source") / "tokenizer.model"
    assert (llama_directory / "tokenizer.model").read_bytes() == source_path.read_bytes()


def test_peft_adapter_trains_on_the_directory_and_reloads(llama_directory, tmp_path):
    peft = pytest.importorskip("peft")
    base = hf.AutoModelForCausalLM.from_pretrained(llama_directory)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM"))
    token_ids, optimizer = torch.arange(3, 15)[None], torch.optim.Adam(model.parameters(), 1e-2)
    initial_loss = model(token_ids, labels=token_ids).loss
    for _ in range(3):
        model(token_ids, labels=token_ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(tmp_path)
    reloaded = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path)
    assert reloaded(token_ids, labels=token_ids).loss < initial_loss


@pytest.mark.skipif(
    not all(map(shutil.which, ["convert_hf_to_gguf.py", "llama-completion"])),
    reason="llama.cpp's converter and programs are not on PATH",
)
def test_llama_cpp_converts_the_directory_and_generates(llama_directory, tmp_path):
    def run_program(*arguments):
        process = subprocess.run(arguments, capture_output=True, stdin=subprocess.DEVNULL)
        assert process.returncode == 0, process.stderr.decode(errors="replace")
        return process.stdout

    gguf_path, converter = tmp_path / "model.gguf", shutil.which("convert_hf_to_gguf.py")
    options = ("--outfile", gguf_path, "--outtype", "q8_0")
    run_program(sys.executable, converter, llama_directory, *options)
    options = ("-p", "abc", "-n", "8", "-t", "1", "--temp", "0", "--ignore-eos")
    output = run_program("llama-completion", "-m", gguf_path, "--no-display-prompt", *options)
    assert output.strip()


@pytest.mark.parametrize("kind", ["SentenceTransformer", "CrossEncoder"])
def test_sentence_transformers_load_the_directory(tmp_path, kind):
    model_class = getattr(pytest.importorskip("sentence_transformers"), kind)
    torch.manual_seed(0)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefgh"]
    tokenizer = hf.BertTokenizer(vocab={word: index for index, word in enumerate(words)})
    config = hf.BertConfig(**TEXT | ONE_LAYER, num_labels=1)
    bert_class = hf.BertForSequenceClassification if kind == "CrossEncoder" else hf.BertModel
    save_and_reload(bert_class(config), tokenizer, tmp_path / "source")
    source = model_class(str(tmp_path / "source"), prompts={"query": "a "})
    texts = [" ".join(words[index] for index in row) for row in torch.randint(5, 13, (32, 6))]
    batches = [dict(tokenizer(texts[i : i + 8], return_tensors="pt")) for i in range(0, 32, 8)]
    result = prunus.compress(source, batches, macs=0.6, uniform=True, recover="none")
    result.save(tmp_path / "out")
    result.save(tmp_path / "out", overwrite=True)

    loaded = model_class(str(tmp_path / "out"))
    assert loaded.prompts["query"] == "a "
    output = result.model(**batches[0])
    if kind == "CrossEncoder":
        output = result.model(**tokenizer(["a b"], ["c"], return_tensors="pt"))
        actual, expected = loaded.predict([("a b", "c")]), output.logits[0].sigmoid()
    else:
        actual, expected = loaded.encode(texts[:8]), output.last_hidden_state.mean(1)
    torch.testing.assert_close(torch.as_tensor(actual), expected)


def test_speedup_goal_gives_a_checkpoint(tmp_path):
    result, batch = compress_family("distilbert", speedup=1.5, recover="distill", steps=2)
    assert result.report.after.params < result.report.before.params
    assert_loads_everywhere(result, batch, tmp_path / "out")


@pytest.mark.parametrize("uniform", [True, False])
def test_sparse_result_is_a_checkpoint_of_the_reported_size(tmp_path, uniform):
    options = {"uniform": uniform, "method": "magnitude", "recover": "none"}
    result, batch = compress_family("bert", sparsity=0.6, **options)
    assert_loads_everywhere(result, batch, tmp_path / "out")
    file_bytes = (tmp_path / "out/model.safetensors").stat().st_size
    assert file_bytes == pytest.approx(result.report.after.bytes, rel=0.002)
    assert (tmp_path / "out/model.dense.safetensors").exists() != uniform


def replace_classifier(model):
    model.classifier = torch.nn.Linear(64, 5)
    return model


def scale_logits(model):
    model.classifier.register_forward_hook(lambda module, inputs, output: 2 * output)
    return model


def subclass_model(model):
    model.__class__ = type("Custom", (type(model),), {"__module__": __name__})
    return model


@pytest.mark.parametrize(
    ("modify", "options", "reason"),
    [
        (subclass_model, {}, "not one of transformers' model classes"),
        (replace_classifier, {}, "does not describe the tensor classifier"),
        (scale_logits, {}, "gives other outputs"),
        (lambda model: model, {"method": Saliency()}, "Saliency does not support uniform"),
        (lambda model: model, {"precision": "int8"}, "no format"),
        (lambda model: model, {"keep": "*"}, "no field of its config"),
    ],
)
def test_unsupported_job_is_refused_with_an_alternative(modify, options, reason):
    model, batches = modify(SPECS["bert"].build_model()), [SPECS["bert"].make_inputs(8)[1]]
    with pytest.raises(prunus.PrunusError, match=f"{reason}.*mit uniform"):
        prunus.compress(model, batches, macs=0.5, uniform=True, **options)
