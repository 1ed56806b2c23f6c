"""ConvNeXt with two stages: channels-last norms and layer scale."""

import torch
from _common import as_if_trained
from torchvision.models.convnext import CNBlockConfig, ConvNeXt


def get_model():
    return as_if_trained(ConvNeXt([CNBlockConfig(16, 32, 1), CNBlockConfig(32, None, 2)], num_classes=10))


def get_inputs():
    return (torch.randn(1, 3, 64, 64),)
