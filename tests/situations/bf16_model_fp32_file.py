"""A model that is held in bfloat16, and its correct float32 export: they are 0.5% apart, which is
bfloat16's rounding."""

import torch
from torch import nn


def get_model():
    torch.manual_seed(0)
    return (
        nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.LayerNorm(128), nn.Linear(128, 10)).bfloat16().eval()
    )


def get_inputs():
    torch.manual_seed(1)
    return (torch.randn(8, 64).bfloat16(),)


def write_onnx(path):
    torch.onnx.export(
        get_model().float(), (get_inputs()[0].float(),), str(path), dynamo=False, opset_version=18
    )
