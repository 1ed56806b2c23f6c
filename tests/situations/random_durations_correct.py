"""A correct export of a speech model whose random durations set the length of its output, as in VITS and
Piper."""

import torch
from torch import nn

EXPORT_OPTIONS = {"dynamo": False, "opset_version": 18}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.duration = nn.Linear(8, 1)
        self.decoder = nn.Linear(8, 4)

    def forward(self, x):
        log = self.duration(x)[:, 0]
        frames = torch.ceil(torch.exp(1 + log + 0.8 * torch.randn_like(log)))
        ends = frames.cumsum(0)
        time = torch.arange(frames.sum().long(), dtype=x.dtype)
        path = (time[:, None] < ends).float() - (time[:, None] < ends - frames).float()
        return self.decoder(path @ x).tanh()


def get_model():
    torch.manual_seed(0)
    return Net().eval()


def get_inputs():
    torch.manual_seed(1)
    return (torch.randn(24, 8),)
