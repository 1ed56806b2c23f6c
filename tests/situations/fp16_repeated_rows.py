"""A correct fp16 file. Each image's vector is repeated, so in a batch of two a channel holds two values."""

import torch
from _conversions import export, to_fp16
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.summary = nn.Linear(32, 64)
        self.fc1 = nn.Linear(64, 96)
        self.fc2 = nn.Linear(96, 8)

    def forward(self, x):
        queries = self.summary(x)[:, None].repeat(1, 32, 1)
        return self.fc2(self.fc1(queries).relu())


def get_model():
    torch.manual_seed(0)
    return Net().eval()


def get_inputs():
    torch.manual_seed(1)
    return (torch.randn(2, 32),)


def write_onnx(path):
    export(get_model(), get_inputs(), path)
    to_fp16(path)
