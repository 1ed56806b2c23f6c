"""No given file: the exporter's real divisor_override bug, before logits that are masked with -1e9."""

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.pool = nn.AvgPool2d(2, divisor_override=1)
        self.head = nn.Linear(16, 9)

    def forward(self, x, legal):
        return self.head(self.pool(x).flatten(1)).masked_fill(~legal, -1e9)


def get_model():
    torch.manual_seed(0)
    return Net().eval().requires_grad_(False)


def get_inputs():
    torch.manual_seed(1)
    return (torch.randn(2, 1, 8, 8), torch.rand(2, 9) > 0.3)
