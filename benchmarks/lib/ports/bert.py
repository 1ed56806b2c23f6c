"""BERT with fused QKV, and its attention and GELU written out. Its parameters have other names."""

import copy

from torch import Tensor, nn

from ports import weights
from ports.attention import FusedSelfAttention, WrittenAttention, padding_mask
from ports.layers import FeedForward, WrittenGelu


class Embedder(nn.Module):
    """Embeds tokens that all belong to the first segment."""

    def __init__(self, source: nn.Module):
        super().__init__()
        self.words = copy.deepcopy(source.word_embeddings)
        self.segment = weights.parameter(source.token_type_embeddings.weight[0])
        self.positions = weights.parameter(source.position_embeddings.weight)
        self.norm = copy.deepcopy(source.LayerNorm)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.norm(self.words(tokens) + self.positions[: tokens.shape[1]] + self.segment)


class PostNormBlock(nn.Module):
    def __init__(self, source: nn.Module):
        super().__init__()
        attention = source.attention.self
        self.mix = FusedSelfAttention(
            weights.fused(attention.query, attention.key, attention.value),
            WrittenAttention(attention.attention_head_size**-0.5),
            copy.deepcopy(source.attention.output.dense),
            head_size=attention.attention_head_size,
        )
        self.norm1 = copy.deepcopy(source.attention.output.LayerNorm)
        self.feed = FeedForward(source.intermediate.dense, WrittenGelu(), source.output.dense)
        self.norm2 = copy.deepcopy(source.output.LayerNorm)

    def forward(self, x: Tensor, allowed: Tensor) -> Tensor:
        x = self.norm1(x + self.mix(x, allowed))
        return self.norm2(x + self.feed(x))


class TextEncoder(nn.Module):
    def __init__(self, source: nn.Module):
        super().__init__()
        self.embed = Embedder(source.embeddings)
        self.blocks = nn.ModuleList([PostNormBlock(layer) for layer in source.encoder.layer])
        self.summarize = copy.deepcopy(source.pooler.dense)

    def forward(self, tokens: Tensor, mask: Tensor) -> dict[str, Tensor]:
        allowed = padding_mask(mask)
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, allowed)
        return {"last_hidden_state": x, "pooler_output": self.summarize(x[:, 0]).tanh()}


def port_of(original: nn.Module) -> nn.Module:
    """Return the port of the model in models/bert.py."""
    return TextEncoder(original)
