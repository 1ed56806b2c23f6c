"""A correct export: every probability is under 1e-6, and the two sides differ by under 1e-7."""

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 16)
        self.fc.bias.data -= 18

    def forward(self, x):
        return self.fc(x).sigmoid()


def get_model():
    torch.manual_seed(0)
    return Net().eval().requires_grad_(False)


def get_inputs():
    torch.manual_seed(1)
    return (torch.randn(6, 8),)
