"""A correct static int8 segmentation model that returns its label map; 0.7% of labels flip on near ties."""

import torch
from _conversions import export, to_int8
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.c = nn.Conv2d(3, 8, 3)
        self.d = nn.Conv2d(8, 5, 1)

    def forward(self, x):
        return self.d(self.c(x).relu()).argmax(1)


def get_model():
    torch.manual_seed(0)
    return Net().eval().requires_grad_(False)


def get_inputs():
    torch.manual_seed(1)
    return (torch.randn(1, 3, 32, 32),)


def write_onnx(path):
    export(get_model(), get_inputs(), path)
    to_int8(path, get_inputs())
