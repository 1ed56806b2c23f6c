"""A correct U-Net with dynamic height and width. The model itself takes only multiples of 8, and the file
raises just where it does."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.downs = nn.ModuleList(nn.Conv2d(4, 4, 3, stride=2, padding=1) for _ in range(3))
        self.ups = nn.ModuleList(nn.Conv2d(8, 4, 3, padding=1) for _ in range(3))

    def forward(self, x):
        skips = []
        for down in self.downs:
            skips.append(x)
            x = down(x).relu()
        for up in self.ups:
            x = up(torch.cat([nn.functional.interpolate(x, scale_factor=2.0), skips.pop()], 1))
        return x


def get_model():
    torch.manual_seed(0)
    return Model().eval().requires_grad_(False)


def get_inputs():
    torch.manual_seed(1)
    return (torch.randn(1, 4, 16, 24),)


def write_onnx(path):
    axes = {"x": {0: "batch", 2: "height", 3: "width"}}
    torch.onnx.export(
        get_model(),
        get_inputs(),
        str(path),
        dynamo=False,
        opset_version=18,
        input_names=["x"],
        dynamic_axes=axes,
    )
