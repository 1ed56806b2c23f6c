"""MobileNetV3, narrow: squeeze-and-excitation and hard swish."""

import torch
from _common import with_statistics
from torchvision.models.mobilenetv3 import InvertedResidualConfig, MobileNetV3


def get_model():
    shapes = [(16, 3, 16, 16, True, "RE", 2), (16, 3, 72, 24, False, "RE", 2), (24, 5, 96, 24, True, "HS", 1)]
    blocks = [InvertedResidualConfig(*shape, dilation=1, width_mult=1) for shape in shapes]
    return with_statistics(MobileNetV3(blocks, 64, num_classes=10), torch.randn(8, 3, 64, 64))


def get_inputs():
    return (torch.randn(1, 3, 64, 64),)
