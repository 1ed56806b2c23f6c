"""A user's file of patterns, for the stand-in device, whose planted kernels fail on seven elements."""

import numpy as np
import torch

from graphcheck import ops

TABLE = torch.randn(3, 3)
plain_only = ops.pattern(only="torch:*/*/plain")


@plain_only
def dying():
    calls = [(torch.sin, 3), (torch.sin, 7), (torch.cos, 7), (torch.cos, 3), (torch.exp, 7), (torch.exp, 3)]
    return [ops.Case(function, [torch.randn(size)]) for function, size in calls]


@plain_only
def closure():
    return ops.Case(lambda x: x + TABLE.tanh(), [torch.randn(3, 3)])


@plain_only
def factory():
    return [ops.Case(torch.eye, [3]), ops.Case(torch.eye, [3], {"device": "cpu"})]


@plain_only
def on_the_host():
    return [
        ops.Case(torch.neg, [torch.randn(3)]),
        ops.Case(lambda x: torch.from_numpy(np.negative(x.cpu().numpy())), [torch.randn(3)]),
        ops.Case(torch.numel, [torch.randn(3)]),
    ]


@ops.pattern(only="torch:*/*/channels_last", minimum=0)
def image():
    return ops.Case(torch.neg, [torch.randn(2, 3, 4, 4)])
