"""The U-Net with group norm and SiLU written out, and a pixel shuffle for its transposed convolution."""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional

from ports import weights


class WrittenGroupNorm(nn.Module):
    def __init__(self, source: nn.GroupNorm):
        super().__init__()
        self.groups = source.num_groups
        self.gain = weights.parameter(source.weight[:, None, None])
        self.shift = weights.parameter(source.bias[:, None, None])
        self.eps = source.eps

    def forward(self, x: Tensor) -> Tensor:
        grouped = x.reshape(x.shape[0], self.groups, -1)
        variance, mean = torch.var_mean(grouped, dim=-1, correction=0, keepdim=True)
        normalized = (grouped - mean) * torch.rsqrt(variance + self.eps)
        return normalized.reshape(x.shape) * self.gain + self.shift


class Swish(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x * torch.sigmoid(x)


class ConvUnit(nn.Module):
    def __init__(self, conv: nn.Conv2d, norm: nn.GroupNorm):
        super().__init__()
        self.conv = copy.deepcopy(conv)
        self.norm = WrittenGroupNorm(norm)
        self.swish = Swish()

    def forward(self, x: Tensor) -> Tensor:
        return self.swish(self.norm(self.conv(x)))


class DoubleConv(nn.Module):
    def __init__(self, source: nn.Sequential):
        super().__init__()
        self.first = ConvUnit(source[0], source[1])
        self.second = ConvUnit(source[3], source[4])

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x))


class Interpolation(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return functional.interpolate(x, scale_factor=2, mode="bilinear", align_corners=False)


class SubpixelConv(nn.Module):
    """A 2x2 transposed convolution of stride 2, as a 1x1 convolution to four times the channels."""

    def __init__(self, source: nn.ConvTranspose2d):
        super().__init__()
        self.weight = weights.parameter(source.weight.flatten(1).T[:, :, None, None])
        self.bias = weights.parameter(source.bias.repeat_interleave(4))

    def forward(self, x: Tensor) -> Tensor:
        return functional.pixel_shuffle(functional.conv2d(x, self.weight, self.bias), 2)


class Join(nn.Module):
    def forward(self, grown: Tensor, skipped: Tensor) -> Tensor:
        return torch.cat([grown, skipped], dim=1)


class DecoderLevel(nn.Module):
    def __init__(self, grow: nn.Module, source: nn.Sequential):
        super().__init__()
        self.grow = grow
        self.join = Join()
        self.convs = DoubleConv(source)

    def forward(self, x: Tensor, skipped: Tensor) -> Tensor:
        return self.convs(self.join(self.grow(x), skipped))


class EncoderDecoder(nn.Module):
    def __init__(self, source: nn.Module):
        super().__init__()
        self.encoder = nn.ModuleList([DoubleConv(source.down1), DoubleConv(source.down2)])
        self.bottom = DoubleConv(source.middle)
        self.decoder = nn.ModuleList(
            [DecoderLevel(Interpolation(), source.up2), DecoderLevel(SubpixelConv(source.grow1), source.up1)]
        )
        self.classify = copy.deepcopy(source.head)

    def forward(self, image: Tensor) -> Tensor:
        x = image
        skipped = []
        for level in self.encoder:
            x = level(x)
            skipped.append(x)
            x = functional.max_pool2d(x, 2)
        x = self.bottom(x)
        for level in self.decoder:
            x = level(x, skipped.pop())
        return self.classify(x)


def port_of(original: nn.Module) -> nn.Module:
    """Return the port of the model in models/unet.py."""
    return EncoderDecoder(original)
