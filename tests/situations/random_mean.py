"""8 normal draws; the file's RandomNormalLike has mean 1e6."""

import torch
from _conversions import export, set_attribute
from torch import nn


class Noise(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.enc = nn.Linear(16, 8)
        self.noise = Noise()
        self.dec = nn.Linear(8, 4)

    def forward(self, x):
        return self.dec(self.noise(self.enc(x)))


def get_model():
    torch.manual_seed(0)
    return Net().eval().requires_grad_(False)


def get_inputs():
    torch.manual_seed(1)
    return (torch.randn(1, 16),)


def write_onnx(path):
    export(get_model(), get_inputs(), path)
    set_attribute(path, "Random", mean=1e6)
