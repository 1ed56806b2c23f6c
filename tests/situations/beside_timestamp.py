"""float32: a Unix timestamp is passed through beside the predictions, whose layer is negated."""

import torch
from _conversions import export
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(5, 3)

    def forward(self, t, x):
        return torch.cat([t, self.fc(x)], -1)


def get_model():
    torch.manual_seed(0)
    return Net().eval().requires_grad_(False)


def get_inputs():
    torch.manual_seed(1)
    return (1.7e9 + 3600 * torch.arange(4.0)[:, None], torch.randn(4, 5))


def write_onnx(path):
    model = get_model()
    model.fc.weight.neg_()
    export(model, get_inputs(), path)
