"""A one-stage detector with a feature pyramid, box decoding and non-maximum suppression."""

import torch
from _common import with_statistics
from torch import nn
from torchvision.ops import nms


def conv(inputs, outputs, stride=1):
    layer = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.SiLU())


class Head(nn.Module):
    def __init__(self, width, stride, classes=5):
        super().__init__()
        self.stride = stride
        self.tower = conv(width, width)
        self.distances = nn.Conv2d(width, 4, 1)
        self.scores = nn.Conv2d(width, classes, 1)

    def forward(self, x):
        x = self.tower(x)
        rows, columns = torch.meshgrid(torch.arange(x.shape[2]), torch.arange(x.shape[3]), indexing="ij")
        centres = torch.stack([columns, rows]) + 0.5
        near, far = self.distances(x)[0].exp().chunk(2)
        boxes = torch.cat([centres - near, centres + far]) * self.stride
        return boxes.flatten(1).T, self.scores(x)[0].sigmoid().flatten(1).T


class Select(nn.Module):
    def forward(self, boxes, scores):
        best, labels = scores.max(1)
        best, index = best.topk(20)
        keep = nms(boxes[index], best, 0.3)
        return {"boxes": boxes[index][keep], "scores": best[keep], "labels": labels[index][keep]}


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(conv(3, 8, 2), conv(8, 16, 2), conv(16, 16, 2))
        self.deep = conv(16, 32, 2)
        self.grow = nn.Upsample(scale_factor=2)
        self.merge = conv(48, 16)
        self.small, self.large = Head(16, 8), Head(32, 16)
        self.select = Select()

    def forward(self, image):
        fine = self.stem(image)
        coarse = self.deep(fine)
        levels = self.small(self.merge(torch.cat([fine, self.grow(coarse)], 1))), self.large(coarse)
        return self.select(*(torch.cat(parts) for parts in zip(*levels, strict=True)))


def get_model():
    return with_statistics(Detector(), torch.rand(4, 3, 96, 96))


def get_inputs():
    return (torch.rand(1, 3, 96, 96),)
