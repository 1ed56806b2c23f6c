"""A dense head that applies a sigmoid to its class scores only while it is exported."""

import torch
from torch import nn

EXPORT_OPTIONS = {"dynamo": False}


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(8, 7, 1)

    def forward(self, x):
        x = self.conv(x)
        if torch.onnx.is_in_onnx_export():
            x = torch.cat([x[:, :3].sigmoid(), x[:, 3:]], dim=1)
        return x.flatten(2).transpose(1, 2)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(
            nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.Conv2d(8, 8, 3, 2, 1), nn.ReLU()
        )
        self.head = Head()

    def forward(self, x):
        return self.head(self.backbone(x))


def get_model():
    torch.manual_seed(0)
    return Model().eval()


def get_inputs():
    torch.manual_seed(1)
    return [(torch.randn(1, 3, 16, 16),)]
