"""A Swin transformer: shifted windows, relative positions and patch merging."""

import torch
from _common import as_if_trained
from torchvision.models import SwinTransformer


def get_model():
    return as_if_trained(SwinTransformer([4, 4], 16, [2, 1], [2, 4], [4, 4], num_classes=10))


def get_inputs():
    return (torch.randn(1, 3, 64, 64),)
