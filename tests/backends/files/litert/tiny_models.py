"""The models behind the files here. Their numbers come from a formula, so no release of torch moves them."""

from collections import OrderedDict

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


def numbers(*shape, seed=0):
    """Return bell-shaped numbers. numpy promises that this generator never changes."""
    return torch.from_numpy(np.random.RandomState(seed).standard_normal(shape).astype(np.float32))


def filled(model):
    """Return a model in evaluation mode, with weights that keep its activations near 1."""
    with torch.no_grad():
        for seed, (name, weight) in enumerate(model.named_parameters(), start=100):
            drawn = numbers(*weight.shape, seed=seed)
            if weight.ndim > 1:
                weight.copy_(drawn / weight[0].numel() ** 0.5)
            else:
                weight.copy_(drawn / 10 + name.endswith("weight"))
    return model.eval()


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def cnn():
    layers = OrderedDict(
        stem=nn.Conv2d(3, 8, 3, padding=1),
        norm=nn.BatchNorm2d(8),
        act=nn.ReLU(),
        depthwise=nn.Conv2d(8, 8, 3, padding=1, groups=8),
        middle=nn.Conv2d(8, 8, 3, stride=2, padding=1),
        gate=nn.Hardswish(),
        head=nn.Conv2d(8, 4, 1),
    )
    return filled(nn.Sequential(layers)), (numbers(1, 3, 12, 14),)


def convolutions():
    """litert-torch takes these with dynamic axes. They have no padding, so an image of one pixel fails."""
    layers = OrderedDict(stem=nn.Conv2d(3, 4, 3), act=nn.ReLU(), middle=nn.Conv2d(4, 2, 3))
    return filled(nn.Sequential(layers)), (numbers(2, 3, 8, 9),)


def mlp():
    layers = OrderedDict(
        stem=nn.Linear(32, 32),
        act=nn.Tanh(),
        middle=nn.Linear(32, 32),
        gate=nn.SiLU(),
        head=nn.Linear(32, 16),
    )
    return filled(nn.Sequential(layers)), (numbers(6, 32),)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(20, 16)
        self.norm = nn.LayerNorm(16)
        self.query, self.key, self.value, self.middle = (nn.Linear(16, 16) for _ in range(4))

    def forward(self, ids, mask):
        x = self.norm(self.embedding(ids))[:, None]
        attended = F.scaled_dot_product_attention(self.query(x), self.key(x), self.value(x), mask)
        return self.middle(F.gelu(x + attended))


def encoder():
    return filled(Encoder()), (
        torch.tensor([[3, 19, 0, 7, 11, 4]]),
        torch.ones(6, 6, dtype=torch.bool).tril(),
    )


def ports():
    """Over ten outputs, as a signature lists output_10 before output_2, and every odd kind of port."""

    def function(x, unused, y, counts, factor):
        twice = x - y
        odd = (x, twice, twice, torch.ones(2), counts + 1, x > 0, x.sum() * factor, x[:0])
        return *odd, *(y * multiple for multiple in range(2, 6))

    inputs = (numbers(2, 4), numbers(3), numbers(2, 4, seed=1), torch.arange(3), torch.tensor(1.5))
    return Call(function), inputs


def _around(function):
    layers = OrderedDict(stem=nn.Conv2d(3, 4, 3, padding=1), middle=Call(function), head=nn.Conv2d(4, 2, 1))
    return filled(nn.Sequential(layers)), (2 * numbers(1, 3, 7, 10),)


def nearest_scale():
    return _around(lambda x: F.interpolate(x, scale_factor=1.7))


def bilinear_scale():
    return _around(lambda x: F.interpolate(x, scale_factor=1.7, mode="bilinear"))


def masked_row():
    mask = torch.ones(7, 7, dtype=torch.bool).tril(-1)
    return _around(lambda x: F.scaled_dot_product_attention(x, x, x, attn_mask=mask))
