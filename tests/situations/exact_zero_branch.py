"""The file writes sign(x) as (x + 1e-12) / |x + 1e-12|. Silent frames reach it as exact zeros, through a
layer with no bias, and get 1 where the model has 0."""

import torch
from torch import nn


class Polarity(nn.Module):
    def __init__(self, broken):
        super().__init__()
        self.broken = broken

    def forward(self, x):
        if self.broken:
            x = x + 1e-12
            return x / x.abs()
        return x.sign()


class Model(nn.Module):
    def __init__(self, broken=False):
        super().__init__()
        self.project, self.polarity, self.head = (
            nn.Linear(10, 16, bias=False),
            Polarity(broken),
            nn.Linear(16, 4),
        )

    def forward(self, frames):
        return self.head(self.polarity(self.project(frames)))


def get_model(broken=False):
    torch.manual_seed(0)
    return Model(broken).eval().requires_grad_(False)


def get_inputs():
    torch.manual_seed(1)
    frames = torch.randn(12, 10)
    frames[9:] = 0
    return (frames,)


def write_onnx(path):
    torch.onnx.export(get_model(True), get_inputs(), str(path), dynamo=False, opset_version=18)
