import peft
import pytest
import torch
import transformers as hf

from prunus.data.batch import Batch
from prunus.data.decoding import IGNORE_INDEX, add_decoder_inputs, generate_sequences
from prunus.data.reading import read_batches
from prunus.measure.score import Scorer
from prunus.tasks.infer import infer_task

TOKEN_IDS = torch.randint(3, 20, (3, 9), generator=torch.Generator().manual_seed(0))
ENCODER_SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
DECODER_SIZES = {"d_model": 8, "decoder_layers": 1, "decoder_attention_heads": 2, "vocab_size": 20}


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("has_adapter", [False, True])
def test_perplexity_matches_library_loss(has_adapter):
    model = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2))
    if has_adapter:
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    batches = list(read_batches([{"input_ids": TOKEN_IDS}], model.eval()))
    expected = model(input_ids=TOKEN_IDS, labels=TOKEN_IDS).loss.exp().item()
    scorer = Scorer(infer_task(model, batches), model, batches)
    assert scorer.baseline == pytest.approx(expected, 1e-4)


def test_mbart_decoder_starts_with_language_id():
    config = hf.MBartConfig(encoder_layers=1, encoder_attention_heads=2, **DECODER_SIZES)
    model = hf.MBartForConditionalGeneration(config).eval()
    batch = Batch((), {"input_ids": TOKEN_IDS}, torch.tensor([[5, 2, 17, IGNORE_INDEX]] * 3), 3)
    assert add_decoder_inputs(batch, model).kwargs["decoder_input_ids"][0].tolist() == [
        17,
        5,
        2,
        17,
    ]


def test_trocr_uses_the_token_ids_of_its_decoder():
    config = hf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        hf.ViTConfig(image_size=8, patch_size=4, **ENCODER_SIZES), hf.TrOCRConfig(**DECODER_SIZES)
    )
    model = hf.VisionEncoderDecoderModel(config).eval()
    inputs = {"pixel_values": torch.randn(1, 3, 8, 8)}
    batch = add_decoder_inputs(
        Batch((), inputs, torch.tensor([[5, IGNORE_INDEX, IGNORE_INDEX]])), model
    )
    assert batch.kwargs["decoder_input_ids"].tolist() == [[2, 5, 1]]
    expected = model.generate(**inputs, max_length=6, eos_token_id=99)
    assert torch.equal(generate_sequences(model, batch, 1, 6, {"eos_token_id": 99}), expected)


def test_question_answering_loss_matches_library_loss():
    model = hf.BertForQuestionAnswering(hf.BertConfig(vocab_size=20, **ENCODER_SIZES)).eval()
    spans = {"start_positions": torch.tensor([1, 2, 3]), "end_positions": torch.tensor([4, 2, 8])}
    batch = Batch((), {"input_ids": TOKEN_IDS}, torch.stack([*spans.values()], dim=1), 3)
    task, output = infer_task(model, [batch]), batch.call_model(model)
    assert task.compute_loss(output, batch).item() == pytest.approx(
        model(TOKEN_IDS, **spans).loss.item()
    )
    assert task.compute_distillation_loss(output, output, batch).item() == pytest.approx(
        0, abs=1e-5
    )
    assert task.compute_sensitivity_loss(output, batch, torch.Generator()).requires_grad
