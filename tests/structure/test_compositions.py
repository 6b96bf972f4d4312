"""Random compositions of blocks, pruned to random selections."""

import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from more_topologies import (
    EinopsAttention,
    HalvesByShape,
    Residual,
    ShuffleByAttribute,
    SplitByList,
)
from pruning_helpers import analyze_inputs, assert_outputs_close, make_random_selection
from reference import build_zeroed_reference
from topologies import IMAGE, BufferNorm, HandRMSNorm, build_conv_block, make_case, pool_globally
from torch import nn

from prunus.structure.pruning import prune_model


class Join(nn.Module):
    def __init__(self, how, left, right):
        super().__init__()
        self.how, self.left, self.right = how, left, right
        self.mix = build_conv_block(96, 48, 1) if how == "cat" else nn.Identity()

    def forward(self, x):
        a, b = self.left(x), self.right(x)
        if self.how == "cat":
            return self.mix(torch.cat([a, b], 1))
        return a + b if self.how == "add" else a * F.adaptive_avg_pool2d(b, 1).sigmoid()


class TokenAdapter(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x.flatten(2).transpose(1, 2)).transpose(1, 2).reshape(x.shape)


class AppliedTwice(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(self.inner(x).tanh())


# Each has 48 input and 48 output channels.
BLOCKS = {
    "dense": lambda: build_conv_block(48, 48),
    "depthwise": lambda: build_conv_block(48, 48, groups=48),
    "grouped": lambda: build_conv_block(48, 48, groups=2),
    "many_groups": lambda: build_conv_block(48, 48, groups=12),
    "transposed": lambda: nn.ConvTranspose2d(48, 48, 3, padding=1),
    "group_norm": lambda: nn.GroupNorm(4, 48),
    "buffers": lambda: BufferNorm(48),
    "prelu": lambda: nn.PReLU(48),
    "split": SplitByList,
    "shuffle": ShuffleByAttribute,
    "halves": lambda: nn.Sequential(build_conv_block(48, 96, 1), HalvesByShape()),
    "residual": Residual,
    "layer_norm": lambda: TokenAdapter(nn.LayerNorm(48)),
    "rms_norm": lambda: TokenAdapter(HandRMSNorm(48)),
    "attention": lambda: TokenAdapter(EinopsAttention()),
}

MODULE_SPECS = st.recursive(
    st.sampled_from(sorted(BLOCKS)),
    lambda inner: (
        st.tuples(st.sampled_from(["chain", "add", "cat", "gate"]), inner, inner)
        | st.tuples(st.just("twice"), inner)
    ),
    max_leaves=6,
)


def build_module(spec):
    if isinstance(spec, str):
        return BLOCKS[spec]()
    how, *parts = spec
    parts = [build_module(part) for part in parts]
    return {"chain": nn.Sequential, "twice": AppliedTwice}.get(how, lambda *p: Join(how, *p))(
        *parts
    )


class Composed(nn.Module):
    def __init__(self, specs):
        super().__init__()
        self.body = nn.Sequential(
            build_conv_block(3, 48), *map(build_module, specs), build_conv_block(48, 16, 1)
        )
        self.head = nn.Linear(16, 5)

    def forward(self, x):
        return self.head(pool_globally(self.body(x)))


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.lists(MODULE_SPECS, min_size=1, max_size=3),
    st.integers(0, 99),
    st.floats(0.3, 0.9),
    st.data(),
)
def test_any_selection_equals_the_zeroed_original(specs, seed, fraction, data):
    model, inputs = make_case(lambda: Composed(specs), IMAGE)()
    structure = analyze_inputs(model, inputs)
    assert not structure.failed_checks
    dropped = [block.module for block in structure.blocks if data.draw(st.booleans())][:1]
    pruned = prune_model(
        model, structure, make_random_selection(structure, seed, fraction, dropped)
    )
    assert "head.weight" in pruned.kept
    reference = build_zeroed_reference(model, pruned.model, pruned.kept)
    assert_outputs_close(pruned.model, reference, inputs)
    assert_outputs_close(pruned.model, reference, [torch.randn(3, 3, 6, 10)])
    assert pruned.model.train()(*inputs).shape == (2, 5)
