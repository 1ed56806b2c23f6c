"""A U-Net with GroupNorm at full resolution, where long sums make rounding noise large."""

import torch
from _common import as_if_trained
from torch import nn


def block(inputs, outputs):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(2, outputs), nn.SiLU(),
        nn.Conv2d(outputs, outputs, 3, padding=1), nn.GroupNorm(2, outputs), nn.SiLU(),
    )  # fmt: skip


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down1, self.down2, self.middle = block(3, 16), block(16, 32), block(32, 32)
        self.pool = nn.MaxPool2d(2)
        self.grow2 = nn.Upsample(scale_factor=2, mode="bilinear")
        self.up2 = block(64, 32)
        self.grow1 = nn.ConvTranspose2d(32, 16, 2, 2)
        self.up1 = block(32, 16)
        self.head = nn.Conv2d(16, 2, 1)

    def forward(self, image):
        fine = self.down1(image)
        coarse = self.down2(self.pool(fine))
        x = self.middle(self.pool(coarse))
        x = self.up2(torch.cat([self.grow2(x), coarse], 1))
        return self.head(self.up1(torch.cat([self.grow1(x), fine], 1)))


def get_model():
    return as_if_trained(UNet())


def get_inputs():
    return (torch.rand(1, 3, 256, 256),)
