"""The file has the tanh form of GELU on purpose, as optimum's O3 writes it. The output is far inside
--max-error."""

import torch
from torch import nn


def get_model(approximate="none"):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 64), nn.GELU(approximate), nn.Linear(64, 8)).eval()


def get_inputs():
    torch.manual_seed(1)
    return (2 * torch.randn(8, 32),)


def write_onnx(path):
    torch.onnx.export(get_model("tanh"), get_inputs(), str(path), dynamo=False, opset_version=20)
