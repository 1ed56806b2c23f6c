"""No score passes the threshold, so the box head, negated in the file, runs on an empty tensor."""

import torch
from _conversions import export
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.score = nn.Linear(8, 1)
        self.box = nn.Linear(8, 4)

    def forward(self, x):
        return self.box(x[self.score(x)[:, 0].sigmoid() > 0.95])


def get_model():
    torch.manual_seed(0)
    return Net().eval().requires_grad_(False)


def get_inputs():
    torch.manual_seed(1)
    return (torch.randn(20, 8),)


def write_onnx(path):
    model = get_model()
    model.box.weight.neg_()
    export(model, get_inputs(), path)
