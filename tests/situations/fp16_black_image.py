"""An image decoder is exported after half(). Its trunk passes 65,504 before a group norm. The CPU
provider hides that by computing in float32; where each result is rounded to fp16, the picture is all
NaN."""

import torch
from torch import nn


class Up(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.conv = nn.Conv2d(16, 16, 3, padding=1)
        self.conv.weight.data *= gain

    def forward(self, x):
        return self.conv(nn.functional.interpolate(x, scale_factor=2.0))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(4, 16, 3, padding=1)
        self.ups = nn.Sequential(Up(30), Up(80), Up(90))
        self.norm, self.out = nn.GroupNorm(4, 16), nn.Conv2d(16, 3, 3, padding=1)

    def forward(self, latent):
        return self.out(nn.functional.silu(self.norm(self.ups(self.stem(latent)))))


def get_model():
    torch.manual_seed(0)
    return Model().eval().requires_grad_(False)


def get_inputs():
    torch.manual_seed(1)
    return (torch.randn(1, 4, 4, 4) * 3,)


def write_onnx(path):
    model, sample = get_model().half(), (get_inputs()[0].half(),)
    torch.onnx.export(model, sample, str(path), dynamo=False, opset_version=14, input_names=["latent"])
