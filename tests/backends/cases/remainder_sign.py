"""ncnn rounds the quotient to nearest, where torch rounds it down, so the sign may be the other."""

from collections import OrderedDict

import torch
from torch import nn


class Middle(nn.Module):
    def forward(self, x):
        return torch.remainder(x, -1.5)


def get_model():
    torch.manual_seed(0)
    layers = OrderedDict(stem=nn.Conv2d(3, 4, 3, padding=1), middle=Middle(), head=nn.Conv2d(4, 2, 1))
    return nn.Sequential(layers).eval()


def get_inputs():
    return (2 * torch.randn(1, 3, 7, 10, generator=torch.Generator().manual_seed(1)),)
