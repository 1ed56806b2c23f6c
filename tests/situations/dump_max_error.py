"""An fp16 dump whose output errs by tens of percent, with --max-error 0.01."""

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(m for _ in range(30) for m in (nn.Linear(32, 32), nn.Tanh())))
        for layer in self.layers[::2]:
            nn.init.normal_(layer.weight, std=3.5 / 32**0.5)

    def forward(self, x):
        return self.layers(x)


def get_model():
    torch.manual_seed(0)
    return Net().eval().requires_grad_(False)


def get_inputs():
    torch.manual_seed(1)
    return (torch.randn(8, 32),)


def write_onnx(path):
    import os

    import numpy as np

    model, (x,) = get_model().half(), get_inputs()
    os.makedirs(path, exist_ok=True)  # a folder of plain arrays
    np.save(f"{path}/input.npy", x.numpy())
    x = x.half()
    for i, layer in enumerate(model.layers):
        x = layer(x)
        np.save(f"{path}/{i}.npy", x.numpy())
