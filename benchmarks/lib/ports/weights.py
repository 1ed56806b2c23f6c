"""Copies, fuses and folds an original's weights. Nothing that comes back shares storage with them."""

import dataclasses
from typing import Self

import torch
from torch import Tensor, nn


def parameter(values: Tensor) -> nn.Parameter:
    """Return a contiguous copy of the values, as a parameter."""
    return nn.Parameter(values.detach().clone(memory_format=torch.contiguous_format))


def linear(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    """Return a linear layer with copies of these weights."""
    outputs, inputs = weight.shape
    layer = nn.Linear(inputs, outputs, bias=False, device="meta")
    layer.weight = parameter(weight)
    if bias is not None:
        layer.bias = parameter(bias)
    return layer


def fused(*layers: nn.Linear) -> nn.Linear:
    """Return one linear layer whose result is the layers' results side by side."""
    weight = torch.cat([layer.weight for layer in layers])
    if all(layer.bias is None for layer in layers):
        return linear(weight)
    biases = []
    for layer in layers:
        biases.append(torch.zeros(layer.out_features) if layer.bias is None else layer.bias)
    return linear(weight, torch.cat(biases))


def split(layer: nn.Linear, parts: int) -> list[nn.Linear]:
    """Return linear layers of equal size, whose results side by side are the layer's."""
    chunks = zip(layer.weight.chunk(parts), layer.bias.chunk(parts), strict=True)
    return [linear(weight, bias) for weight, bias in chunks]


def without_affine(norm: nn.LayerNorm) -> nn.LayerNorm:
    """Return the norm without its gain and shift, which `with_affine_of` moves into the next layer."""
    return nn.LayerNorm(norm.normalized_shape, norm.eps, elementwise_affine=False)


def with_affine_of(norm: nn.LayerNorm, layer: nn.Linear) -> nn.Linear:
    """Return a linear layer that does the norm's gain and shift, and then the layer."""
    bias = layer.weight @ norm.bias
    if layer.bias is not None:
        bias = bias + layer.bias
    return linear(layer.weight * norm.weight, bias)


@dataclasses.dataclass(frozen=True)
class Folding:
    """A convolution without a bias and the batch norm after it, as one weight and one bias."""

    kernel: Tensor
    gain: Tensor
    shift: Tensor
    mean: Tensor
    variance: Tensor
    eps: float

    @classmethod
    def of(cls, conv: nn.Conv2d, norm: nn.BatchNorm2d) -> Self:
        """Return the folding of these two layers."""
        return cls(
            kernel=conv.weight.detach().clone(),
            gain=norm.weight.detach().clone(),
            shift=norm.bias.detach().clone(),
            mean=norm.running_mean.clone(),
            variance=norm.running_var.clone(),
            eps=norm.eps,
        )

    @property
    def scale(self) -> Tensor:
        return self.gain / (self.variance + self.eps).sqrt()

    @property
    def weight(self) -> Tensor:
        return self.kernel * self.scale[:, None, None, None]

    @property
    def bias(self) -> Tensor:
        return self.shift - self.mean * self.scale
