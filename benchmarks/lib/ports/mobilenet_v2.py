"""MobileNetV2 on activations that are really permuted to (batch, height, width, channels).

Each 1x1 convolution is a linear layer with its batch norm folded in. The other batch norms are written out.
"""

import copy

import torch
from torch import Tensor, nn

from ports import weights
from ports.layers import ChannelsLastConv


def pointwise(conv: nn.Conv2d, norm: nn.BatchNorm2d) -> nn.Linear:
    """Return a 1x1 convolution and its batch norm as one linear layer."""
    folding = weights.Folding.of(conv, norm)
    return weights.linear(folding.weight.flatten(1), folding.bias)


def relu6(x: Tensor) -> Tensor:
    return x.clamp(0, 6)


class WrittenBatchNorm(nn.Module):
    def __init__(self, source: nn.BatchNorm2d):
        super().__init__()
        self.gain = weights.parameter(source.weight)
        self.shift = weights.parameter(source.bias)
        self.register_buffer("mean", source.running_mean.clone())
        self.register_buffer("variance", source.running_var.clone())
        self.eps = source.eps

    def center(self, x: Tensor) -> Tensor:
        return x - self.mean

    def forward(self, x: Tensor) -> Tensor:
        return self.center(x) * torch.rsqrt(self.variance + self.eps) * self.gain + self.shift


class Spatial(nn.Module):
    """A 3x3 convolution, its batch norm and ReLU6."""

    def __init__(self, source: nn.Sequential):
        super().__init__()
        self.filter = ChannelsLastConv(source[0])
        self.norm = WrittenBatchNorm(source[1])

    def forward(self, x: Tensor) -> Tensor:
        return relu6(self.norm(self.filter(x)))


class Bottleneck(nn.Module):
    def __init__(self, source: nn.Module):
        super().__init__()
        *expansions, depthwise, projection, projection_norm = source.conv
        self.expand = None
        if expansions:  # the first block has none
            conv, norm, _ = expansions[0]
            self.expand = pointwise(conv, norm)
        self.depthwise = Spatial(depthwise)
        self.project = pointwise(projection, projection_norm)
        self.is_residual = source.use_res_connect

    def forward(self, x: Tensor) -> Tensor:
        wide = x if self.expand is None else relu6(self.expand(x))
        narrow = self.project(self.depthwise(wide))
        return x + narrow if self.is_residual else narrow


class ChannelsLastMobileNet(nn.Module):
    def __init__(self, source: nn.Module):
        super().__init__()
        stem, *blocks, last = source.features
        self.stem = Spatial(stem)
        self.blocks = nn.Sequential(*[Bottleneck(block) for block in blocks])
        self.widen = pointwise(last[0], last[1])
        self.head = copy.deepcopy(source.classifier[1])

    def forward(self, x: Tensor) -> Tensor:
        x = self.blocks(self.stem(x.permute(0, 2, 3, 1).contiguous()))
        return self.head(relu6(self.widen(x)).mean((1, 2)))


def port_of(original: nn.Module) -> nn.Module:
    """Return the port of the model in models/mobilenet_v2.py."""
    return ChannelsLastMobileNet(original)
