"""The file lacks the second output altogether; --strict is given."""

import torch
from _conversions import export
from torch import nn


class Net(nn.Module):
    def __init__(self, broken=False):
        super().__init__()
        self.broken = broken
        self.body = nn.Linear(6, 8)
        self.cls = nn.Linear(8, 3)
        self.box = nn.Linear(8, 4)

    def forward(self, x):
        h = self.body(x).relu()
        return self.cls(h) if self.broken else (self.cls(h), self.box(h))


def get_model(broken=False):
    torch.manual_seed(0)
    return Net(broken).eval().requires_grad_(False)


def get_inputs():
    torch.manual_seed(1)
    return (torch.randn(2, 6),)


def write_onnx(path):
    export(get_model(broken=True), get_inputs(), path)
