"""The second output is averaged over the wrong axis: shape [2, 1, 10] for [2, 5, 1]."""

import torch
from _conversions import export
from torch import nn


class Net(nn.Module):
    def __init__(self, broken=False):
        super().__init__()
        self.broken = broken
        self.fc = nn.Linear(6, 10)

    def forward(self, x):
        y = self.fc(x)
        return y, y.mean(1 if self.broken else 2, keepdim=True)


def get_model(broken=False):
    torch.manual_seed(0)
    return Net(broken).eval().requires_grad_(False)


def get_inputs():
    torch.manual_seed(1)
    return (torch.randn(2, 5, 6),)


def write_onnx(path):
    export(get_model(broken=True), get_inputs(), path)
