"""The file froze the length at 8. Of 100 streamed samples only the first fits it, and it refuses the
other 99."""

import torch
from torch import nn


def get_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4)).eval().requires_grad_(False)


def get_inputs():
    generator = torch.Generator().manual_seed(1)
    for number in range(100):
        yield (torch.randn(1, 8 + number, 8, generator=generator),)


def write_onnx(path):
    torch.onnx.export(get_model(), next(get_inputs()), str(path), dynamo=False, opset_version=18)
