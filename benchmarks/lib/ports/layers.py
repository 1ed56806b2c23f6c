"""Layers that several ports write out. Each is made from the original's layer whose work it does."""

import copy
import math

import torch
from torch import Tensor, nn

from ports import weights


class WrittenLayerNorm(nn.Module):
    """A layer norm over the last axis, from means and a square root."""

    def __init__(self, source: nn.LayerNorm):
        super().__init__()
        self.gain = weights.parameter(source.weight)
        self.shift = weights.parameter(source.bias)
        self.eps = source.eps

    def center(self, x: Tensor) -> Tensor:
        return x - x.mean(-1, keepdim=True)

    def forward(self, x: Tensor) -> Tensor:
        centered = self.center(x)
        variance = centered.square().mean(-1, keepdim=True)
        return centered / torch.sqrt(variance + self.eps) * self.gain + self.shift


class WrittenGelu(nn.Module):
    """The exact GELU, from the error function."""

    def forward(self, x: Tensor) -> Tensor:
        return 0.5 * x * (1 + torch.erf(x / math.sqrt(2)))


class FeedForward(nn.Module):
    """A transformer's two linear layers, with an activation between them."""

    def __init__(self, widen: nn.Linear, activation: nn.Module, narrow: nn.Linear):
        super().__init__()
        self.widen = copy.deepcopy(widen)
        self.activation = activation
        self.narrow = copy.deepcopy(narrow)

    def forward(self, x: Tensor) -> Tensor:
        return self.narrow(self.activation(self.widen(x)))


class ChannelsLastConv(nn.Module):
    """A convolution that takes and returns (batch, height, width, channels)."""

    def __init__(self, source: nn.Conv2d):
        super().__init__()
        self.conv = copy.deepcopy(source)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1).contiguous()


class PatchLinear(nn.Module):
    """A convolution whose stride is its size, as a linear layer on patches. Channels come last."""

    def __init__(self, source: nn.Conv2d):
        super().__init__()
        self.size = source.kernel_size[0]
        self.project = weights.linear(source.weight.permute(0, 2, 3, 1).flatten(1), source.bias)

    def forward(self, x: Tensor) -> Tensor:
        batch, height, width, channels = x.shape
        rows = height // self.size
        columns = width // self.size
        x = x[:, : rows * self.size, : columns * self.size]  # a convolution drops what fills no patch
        patches = x.reshape(batch, rows, self.size, columns, self.size, channels).transpose(2, 3)
        return self.project(patches.flatten(3))
