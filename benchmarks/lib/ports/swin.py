"""Swin with QKV split, its position bias looked up once, and torch's kernel for the attention."""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional

from ports import weights
from ports.attention import SplitSelfAttention
from ports.layers import FeedForward, PatchLinear

MASKED_SCORE = -100.0  # what Swin adds to the score of a hidden key


def to_windows(x: Tensor, size: int) -> Tensor:
    """Return (batch, height, width, channels) as (batch, windows, size * size, channels)."""
    batch, height, width, channels = x.shape
    x = x.reshape(batch, height // size, size, width // size, size, channels)
    return x.transpose(2, 3).reshape(batch, -1, size * size, channels)


def from_windows(windows: Tensor, size: int, height: int, width: int) -> Tensor:
    """Return the image that `to_windows` cut up."""
    batch = windows.shape[0]
    x = windows.reshape(batch, height // size, width // size, size, size, -1)
    return x.transpose(2, 3).reshape(batch, height, width, -1)


class BiasedAttention(nn.Module):
    """Torch's attention kernel, with a bias for each pair of places in a window."""

    def __init__(self, position_bias: Tensor, scale: float):
        super().__init__()
        self.position_bias = weights.parameter(position_bias)
        self.scale = scale

    def forward(self, query: Tensor, key: Tensor, value: Tensor, allowed: Tensor | None = None) -> Tensor:
        bias = self.position_bias
        if allowed is not None:
            bias = torch.where(allowed, bias, bias + MASKED_SCORE)
        return functional.scaled_dot_product_attention(query, key, value, bias, scale=self.scale)


class WindowMixer(nn.Module):
    """Attention within windows, which every other block shifts by half their size."""

    def __init__(self, source: nn.Module):
        super().__init__()
        self.size = source.window_size[0]
        self.shift = source.shift_size[0]
        head_size = source.qkv.in_features // source.num_heads
        self.attend = SplitSelfAttention(
            weights.split(source.qkv, 3),
            BiasedAttention(source.get_relative_position_bias(), head_size**-0.5),
            copy.deepcopy(source.proj),
            head_size=head_size,
        )

    def shift_along(self, length: int) -> int:
        """Return the shift of an axis, which is none if one window covers it."""
        return self.shift if length > self.size else 0

    def seam_mask(self, x: Tensor) -> Tensor:
        """Return the mask that keeps apart the pixels which only the shift brought into one window."""
        _, height, width, _ = x.shape
        wrapped_rows = torch.arange(height, device=x.device) >= height - self.shift_along(height)
        wrapped_columns = torch.arange(width, device=x.device) >= width - self.shift_along(width)
        regions = 2 * wrapped_rows.long()[:, None] + wrapped_columns.long()[None, :]
        regions = to_windows(regions[None, :, :, None], self.size)
        return (regions == regions.transpose(-2, -1)).unsqueeze(2)

    def forward(self, x: Tensor) -> Tensor:
        _, image_height, image_width, _ = x.shape
        x = functional.pad(x, (0, 0, 0, -image_width % self.size, 0, -image_height % self.size))
        _, height, width, _ = x.shape
        down = self.shift_along(height)
        across = self.shift_along(width)
        allowed = None
        if self.shift:
            x = x.roll((-down, -across), dims=(1, 2))
            allowed = self.seam_mask(x)
        x = from_windows(self.attend(to_windows(x, self.size), allowed), self.size, height, width)
        if self.shift:
            x = x.roll((down, across), dims=(1, 2))
        return x[:, :image_height, :image_width]


class WindowBlock(nn.Module):
    def __init__(self, source: nn.Module):
        super().__init__()
        self.before_mix = copy.deepcopy(source.norm1)
        self.mix = WindowMixer(source.attn)
        self.before_feed = copy.deepcopy(source.norm2)
        self.feed = FeedForward(source.mlp[0], nn.GELU(), source.mlp[3])

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.mix(self.before_mix(x))
        return x + self.feed(self.before_feed(x))


class SpaceToDepth(nn.Module):
    """Puts the channels of each 2x2 pixels side by side, the left two first."""

    def forward(self, x: Tensor) -> Tensor:
        x = functional.pad(x, (0, 0, 0, x.shape[2] % 2, 0, x.shape[1] % 2))
        batch, height, width, channels = x.shape
        x = x.reshape(batch, height // 2, 2, width // 2, 2, channels)
        return x.permute(0, 1, 3, 4, 2, 5).flatten(3)


class Shrink(nn.Module):
    def __init__(self, source: nn.Module):
        super().__init__()
        self.gather = SpaceToDepth()
        self.normalize = copy.deepcopy(source.norm)
        self.project = copy.deepcopy(source.reduction)

    def forward(self, x: Tensor) -> Tensor:
        return self.project(self.normalize(self.gather(x)))


class WindowClassifier(nn.Module):
    def __init__(self, source: nn.Module):
        super().__init__()
        stem, fine_blocks, merging, coarse_blocks = source.features
        self.stem = PatchLinear(stem[0])
        self.stem_norm = copy.deepcopy(stem[2])
        self.fine = nn.Sequential(*[WindowBlock(block) for block in fine_blocks])
        self.shrink = Shrink(merging)
        self.coarse = nn.Sequential(*[WindowBlock(block) for block in coarse_blocks])
        self.last_norm = copy.deepcopy(source.norm)
        self.classify = copy.deepcopy(source.head)

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem_norm(self.stem(x.permute(0, 2, 3, 1)))
        x = self.coarse(self.shrink(self.fine(x)))
        return self.classify(self.last_norm(x).mean((1, 2)))


def port_of(original: nn.Module) -> nn.Module:
    """Return the port of the model in models/swin.py."""
    return WindowClassifier(original)
