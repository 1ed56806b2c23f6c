"""4,096 uniform draws; the file draws from [-0.03, 1), so 3% of the logs are NaN."""

import torch
from _conversions import export, set_attribute
from torch import nn


class Gumbel(nn.Module):
    def __init__(self, broken):
        super().__init__()
        self.broken = broken

    def forward(self, x):
        u = torch.randn_like(x) if self.broken else torch.rand_like(x)
        return x - torch.log(-torch.log(u))


class Net(nn.Module):
    def __init__(self, broken=False):
        super().__init__()
        self.broken = broken
        self.fc = nn.Linear(12, 64)
        self.gumbel = Gumbel(False)

    def forward(self, x):
        return self.gumbel(self.fc(x))


def get_model(broken=False):
    torch.manual_seed(0)
    return Net(broken).eval().requires_grad_(False)


def get_inputs():
    torch.manual_seed(1)
    return (torch.randn(64, 12),)


def write_onnx(path):
    export(get_model(), get_inputs(), path)
    set_attribute(path, "Random", low=-0.03)
