"""ResNet-18 with its batch norms folded into the convolutions, in the channels-last memory format."""

import copy

import torch
from torch import Tensor, nn

from ports import weights


class FoldedConv(nn.Conv2d):
    """A convolution that also does the work of the batch norm after it."""

    def __init__(self, conv: nn.Conv2d, norm: nn.BatchNorm2d):
        super().__init__(
            conv.in_channels, conv.out_channels, conv.kernel_size, conv.stride, conv.padding, device="meta"
        )
        self.load(weights.Folding.of(conv, norm))

    def load(self, folding: weights.Folding) -> None:
        """Take the folded weight and bias, and keep what they were made from."""
        self.folding = folding
        self.weight = nn.Parameter(folding.weight.contiguous(memory_format=torch.channels_last))
        self.bias = nn.Parameter(folding.bias)


class Residual(nn.Module):
    def __init__(self, source: nn.Module):
        super().__init__()
        self.first = FoldedConv(source.conv1, source.bn1)
        self.second = FoldedConv(source.conv2, source.bn2)
        self.shortcut = nn.Identity() if source.downsample is None else FoldedConv(*source.downsample)

    def forward(self, x: Tensor) -> Tensor:
        branch = self.second(self.first(x).relu())
        return (self.shortcut(x) + branch).relu()


class FoldedResNet(nn.Module):
    def __init__(self, source: nn.Module):
        super().__init__()
        self.stem = FoldedConv(source.conv1, source.bn1)
        self.pool = nn.MaxPool2d(3, stride=2, padding=1)
        blocks = [*source.layer1, *source.layer2, *source.layer3, *source.layer4]
        self.blocks = nn.Sequential(*[Residual(block) for block in blocks])
        self.head = copy.deepcopy(source.fc)

    def forward(self, x: Tensor) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        x = self.blocks(self.pool(self.stem(x).relu()))
        return self.head(x.mean((2, 3)))


def port_of(original: nn.Module) -> nn.Module:
    """Return the port of the model in models/resnet18.py."""
    return FoldedResNet(original)
