"""A correct export of a model that reads its input's size with torch._shape_as_tensor, as Ultralytics'
nms=True does."""

import torch
from torch import nn

EXPORT_OPTIONS = {"dynamo": False, "opset_version": 18}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.box = nn.Conv2d(3, 4, 1)

    def forward(self, x):
        side = torch._shape_as_tensor(x)[2:].max()
        return self.box(x) / side.to(x.dtype)


def get_model():
    torch.manual_seed(0)
    return Net().eval()


def get_inputs():
    torch.manual_seed(1)
    return (torch.randn(1, 3, 8, 12),)
