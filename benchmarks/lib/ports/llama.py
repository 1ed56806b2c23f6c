"""Llama with fused QKV, fused gate and up, and its attention written out.

The original writes out its RMS norm, and the port calls torch's.
"""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional

from ports import weights
from ports.attention import WrittenAttention, causal_mask, merge_heads, split_heads


def rms_norm(source: nn.Module) -> nn.RMSNorm:
    """Return torch's RMS norm, with the gain and the epsilon of one of Llama's."""
    norm = nn.RMSNorm(source.weight.shape, source.variance_epsilon)
    norm.weight = weights.parameter(source.weight)
    return norm


class Rotation(nn.Module):
    """Turns each pair of channels, one from either half of a head, by an angle that grows with position."""

    def __init__(self, frequencies: Tensor):
        super().__init__()
        self.register_buffer("frequencies", frequencies.clone())

    def forward(self, x: Tensor) -> Tensor:
        angles = torch.arange(x.shape[-2], device=x.device)[:, None] * self.frequencies
        cos = angles.cos()
        sin = angles.sin()
        real, imaginary = x.chunk(2, dim=-1)
        return torch.cat([real * cos - imaginary * sin, real * sin + imaginary * cos], dim=-1)


class GroupedAttention(nn.Module):
    def __init__(self, source: nn.Module, frequencies: Tensor):
        super().__init__()
        projections = [source.q_proj, source.k_proj, source.v_proj]
        self.head_size = source.head_dim
        self.head_counts = [projection.out_features // self.head_size for projection in projections]
        self.queries_per_key = source.num_key_value_groups
        self.qkv = weights.fused(*projections)
        self.rotate = Rotation(frequencies)
        self.core = WrittenAttention(self.head_size**-0.5)
        self.out = copy.deepcopy(source.o_proj)

    def forward(self, x: Tensor, allowed: Tensor) -> Tensor:
        query, key, value = split_heads(self.qkv(x), self.head_size).split(self.head_counts, dim=1)
        query = self.rotate(query)
        key = self.rotate(key).repeat_interleave(self.queries_per_key, dim=1)
        value = value.repeat_interleave(self.queries_per_key, dim=1)
        return self.out(merge_heads(self.core(query, key, value, allowed)))


class SwiGlu(nn.Module):
    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        return functional.silu(gate) * up


class GatedFeedForward(nn.Module):
    def __init__(self, source: nn.Module):
        super().__init__()
        self.gate_up = weights.fused(source.gate_proj, source.up_proj)
        self.glu = SwiGlu()
        self.down = copy.deepcopy(source.down_proj)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up(x).chunk(2, dim=-1)
        return self.down(self.glu(gate, up))


class RotaryBlock(nn.Module):
    def __init__(self, source: nn.Module, frequencies: Tensor):
        super().__init__()
        self.norm1 = rms_norm(source.input_layernorm)
        self.mix = GroupedAttention(source.self_attn, frequencies)
        self.norm2 = rms_norm(source.post_attention_layernorm)
        self.feed = GatedFeedForward(source.mlp)

    def forward(self, x: Tensor, allowed: Tensor) -> Tensor:
        x = x + self.mix(self.norm1(x), allowed)
        return x + self.feed(self.norm2(x))


class FusedDecoder(nn.Module):
    def __init__(self, source: nn.Module):
        super().__init__()
        body = source.model
        self.words = copy.deepcopy(body.embed_tokens)
        self.blocks = nn.ModuleList([RotaryBlock(layer, body.rotary_emb.inv_freq) for layer in body.layers])
        self.last_norm = rms_norm(body.norm)
        self.unembed = copy.deepcopy(source.lm_head)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> dict[str, Tensor]:
        allowed = causal_mask(attention_mask)
        x = self.words(input_ids)
        for block in self.blocks:
            x = block(x, allowed)
        return {"logits": self.unembed(self.last_norm(x))}


def port_of(original: nn.Module) -> nn.Module:
    """Return the port of the model in models/llama.py."""
    return FusedDecoder(original)
