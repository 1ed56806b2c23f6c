"""The dump's last tensor, the model's output, has 3 of its 4 columns, negated."""

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(8, 16),
            nn.Tanh(),
            nn.Linear(16, 16),
            nn.Tanh(),
            nn.Linear(16, 12),
            nn.Tanh(),
            nn.Linear(12, 4),
        )

    def forward(self, x):
        return self.layers(x)


def get_model():
    torch.manual_seed(0)
    return Net().eval().requires_grad_(False)


def get_inputs():
    torch.manual_seed(1)
    return (torch.randn(8, 8),)


def write_onnx(path):
    import os

    import numpy as np

    model, (x,) = get_model(), get_inputs()
    os.makedirs(path, exist_ok=True)  # a folder of plain arrays
    np.save(f"{path}/input.npy", x.numpy())
    for i, layer in enumerate(model.layers):
        x = layer(x)
        np.save(f"{path}/{i}.npy", -x.numpy()[:, :3] if i == 6 else x.numpy())
