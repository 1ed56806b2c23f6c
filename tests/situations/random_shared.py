"""The file draws one noise row and broadcasts it over the batch."""

import torch
from _conversions import export
from torch import nn


class Net(nn.Module):
    def __init__(self, broken=False):
        super().__init__()
        self.broken = broken
        self.fc = nn.Linear(8, 64)

    def forward(self, x):
        y = self.fc(x)
        return y + (torch.randn_like(y[:1]) if self.broken else torch.randn_like(y))


def get_model(broken=False):
    torch.manual_seed(0)
    return Net(broken).eval().requires_grad_(False)


def get_inputs():
    torch.manual_seed(1)
    return (torch.randn(32, 8),)


def write_onnx(path):
    export(get_model(broken=True), get_inputs(), path)
