"""A policy masks illegal actions with -1e9; the file's head is negated, so it picks the worst action."""

import torch
from _conversions import export
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(8, 16)
        self.head = nn.Linear(16, 10)

    def forward(self, x, legal):
        return self.head(self.body(x).tanh()).masked_fill(~legal, -1e9)


def get_model():
    torch.manual_seed(0)
    return Net().eval().requires_grad_(False)


def get_inputs():
    torch.manual_seed(1)
    return (torch.randn(4, 8), torch.rand(4, 10) > 0.3)


def write_onnx(path):
    model = get_model()
    model.head.weight.neg_()
    export(model, get_inputs(), path)
