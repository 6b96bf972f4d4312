import pytest
import torch
from torch import nn
from wrapped_models import SPECS, build_vit, compute_logits, find_options, make_batch

from prunus.data.batch import Batch
from prunus.measure.macs import count_macs
from prunus.structure.edits import create_edited_copy
from prunus.structure.wrappers import MergeTokens
from prunus.transforms.token_merging import find_token_merging_options


class CausalLayer(nn.TransformerEncoderLayer):
    def forward(self, x):
        return super().forward(x, nn.Transformer.generate_square_subsequent_mask(x.shape[1]))


class Encoder(nn.Module):
    def __init__(self, pool, layer_class=nn.TransformerEncoderLayer):
        super().__init__()
        self.blocks = nn.Sequential(*(layer_class(8, 2, 16, batch_first=True) for _ in range(3)))
        self.pool = pool

    def forward(self, x):
        return self.pool(self.blocks(x))


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


def merge_sample(tokens, protected):
    """Return the merged `tokens` of one sample, computed one token at a time."""
    clusters = [[target] for target in tokens[protected::2]]
    for source in tokens[protected + 1 :: 2]:
        min(clusters, key=lambda cluster: torch.dist(cluster[0], source)).append(source)
    return torch.stack([*tokens[:protected], *(sum(c) / len(c) for c in clusters)])


@pytest.mark.parametrize(("length", "protected"), [(17, 1), (16, 1), (9, 0), (3, 2)])
def test_merged_tokens_equal_the_reference(length, protected):
    x = torch.randn(3, length, 8) * torch.rand(3, length, 1)
    actual = MergeTokens("block", 17, 8, protected)(lambda tokens: tokens, x)
    torch.testing.assert_close(actual, torch.stack([merge_sample(s, protected) for s in x]))


def test_options_equal_the_reference_and_have_descending_macs():
    model, batch = build_vit(depth=12), make_batch("vit", 2)
    options = find_options(find_token_merging_options, model, batch)
    edited = [create_edited_copy(model, option) for option in options]
    macs = [count_macs(m, batch) for m in (model, *edited)]
    assert len(options) == 5
    assert macs == sorted(set(macs), reverse=True)
    assert [(w.module, w.length, w.count) for w in options[-1].wrappers] == [
        ("blocks.3", 65, 32),
        ("blocks.6", 33, 16),
    ]
    for index in (3, 6):
        model.blocks[index].register_forward_pre_hook(
            lambda _, args: torch.stack([merge_sample(sample, 1) for sample in args[0]])
        )
    torch.testing.assert_close(compute_logits(edited[-1], batch), compute_logits(model, batch))


@pytest.mark.parametrize(
    ("pool", "protected"),
    [(lambda x: x.mean(1), 0), (lambda x: x[:, 0], 1), (lambda x: x[:, 0] + x[:, 2], 3)],
)
def test_tokens_that_are_read_by_index_are_protected(pool, protected):
    batch = Batch((torch.randn(2, 40, 8),), size=2)
    options = find_options(find_token_merging_options, Encoder(pool), batch)
    assert {w.protected for option in options for w in option.wrappers} == {protected}


def test_register_tokens_are_protected():
    options = find_options(
        find_token_merging_options, build_vit(reg_tokens=3), make_batch("vit", 2)
    )
    assert options[0].wrappers[0].protected == 4


UNSUPPORTED_MODELS = {
    "per-token output": lambda: Encoder(lambda x: x),
    "last token": lambda: Encoder(lambda x: x[:, -1]),
    "fixed length": lambda: Encoder(lambda x: x.reshape(-1, 40, 8).mean(1)),
    "causal attention": lambda: Encoder(lambda x: x.mean(1), CausalLayer),
}


@pytest.mark.parametrize("name", UNSUPPORTED_MODELS)
def test_no_option_where_the_order_or_number_of_tokens_matters(name):
    batch = Batch((torch.randn(2, 40, 8),), size=2)
    assert not find_options(find_token_merging_options, UNSUPPORTED_MODELS[name](), batch)


def test_no_option_for_text_whose_sampled_batches_have_no_padding():
    batch = Batch((), {"input_ids": torch.randint(3, 90, (2, 40))}, size=2)
    assert not find_options(find_token_merging_options, SPECS["bert"].build_model(), batch)
