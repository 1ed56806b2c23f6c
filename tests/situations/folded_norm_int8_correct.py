"""A correct dynamic int8 file. Its batch norms, which scale by 0.85 to 1.15, were folded first."""

import torch
from torch import nn


def unit(before, after):
    norm = nn.BatchNorm2d(after)
    norm.weight.data.uniform_(0.85, 1.15)
    norm.bias.data.normal_(std=0.5)
    conv = nn.Conv2d(before, after, 3, padding=1, bias=False)
    nn.init.kaiming_normal_(conv.weight)
    return nn.Sequential(conv, norm, nn.Hardswish())


def get_model():
    torch.manual_seed(0)
    return nn.Sequential(
        unit(3, 16), unit(16, 16), unit(16, 24), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(24, 4)
    ).eval()


def get_inputs():
    torch.manual_seed(1)
    return (torch.randn(1, 3, 16, 24),)


def fresh_inputs():
    return [(torch.randn(1, 3, 16, 24),) for _ in range(3)]


def write_onnx(path):
    from onnxruntime import quantization as q

    torch.onnx.export(get_model(), get_inputs(), str(path), dynamo=False, opset_version=17)
    q.quantize_dynamic(str(path), str(path), weight_type=q.QuantType.QUInt8)
