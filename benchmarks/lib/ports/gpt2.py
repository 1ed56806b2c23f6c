"""GPT-2 with QKV split, and each norm's gain and shift folded into the linear layers after it.

The original writes out its GELU, and the port calls torch's.
"""

import copy

from torch import Tensor, nn

from ports import weights
from ports.attention import KernelAttention, SplitSelfAttention, causal_mask
from ports.layers import FeedForward


def as_linear(source: nn.Module) -> nn.Linear:
    """Return a linear layer for one of GPT-2's `Conv1D`, which stores its weight transposed."""
    return weights.linear(source.weight.T, source.bias)


class DecoderBlock(nn.Module):
    def __init__(self, source: nn.Module):
        super().__init__()
        attention = source.attn
        self.norm1 = weights.without_affine(source.ln_1)
        self.mix = SplitSelfAttention(
            weights.split(weights.with_affine_of(source.ln_1, as_linear(attention.c_attn)), 3),
            KernelAttention(attention.head_dim**-0.5),
            as_linear(attention.c_proj),
            head_size=attention.head_dim,
        )
        self.norm2 = weights.without_affine(source.ln_2)
        self.feed = FeedForward(
            weights.with_affine_of(source.ln_2, as_linear(source.mlp.c_fc)),
            nn.GELU(approximate="tanh"),
            as_linear(source.mlp.c_proj),
        )

    def forward(self, x: Tensor, allowed: Tensor) -> Tensor:
        x = x + self.mix(self.norm1(x), allowed)
        return x + self.feed(self.norm2(x))


class FoldedDecoder(nn.Module):
    def __init__(self, source: nn.Module):
        super().__init__()
        body = source.transformer
        self.words = copy.deepcopy(body.wte)
        self.positions = weights.parameter(body.wpe.weight)
        self.blocks = nn.ModuleList([DecoderBlock(block) for block in body.h])
        self.last_norm = weights.without_affine(body.ln_f)
        self.unembed = weights.with_affine_of(body.ln_f, source.lm_head)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> dict[str, Tensor]:
        allowed = causal_mask(attention_mask)
        x = self.words(input_ids) + self.positions[: input_ids.shape[1]]
        for block in self.blocks:
            x = block(x, allowed)
        return {"logits": self.unembed(self.last_norm(x))}


def port_of(original: nn.Module) -> nn.Module:
    """Return the port of the model in models/gpt2.py."""
    return FoldedDecoder(original)
