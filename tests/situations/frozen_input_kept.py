"""The file takes a noise level and embeds it rightly, but float() froze the copy that scales the result.
It is wrong for any level but 0.7."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.body, self.out = nn.Linear(1, 16), nn.Linear(6, 16), nn.Linear(16, 6)

    def forward(self, x, sigma):
        noise = self.out(nn.functional.silu(self.body(x) + self.embed(sigma)))
        return x - float(sigma) * noise


def get_model():
    torch.manual_seed(0)
    return Model().eval().requires_grad_(False)


def get_inputs():
    torch.manual_seed(1)
    return torch.randn(5, 6), torch.tensor([0.7])


def write_onnx(path):
    torch.onnx.export(
        get_model(), get_inputs(), str(path), dynamo=False, opset_version=18, input_names=["x", "sigma"]
    )
