import torch
from _net import net

EXPORT_OPTIONS = {"dynamo": False}


def get_model():
    return net(2.0)


def get_inputs():
    return torch.randn(3, 4)
