"""A correct dynamic int8 file, 0.2% off; its folded batch norms are untrained, so each is nearly the
identity.
"""

import torch
from torch import nn


def get_model():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1, bias=False),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 16, 3, padding=1, bias=False),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(16, 5),
    ).eval()


def get_inputs():
    torch.manual_seed(1)
    return (torch.randn(1, 3, 16, 16),)


def write_onnx(path):
    from onnxruntime import quantization as q

    torch.onnx.export(get_model(), get_inputs(), str(path), dynamo=False, opset_version=18)
    q.quantize_dynamic(str(path), str(path), weight_type=q.QuantType.QUInt8)
