"""More models that are difficult for structured pruning, with the conventions of `topologies`."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from einops import rearrange
from topologies import (
    IMAGE,
    SIGNAL,
    TOKENS,
    build_conv_block,
    make_case,
    make_float_generator,
    make_id_generator,
    pool_globally,
)
from torch import nn


class Between(nn.Module):
    """Places `middle`, from `input_width` to `output_width` channels, between convolutions."""

    def __init__(self, middle, input_width=48, output_width=48):
        super().__init__()
        self.stem, self.middle, self.mix = (
            build_conv_block(3, input_width),
            middle,
            build_conv_block(output_width, 32, 1),
        )
        self.head = nn.Linear(32, 5)

    def forward(self, x):
        return self.head(pool_globally(self.mix(self.middle(self.stem(x)))))


class TokenWrapper(nn.Module):
    def __init__(self, middle, input_width=48, output_width=48):
        super().__init__()
        self.stem, self.middle, self.head = (
            nn.Linear(8, input_width),
            middle,
            nn.Linear(output_width, 5),
        )

    def forward(self, x):
        return self.head(self.middle(self.stem(x)))


class SplitByList(nn.Module):
    def __init__(self):
        super().__init__()
        self.sizes = [16, 32]
        self.branch = build_conv_block(16, 16)

    def forward(self, x):
        small, large = x.split(self.sizes, dim=1)
        return torch.concat((large, self.branch(small)), axis=1)


class HalvesByShape(nn.Module):
    def forward(self, x):
        half = x.size(1) // 2
        return x[:, :half] * x.narrow(1, half, half).sigmoid()


class ShuffleByAttribute(nn.Module):
    def __init__(self):
        super().__init__()
        self.groups = 4
        self.grouped = build_conv_block(48, 48, groups=4)

    def forward(self, x):
        n, c, h, w = x.size()
        x = x.view(n, self.groups, c // self.groups, h, w).transpose(1, 2).contiguous()
        return self.grouped(x.view(n, c, h, w))


class Interleaved(nn.Module):
    def forward(self, x):
        return torch.stack([x[:, ::2], x[:, 1::2].flip(1)], 0).amax(0)


class WritesIntoBuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.side = build_conv_block(48, 16)

    def forward(self, x):
        y = self.side(x)
        c = x.shape[1]
        out = x.new_zeros(len(x), c + y.shape[1], *x.shape[2:])
        out[:, :c] = x
        out[:, c:] = y
        return out


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            build_conv_block(48, 32), nn.Conv2d(32, 48, 1), nn.BatchNorm2d(48)
        )

    def forward(self, x):
        return F.relu(x + self.body(x))


class EinopsAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.num_heads = 4
        self.qkv, self.out = nn.Linear(48, 3 * 32, bias=False), nn.Linear(32, 48)

    def forward(self, x):
        parts = self.qkv(x).chunk(3, dim=-1)
        q, k, v = (rearrange(t, "b n (h d) -> b h n d", h=self.num_heads) for t in parts)
        scores = torch.einsum("bhid,bhjd->bhij", q, k) / math.sqrt(q.shape[-1])
        return x + self.out(rearrange(scores.softmax(-1) @ v, "b h n d -> b n (h d)"))


class HeadsInBatch(nn.Module):
    """Cross-attention from learned queries, with heads folded into the batch axis for bmm."""

    def __init__(self):
        super().__init__()
        self.num_heads, self.head_dim, self.inner = 4, 8, 32
        self.queries = nn.Parameter(torch.randn(3, 24))
        self.q, self.kv, self.out = nn.Linear(24, 32), nn.Linear(48, 64), nn.Linear(32, 48)

    def fold_heads(self, t):
        t = t.view(t.shape[0], -1, self.num_heads, self.head_dim).transpose(1, 2)
        return t.reshape(t.shape[0] * self.num_heads, -1, self.head_dim)

    def forward(self, x):
        b = x.shape[0]
        q = self.fold_heads(self.q(self.queries.expand(b, -1, -1)))
        k, v = map(self.fold_heads, self.kv(x).split(self.inner, -1))
        y = torch.bmm(torch.bmm(q, k.transpose(1, 2)).softmax(-1), v)
        y = y.view(b, self.num_heads, -1, self.head_dim).permute(0, 2, 1, 3)
        return self.out(y.reshape(b, -1, self.inner))


class MultiQuery(nn.Module):
    def __init__(self):
        super().__init__()
        self.num_heads = 6
        self.q, self.kv, self.out = nn.Linear(48, 48), nn.Linear(48, 16), nn.Linear(48, 48)

    def forward(self, x):
        q = self.q(x).unflatten(-1, (self.num_heads, 8)).transpose(1, 2)
        k, v = self.kv(x)[:, None].chunk(2, -1)
        y = F.scaled_dot_product_attention(q, k, v, enable_gqa=True)
        return x + self.out(y.transpose(1, 2).flatten(2))


class ComplexRotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.n_heads, self.head_dim = 4, 8
        self.q, self.out = nn.Linear(48, 32), nn.Parameter(torch.randn(4, 8, 48) / 6)

    def forward(self, x):
        b, t, _ = x.shape
        rotations = torch.polar(torch.ones(t, 1, 4), torch.arange(t)[:, None, None] * torch.ones(4))
        q = self.q(x).view(b, t, self.n_heads, self.head_dim // 2, 2)
        q = torch.view_as_real(torch.view_as_complex(q) * rotations).flatten(3).transpose(1, 2)
        y = F.scaled_dot_product_attention(q, q, q)
        return x + torch.tensordot(y, self.out, ([1, 3], [0, 1]))


class RolledChannels(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = 12

    def forward(self, x):
        return x.roll((self.shift, 1), (1, 2))


class SummedRMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(48))

    def forward(self, x):
        return self.gain * x * (x.pow(2).sum(-1, keepdim=True) / x.shape[-1]).rsqrt()


class BidirectionalGru(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(48, 24, 2, batch_first=True, bidirectional=True)

    def forward(self, x):
        lengths = torch.full((len(x),), x.shape[1])
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False)
        output, last = self.rnn(packed)
        output = nn.utils.rnn.pad_packed_sequence(output, batch_first=True)[0]
        return output.mean(1) + torch.cat([last[-2], last[-1]], 1)


class CellLoop(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = 32
        self.cell = nn.LSTMCell(48, 32)

    def forward(self, x):
        state = (torch.zeros(x.size(0), self.hidden), torch.zeros(x.size(0), self.hidden))
        for step in x.unbind(1):
            state = self.cell(step, state)
        return state[0]


class ProjectedLstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(48, 40, proj_size=24, batch_first=True)

    def forward(self, x):
        return self.rnn(x)[0]


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerDecoderLayer(48, 4, 64, batch_first=True, norm_first=True)
        self.decoder = nn.TransformerDecoder(layer, 2)

    def forward(self, x):
        return self.decoder(x, x.flip(1))


class Volume(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv3d(2, 32, 3, padding="same"), nn.InstanceNorm3d(32))
        self.middle = nn.ConvTranspose3d(32, 48, 2, 2, groups=2)
        self.head = nn.Conv3d(48, 2, 1)

    def forward(self, x):
        return self.head(self.middle(F.avg_pool3d(self.stem(x).relu(), 2)))


class OldWeightNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv1d(8, 48, 3)
        self.middle = nn.utils.weight_norm(nn.Conv1d(48, 32, 3, dilation=2))
        self.head = nn.Linear(32, 5)

    def forward(self, x):
        return self.head(self.middle(self.stem(x).relu()).mean(-1))


@dataclass
class Scores:
    match: torch.Tensor
    extras: tuple


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.middle = nn.EmbeddingBag(20, 32), nn.Linear(6, 32)
        self.head = nn.Bilinear(32, 32, 2)

    def forward(self, words, values):
        a, b = self.stem(words), self.middle(values)
        return Scores((a * b).sum(-1), (self.head(a, b), None))


def make_conv_case(build_middle, *widths):
    return make_case(lambda: Between(build_middle(), *widths), IMAGE)


def make_token_case(build_middle, *widths):
    return make_case(lambda: TokenWrapper(build_middle(), *widths), TOKENS)


CASES = {
    "split_by_list": make_conv_case(SplitByList),
    "halves_by_shape": make_conv_case(HalvesByShape, 48, 24),
    "glu": make_conv_case(lambda: nn.GLU(1), 48, 24),
    "shuffle_by_attribute": make_conv_case(ShuffleByAttribute),
    "interleaved": make_conv_case(Interleaved, 48, 24),
    "writes_into_buffer": make_conv_case(WritesIntoBuffer, 48, 64),
    "pixel_shuffle": make_conv_case(lambda: nn.PixelShuffle(2), 48, 12),
    "pixel_unshuffle": make_conv_case(lambda: nn.PixelUnshuffle(2), 16, 64),
    "builtin_shuffle": make_conv_case(lambda: nn.ChannelShuffle(4)),
    "many_groups": make_conv_case(lambda: build_conv_block(48, 96, groups=12), 48, 96),
    "depthwise_multiplier": make_conv_case(lambda: build_conv_block(24, 48, groups=24), 24, 48),
    "whole_norm_groups": make_conv_case(lambda: nn.GroupNorm(12, 48)),
    "upsample_and_pad": make_conv_case(
        lambda: nn.Sequential(nn.Upsample(None, 2), nn.ReflectionPad2d(1))
    ),
    "residual_block": make_conv_case(Residual),
    "builtin_rms_norm": make_token_case(lambda: nn.RMSNorm(48)),
    "einops_attention": make_token_case(EinopsAttention),
    "heads_in_batch": make_token_case(HeadsInBatch),
    "multi_query": make_token_case(MultiQuery),
    "complex_rotary": make_token_case(ComplexRotary),
    "rolled_channels": make_conv_case(RolledChannels),
    "summed_rms_norm": make_token_case(SummedRMSNorm),
    "bidirectional_gru": make_token_case(BidirectionalGru),
    "cell_loop": make_token_case(CellLoop, 48, 32),
    "projected_lstm": make_token_case(ProjectedLstm, 48, 24),
    "decoder": make_token_case(Decoder),
    "volume": make_case(Volume, make_float_generator(2, 4, 4, 4)),
    "old_weight_norm": make_case(OldWeightNorm, SIGNAL),
    "two_towers": make_case(TwoTowers, make_id_generator(20, 3), make_float_generator(6)),
}
