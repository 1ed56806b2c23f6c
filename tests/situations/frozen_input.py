"""item() froze the temperature at 2, so the file has no such input, and is wrong for any other
temperature."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, 4)

    def forward(self, x, temperature):
        return (self.head(x) / temperature.item()).softmax(-1)


def get_model():
    torch.manual_seed(0)
    return Model().eval().requires_grad_(False)


def get_inputs():
    torch.manual_seed(1)
    return torch.randn(2, 8), torch.tensor(2.0)


def write_onnx(path):
    torch.onnx.export(
        get_model(), get_inputs(), str(path), dynamo=False, opset_version=18, input_names=["x", "temperature"]
    )
