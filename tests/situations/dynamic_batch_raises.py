"""The file declares a dynamic batch, but len() froze it in a Reshape, so it raises for every batch but 2."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.fc = nn.Conv2d(3, 4, 3), nn.Linear(144, 5)

    def forward(self, x):
        return self.fc(self.conv(x).view(len(x), 144))


def get_model():
    torch.manual_seed(0)
    return Model().eval().requires_grad_(False)


def get_inputs():
    torch.manual_seed(1)
    return (torch.randn(2, 3, 8, 8),)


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
