"""A second-stage box head pools aligned regions, and is exported at opset 11, whose RoiAlign has no half-
pixel shift."""

import torch
from torch import nn
from torchvision.ops import RoIAlign

EXPORT_OPTIONS = {"dynamo": False, "opset_version": 11}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.Conv2d(8, 8, 3, 2, 1), nn.ReLU())
        self.pool = RoIAlign(4, 0.25, 2, aligned=True)
        self.refine = nn.Sequential(nn.Flatten(), nn.Linear(128, 32), nn.ReLU(), nn.Linear(32, 4))

    def forward(self, image, regions):
        boxes = regions[:, 1:]
        return boxes + self.refine(self.pool(self.body(image), regions)) * (
            boxes[:, 2:] - boxes[:, :2]
        ).repeat(1, 2)


def get_model():
    torch.manual_seed(0)
    return Model().eval()


def sample():
    corner = torch.rand(6, 2) * 30 + 3
    return torch.randn(1, 3, 64, 64), torch.cat(
        [torch.zeros(6, 1), corner, corner + 8 + torch.rand(6, 2) * 20], 1
    )


def get_inputs():
    torch.manual_seed(1)
    return sample()


def fresh_inputs():
    return [sample() for _ in range(3)]
