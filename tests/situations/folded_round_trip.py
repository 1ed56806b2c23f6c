"""One weight is 2% off. Learned anchors go through a sigmoid and back, which the exporter folds; they are
right."""

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.anchors = nn.Embedding(16, 4)
        self.body = nn.Linear(8, 16)
        self.offsets = nn.Linear(16, 4)
        nn.init.normal_(self.anchors.weight, std=0.02)

    def forward(self, x):
        points = self.anchors.weight[None].repeat(2, 1, 1).sigmoid()
        boxes = self.offsets(self.body(x).relu())
        return (boxes + (points / (1 - points)).log()).sigmoid()


def get_model():
    torch.manual_seed(0)
    return Net().eval().requires_grad_(False)


def get_inputs():
    torch.manual_seed(1)
    return (torch.randn(2, 16, 8),)


def write_onnx(path):
    model = get_model()
    model.body.weight.mul_(1.02)
    torch.onnx.export(model, get_inputs(), str(path), dynamo=True, external_data=False, verbose=False)
