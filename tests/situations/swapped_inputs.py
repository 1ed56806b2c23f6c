"""The file computes b - a for a - b; its inputs have the exporter's default names."""

import torch
from _conversions import export
from torch import nn


class Net(nn.Module):
    def __init__(self, broken=False):
        super().__init__()
        self.broken = broken
        self.fc = nn.Linear(6, 4)

    def forward(self, a, b):
        return self.fc(b - a if self.broken else a - b)


def get_model(broken=False):
    torch.manual_seed(0)
    return Net(broken).eval().requires_grad_(False)


def get_inputs():
    torch.manual_seed(1)
    return (torch.randn(2, 6), torch.randn(2, 6))


def write_onnx(path):
    export(get_model(broken=True), get_inputs(), path)
