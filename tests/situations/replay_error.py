"""fp16: rounding makes a kernel's argument invalid in the replay, and the negated head is never judged."""

import torch
from _conversions import export, to_fp16
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 4)
        self.head = nn.Linear(4, 6)

    def forward(self, x):
        kept = self.fc(x)
        rows = kept[kept[:, 0] > 0]
        return kept, self.head(rows.view(-1, 2, 2).flatten(1)).mean(0)


def get_model():
    torch.manual_seed(0)
    return Net().eval().requires_grad_(False)


def get_inputs():
    torch.manual_seed(1)
    return (torch.randn(20000, 8),)


def write_onnx(path):
    model = get_model()
    model.head.weight.neg_()
    export(model, get_inputs(), path)
    to_fp16(path)
