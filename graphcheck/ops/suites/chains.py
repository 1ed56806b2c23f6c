"""Generated chains that a runtime is likely to fuse into one kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from graphcheck.ops.patterns import Case, pattern, tensors
from graphcheck.ops.suites import drawing as d
from graphcheck.ops.suites.drawing import Draw, between, choice

Activation = Callable[[Tensor], Tensor]


def _activation(draw: Draw) -> Activation:
    return choice(draw, F.relu, F.relu6, torch.sigmoid, torch.tanh, F.leaky_relu, F.hardswish, F.silu)


@pattern
def conv_bn_act(draw: Draw) -> Case:
    def chain(conv: tuple[Any, ...], norm: tuple[Tensor, ...], act: Activation, **settings: Any) -> Tensor:
        return act(F.batch_norm(F.conv2d(*conv, **settings), *norm))

    conv, settings = d.convolution(draw, 2)
    return Case(chain, (conv, d.statistics(draw, len(conv[1])), _activation(draw)), settings)


@pattern
def conv_add_act(draw: Draw) -> Case:
    def chain(conv: tuple[Any, ...], residual: Tensor, act: Activation, **settings: Any) -> Tensor:
        return act(F.conv2d(*conv, **settings) + residual)

    conv, settings = d.convolution(draw, 2)
    shape = list(F.conv2d(*conv, **settings).shape)
    residual = draw(tensors(choice(draw, shape, [shape[1], 1, 1])))
    return Case(chain, (conv, residual, _activation(draw)), settings)


@pattern
def pad_conv(draw: Draw) -> Case:
    def chain(x: Tensor, *weights: Any, amounts: list[int], value: float, **settings: Any) -> Tensor:
        return F.conv2d(F.pad(x, amounts, value=value), *weights, **settings)

    conv, settings = d.convolution(draw, 2)
    return Case(
        chain, conv, {"amounts": d.several(draw, 4, 0, 2), "value": choice(draw, 0.0, 1.0), **settings}
    )


@pattern
def pad_pool(draw: Draw) -> Case:
    def chain(x: Tensor, amounts: list[int], pool: Callable[..., Tensor], kernel: int) -> Tensor:
        return pool(F.pad(x, amounts), kernel)

    kernel = between(draw, 2, 3)
    pool = choice(draw, F.max_pool2d, F.avg_pool2d)
    return Case(chain, (d.image(draw, [kernel, kernel]), d.several(draw, 4, 0, 1), pool, kernel))


@pattern
def linear_act(draw: Draw) -> Case:
    def chain(x: Tensor, weight: Tensor, bias: Tensor, act: Activation) -> Tensor:
        return act(F.linear(x, weight, bias))

    rows, into, out = (d.channels(draw) for _ in range(3))
    arguments = draw(tensors([rows, into])), d.weights(draw, out, into), d.weights(draw, out)
    act = choice(draw, F.relu, torch.sigmoid, torch.tanh, F.leaky_relu)
    return Case(chain, (*arguments, act), fused={"cpu/float32": ["FusedGemm"]})


@pattern
def linear_gelu(draw: Draw) -> Case:
    def chain(x: Tensor, weight: Tensor, bias: Tensor, approximate: str) -> Tensor:
        return F.gelu(F.linear(x, weight, bias), approximate=approximate)

    into, out = d.channels(draw), d.channels(draw)
    x = draw(tensors([*d.several(draw, 2, 1, 4), into]))
    return Case(chain, (x, d.weights(draw, out, into), d.weights(draw, out), choice(draw, "none", "tanh")))


@pattern
def add_layer_norm(draw: Draw) -> Case:
    def chain(x: Tensor, skip: Tensor, *affine: Tensor, eps: float) -> Tensor:
        return F.layer_norm(x + skip, x.shape[-1:], *affine, eps=eps)

    shape = [*d.several(draw, 2, 1, 4), d.channels(draw) + 1]
    inputs = draw(tensors(shape)), draw(tensors(choice(draw, shape, [1, *shape[1:]])))
    affine = d.weights(draw, shape[-1]), d.weights(draw, shape[-1])
    return Case(chain, (*inputs, *affine), {"eps": choice(draw, 1e-5, 0.1)})


@pattern
def scaled_matmul(draw: Draw) -> Case:
    def chain(queries: Tensor, keys: Tensor, divisor: float) -> Tensor:
        return (queries @ keys.transpose(-1, -2) / divisor).softmax(-1)

    batch, width = d.several(draw, between(draw, 0, 2), 1, 3), d.channels(draw)
    operands = [draw(tensors([*batch, between(draw, 1, 5), width])) for _ in range(2)]
    return Case(chain, (*operands, choice(draw, 2.0, 8.0, 0.7)))
