"""ncnn returns one row too many: torch drops a window that would start in the padding."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import nn


class Middle(nn.Module):
    def forward(self, x):
        return F.max_pool2d(x, 2, stride=2, padding=1, ceil_mode=True)


def get_model():
    torch.manual_seed(0)
    layers = OrderedDict(stem=nn.Conv2d(3, 4, 3, padding=1), middle=Middle(), head=nn.Conv2d(4, 2, 1))
    return nn.Sequential(layers).eval()


def get_inputs():
    return (2 * torch.randn(1, 3, 7, 10, generator=torch.Generator().manual_seed(1)),)
