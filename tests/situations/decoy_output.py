"""The file's output named `logits` is negated; a debugging output beside it holds the right values."""

import torch
from _conversions import export
from torch import nn


class Net(nn.Module):
    def __init__(self, broken=False):
        super().__init__()
        self.broken = broken
        self.fc = nn.Linear(6, 8)

    def forward(self, x):
        h = self.fc(x)
        return (-h, h) if self.broken else {"logits": h}


def get_model(broken=False):
    torch.manual_seed(0)
    return Net(broken).eval().requires_grad_(False)


def get_inputs():
    torch.manual_seed(1)
    return (torch.randn(2, 6),)


def write_onnx(path):
    export(get_model(broken=True), get_inputs(), path, output_names=["logits", "debug"])
