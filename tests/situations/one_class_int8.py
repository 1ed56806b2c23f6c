"""int8: one class of 1,000 has a negated weight row."""

import torch
from _conversions import export, to_int8
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(32, 64)
        self.fc = nn.Linear(64, 1000)

    def forward(self, x):
        return self.fc(self.body(x).relu())


def get_model():
    torch.manual_seed(0)
    return Net().eval().requires_grad_(False)


def get_inputs():
    torch.manual_seed(1)
    return (torch.randn(8, 32),)


def write_onnx(path):
    model = get_model()
    model.fc.weight[417].neg_()
    export(model, get_inputs(), path)
    to_int8(path, get_inputs())
