"""Whisper's encoder with its convolutions as linear layers on frames, fused QKV, and attention written out.

The original scales the query, and the port the scores. The key has no bias, so zeros are fused for it.
"""

import copy

from torch import Tensor, nn
from torch.nn import functional

from ports import weights
from ports.attention import FusedSelfAttention, WrittenAttention
from ports.layers import FeedForward, WrittenLayerNorm


class FrameLinear(nn.Module):
    """A convolution over time, as a linear layer on neighbouring frames. Channels come last."""

    def __init__(self, source: nn.Conv1d):
        super().__init__()
        self.size = source.kernel_size[0]
        self.stride = source.stride[0]
        self.padding = (source.padding[0], source.padding[0])  # frames before the first, and after the last
        self.project = weights.linear(source.weight.flatten(1), source.bias)

    def forward(self, x: Tensor) -> Tensor:
        padded = functional.pad(x, (0, 0, *self.padding))
        return self.project(padded.unfold(1, self.size, self.stride).flatten(2))


class AudioBlock(nn.Module):
    def __init__(self, source: nn.Module):
        super().__init__()
        attention = source.self_attn
        self.norm1 = WrittenLayerNorm(source.self_attn_layer_norm)
        self.mix = FusedSelfAttention(
            weights.fused(attention.q_proj, attention.k_proj, attention.v_proj),
            WrittenAttention(attention.head_dim**-0.5),
            copy.deepcopy(attention.out_proj),
            head_size=attention.head_dim,
        )
        self.norm2 = WrittenLayerNorm(source.final_layer_norm)
        self.feed = FeedForward(source.fc1, nn.GELU(), source.fc2)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.mix(self.norm1(x))
        return x + self.feed(self.norm2(x))


class AudioEncoder(nn.Module):
    def __init__(self, source: nn.Module):
        super().__init__()
        self.stem = FrameLinear(source.conv1)
        self.shrink = FrameLinear(source.conv2)
        self.positions = weights.parameter(source.embed_positions.weight)
        self.blocks = nn.Sequential(*[AudioBlock(layer) for layer in source.layers])
        self.last_norm = WrittenLayerNorm(source.layer_norm)

    def forward(self, input_features: Tensor) -> dict[str, Tensor]:
        x = functional.gelu(self.stem(input_features.transpose(1, 2)))
        x = functional.gelu(self.shrink(x)) + self.positions
        return {"last_hidden_state": self.last_norm(self.blocks(x))}


def port_of(original: nn.Module) -> nn.Module:
    """Return the port of the model in models/whisper_encoder.py."""
    return AudioEncoder(original)
