"""A correct file whose outputs have as many rows as there are scores over a threshold, which may be none."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.score = nn.Conv2d(2, 1, 3, padding=1)

    def forward(self, x):
        scores = self.score(x)[:, 0].sigmoid()
        found = scores > 0.7
        return found.nonzero(), scores[found]


def get_model():
    torch.manual_seed(0)
    return Model().eval().requires_grad_(False)


def get_inputs():
    torch.manual_seed(1)
    return (torch.randn(2, 2, 10, 12),)


def write_onnx(path):
    axes = {"x": {0: "batch"}}
    torch.onnx.export(
        get_model(),
        get_inputs(),
        str(path),
        dynamo=False,
        opset_version=18,
        input_names=["x"],
        dynamic_axes=axes,
    )
