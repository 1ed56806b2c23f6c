"""On an fp16 provider, a wrong LayerNorm epsilon; an int16 Relu, which the CPU provider lacks, ends the
float32 cross-check in silence.
"""

import torch
from _conversions import export
from torch import nn


class Net(nn.Module):
    def __init__(self, broken=False):
        super().__init__()
        self.fc = nn.Linear(16, 16)
        self.norm = nn.LayerNorm(16, eps=1e-3 if broken else 1e-5)

    def forward(self, x, n):
        return self.norm(self.fc(x)), n.relu()


def get_model(broken=False):
    torch.manual_seed(0)
    return Net(broken).eval().requires_grad_(False)


def get_inputs():
    torch.manual_seed(1)
    return (torch.randn(4, 16), torch.randint(-5, 5, (4,), dtype=torch.int16))


def write_onnx(path):
    export(get_model(broken=True), get_inputs(), path)
