"""fp16: the class scores are in reversed order in the output that also holds boxes."""

import torch
from _conversions import export, to_fp16
from torch import nn


class Net(nn.Module):
    def __init__(self, broken=False):
        super().__init__()
        self.broken = broken
        self.body = nn.Conv2d(3, 8, 3, padding=1)
        self.box = nn.Conv2d(8, 4, 1)
        self.cls = nn.Conv2d(8, 6, 1)

    def forward(self, x):
        h = self.body(x).relu()
        scores = self.cls(h).sigmoid()
        return torch.cat(
            [self.box(h).sigmoid() * 1280, scores.flip(1) if self.broken else scores], 1
        ).flatten(2)


def get_model(broken=False):
    torch.manual_seed(0)
    return Net(broken).eval().requires_grad_(False)


def get_inputs():
    torch.manual_seed(1)
    return (torch.randn(1, 3, 8, 8),)


def write_onnx(path):
    export(get_model(broken=True), get_inputs(), path)
    to_fp16(path)
