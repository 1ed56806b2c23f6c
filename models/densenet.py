"""DenseNet with two short blocks: batch norms that no convolution absorbs."""

import torch
from _common import with_statistics
from torchvision.models import DenseNet


def get_model():
    return with_statistics(DenseNet(8, (2, 2), 16, num_classes=10), torch.randn(8, 3, 64, 64))


def get_inputs():
    return (torch.randn(1, 3, 64, 64),)
