"""One case for each entry of the known-failure list, and one that the list does not accept."""

import torch

from graphcheck.ops import Case, pattern


def scaled_wrongly(x):
    return x * (2.1 if torch.onnx.is_in_onnx_export() else 2.0)


@pattern
def planted():
    return Case(scaled_wrongly, (torch.ones(5),))


@pattern
def unlisted():
    return Case(scaled_wrongly, (torch.ones(5),))


@pattern
def healthy():
    return Case(torch.relu, (torch.ones(5),))


@pattern(minimum=0)
def huge():
    return Case(torch.relu, (torch.ones(5),))
