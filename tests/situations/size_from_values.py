"""One weight is 2% off, and a later length is computed from the values. The layers that use that length
are right."""

import torch
from torch import nn


class Crop(nn.Module):
    def forward(self, signal, width):
        window = signal[:, : width.ceil().long()]
        position = window.argmax(1)
        return window.mean(1), position % 7 * 0.5 + 1


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(8, 400)
        self.size = nn.Linear(8, 4, bias=False)
        self.crop = Crop()

    def forward(self, x):
        return self.crop(self.body(x).tanh().cumsum(1), self.size(x).abs().mean() * 500)


def get_model():
    torch.manual_seed(0)
    return Net().eval().requires_grad_(False)


def get_inputs():
    torch.manual_seed(1)
    return (torch.randn(16, 8),)


def write_onnx(path):
    model = get_model()
    model.size.weight.mul_(1.02)
    torch.onnx.export(model, get_inputs(), str(path), dynamo=False, opset_version=18)
