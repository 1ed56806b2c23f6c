"""The well-known YOLO int8 failure: boxes and scores share one scale, so every score is 0."""

import torch
from _conversions import export, to_int8
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Conv2d(3, 8, 3, padding=1)
        self.box = nn.Conv2d(8, 4, 1)
        self.cls = nn.Conv2d(8, 6, 1)

    def forward(self, x):
        h = self.body(x).relu()
        return torch.cat([self.box(h).sigmoid() * 640, self.cls(h).sigmoid()], 1).flatten(2)


def get_model():
    torch.manual_seed(0)
    return Net().eval().requires_grad_(False)


def get_inputs():
    torch.manual_seed(1)
    return (torch.randn(1, 3, 8, 8),)


def write_onnx(path):
    export(get_model(), get_inputs(), path)
    to_int8(path, get_inputs())
