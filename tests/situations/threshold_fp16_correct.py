"""A correct fp16 model that selects rows by sigmoid(score) > 0.5."""

import torch
from _conversions import export, to_fp16
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(8, 1)
        self.head = nn.Linear(8, 6)

    def forward(self, x):
        return self.head(x[self.gate(x)[:, 0].sigmoid() > 0.5]).mean(0)


def get_model():
    torch.manual_seed(0)
    return Net().eval().requires_grad_(False)


def get_inputs():
    torch.manual_seed(1)
    return (torch.randn(4000, 8) + 1,)


def write_onnx(path):
    export(get_model(), get_inputs(), path)
    to_fp16(path)
