"""The file has one output more than the model, and its second head reads its features in reverse."""

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self, served=False):
        super().__init__()
        self.served = served
        self.body = nn.Linear(8, 16)
        self.cls = nn.Linear(16, 4)
        self.box = nn.Linear(16, 4)

    def forward(self, x):
        features = self.body(x).relu()
        scores = self.cls(features)
        if self.served:
            return scores, self.box(features.flip(-1)), scores.softmax(-1)
        return scores, self.box(features)


def get_model(served=False):
    torch.manual_seed(0)
    return Net(served).eval()


def get_inputs():
    torch.manual_seed(1)
    return (torch.randn(3, 8),)


def write_onnx(path):
    torch.onnx.export(
        get_model(served=True), get_inputs(), path, dynamo=False, output_names=["scores", "boxes", "probs"]
    )
