"""EfficientNet, in timm's smallest configuration."""

import torch
from _common import with_statistics
from timm import create_model


def get_model():
    return with_statistics(create_model("test_efficientnet", num_classes=10), torch.randn(8, 3, 64, 64))


def get_inputs():
    return (torch.randn(1, 3, 64, 64),)
