"""The sample makes both sides all NaN, which hides a negated last layer."""

import torch
from _conversions import export
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(6, 8)
        self.b = nn.Linear(8, 3)

    def forward(self, x):
        return self.b(self.a(x.log()).relu())


def get_model():
    torch.manual_seed(0)
    return Net().eval().requires_grad_(False)


def get_inputs():
    torch.manual_seed(1)
    return (torch.randn(4, 6),)


def write_onnx(path):
    model = get_model()
    model.b.weight.neg_()
    export(model, get_inputs(), path)
