"""fp16: a 40-layer recurrence magnifies the rounding until the output is unrelated to the model's."""

import torch
from _conversions import export, to_fp16
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(40))
        for layer in self.layers:
            nn.init.normal_(layer.weight, std=3.5 / 32**0.5)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
        return x


def get_model():
    torch.manual_seed(0)
    return Net().eval().requires_grad_(False)


def get_inputs():
    torch.manual_seed(1)
    return (torch.randn(8, 32),)


def write_onnx(path):
    export(get_model(), get_inputs(), path)
    to_fp16(path)
