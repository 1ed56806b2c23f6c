"""float32: the class head is negated; its scores (YOLO's bias prior of -8) share an output with boxes of up
to 640.
"""

import torch
from _conversions import export
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Conv2d(3, 8, 3, padding=1)
        self.box = nn.Conv2d(8, 4, 1)
        self.cls = nn.Conv2d(8, 6, 1)
        self.cls.bias.data -= 8

    def forward(self, x):
        h = self.body(x).relu()
        return torch.cat([self.box(h).sigmoid() * 640, self.cls(h).sigmoid()], 1).flatten(2)


def get_model():
    torch.manual_seed(0)
    return Net().eval().requires_grad_(False)


def get_inputs():
    torch.manual_seed(1)
    return (torch.randn(1, 3, 8, 8),)


def write_onnx(path):
    model = get_model()
    model.cls.weight.neg_()
    export(model, get_inputs(), path)
