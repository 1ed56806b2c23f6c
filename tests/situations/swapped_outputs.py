"""The file's output named start_logits holds end_logits, and the reverse."""

import torch
from _conversions import export
from torch import nn


class Net(nn.Module):
    def __init__(self, broken=False):
        super().__init__()
        self.broken = broken
        self.start = nn.Linear(8, 1)
        self.end = nn.Linear(8, 1)

    def forward(self, x):
        a, b = self.start(x)[..., 0], self.end(x)[..., 0]
        return (b, a) if self.broken else {"start_logits": a, "end_logits": b}


def get_model(broken=False):
    torch.manual_seed(0)
    return Net(broken).eval().requires_grad_(False)


def get_inputs():
    torch.manual_seed(1)
    return (torch.randn(2, 12, 8),)


def write_onnx(path):
    export(get_model(broken=True), get_inputs(), path, output_names=["start_logits", "end_logits"])
