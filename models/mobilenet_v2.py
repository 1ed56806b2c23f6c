"""MobileNetV2, narrow: inverted residuals and ReLU6."""

import torch
from _common import with_statistics
from torchvision.models import MobileNetV2


def get_model():
    stages = [[1, 16, 1, 1], [6, 24, 2, 2], [6, 32, 2, 2]]
    return with_statistics(MobileNetV2(10, 0.5, stages), torch.randn(8, 3, 64, 64))


def get_inputs():
    return (torch.randn(1, 3, 64, 64),)
