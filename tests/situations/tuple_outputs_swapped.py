"""The model returns a tuple (start, end). The file's first output, start_logits, holds the end, and the
reverse."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, broken=False):
        super().__init__()
        self.broken, self.start, self.end = broken, nn.Linear(8, 1), nn.Linear(8, 1)

    def forward(self, x):
        start, end = self.start(x)[..., 0], self.end(x)[..., 0]
        return (end, start) if self.broken else (start, end)


def get_model(broken=False):
    torch.manual_seed(0)
    return Model(broken).eval().requires_grad_(False)


def get_inputs():
    torch.manual_seed(1)
    return (torch.randn(2, 12, 8),)


def write_onnx(path):
    names = ["start_logits", "end_logits"]
    torch.onnx.export(
        get_model(True), get_inputs(), str(path), dynamo=False, opset_version=18, output_names=names
    )
