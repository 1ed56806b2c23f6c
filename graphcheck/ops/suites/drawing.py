"""Strategies that the built-in families share. Each shrinks towards the plainest call."""

from __future__ import annotations

from typing import Any

import torch
from hypothesis import strategies as st

from graphcheck.ops.call import weight
from graphcheck.ops.patterns import tensors

Draw = st.DrawFn


def choice(draw: Draw, *options: Any) -> Any:
    return draw(st.sampled_from(options))


def between(draw: Draw, low: int, high: int) -> int:
    return draw(st.integers(low, high))


def several(draw: Draw, count: int, low: int, high: int) -> list[int]:
    return [between(draw, low, high) for _ in range(count)]


def channels(draw: Draw) -> int:
    """Kernels work in blocks of 4, 8 or 16 channels, and go wrong at the remainders."""
    return choice(draw, 1, 2, 3, 4, 7, 8, 16, 17)


def any_shape(draw: Draw, lowest_rank: int = 1) -> list[int]:
    return draw(st.lists(st.sampled_from((1, 2, 3, 4, 5, 9)), min_size=lowest_rank, max_size=4))


def any_tensor(draw: Draw, lowest_rank: int = 1, *, special: bool = False) -> torch.Tensor:
    return draw(tensors(any_shape(draw, lowest_rank), special=special))


def axis(draw: Draw, tensor: torch.Tensor) -> int:
    return between(draw, -tensor.ndim, tensor.ndim - 1)


def broadcast(draw: Draw, shape: list[int]) -> list[int]:
    """Draw a shape that broadcasts to this one."""
    return [choice(draw, size, 1) for size in shape[between(draw, 0, len(shape)) :]]


def image(draw: Draw, smallest: list[int], depth: int | None = None) -> torch.Tensor:
    """Draw a batch with channels, and spatial sizes of at least `smallest`."""
    sizes = [size + between(draw, 0, 6) for size in smallest]
    return draw(tensors([between(draw, 1, 2), depth or channels(draw), *sizes]))


def weights(draw: Draw, *shape: int) -> torch.Tensor:
    return weight(draw(tensors(shape)))


def maybe_weights(draw: Draw, *shape: int) -> torch.Tensor | None:
    return weights(draw, *shape) if draw(st.booleans()) else None


def indices(draw: Draw, shape: list[int], size: int, *, negative: bool = False) -> torch.Tensor:
    drawn = draw(tensors(shape, torch.int64))
    return drawn % (2 * size) - size if negative else drawn % size


def convolution(draw: Draw, rank: int, *, transposed: bool = False) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Draw the input, weight and bias of a convolution, and its settings."""
    groups = choice(draw, 1, 2, 8)
    into, out = (channels(draw) if groups == 1 else between(draw, 1, 2) for _ in range(2))
    kernel, stride, dilation = several(draw, rank, 1, 3), several(draw, rank, 1, 3), several(draw, rank, 1, 2)
    spans = [step * (size - 1) + 1 for step, size in zip(dilation, kernel, strict=True)]
    settings = {"stride": stride, "dilation": dilation, "groups": groups}
    settings["padding"] = [between(draw, 0, span // 2) for span in spans]
    if transposed:
        settings["output_padding"] = [between(draw, 0, step - 1) for step in stride]
    elif max(stride) == 1 and draw(st.booleans()):
        settings["padding"] = "same"
    shape = (into * groups, out) if transposed else (out * groups, into)
    arguments = image(draw, spans, into * groups), weights(draw, *shape, *kernel)
    return (*arguments, maybe_weights(draw, out * groups)), settings


def statistics(draw: Draw, size: int) -> tuple[torch.Tensor, ...]:
    """Draw batch norm's mean, variance, scale and shift."""
    variance = weight(draw(tensors([size])).abs() + 0.1)
    return weights(draw, size), variance, weights(draw, size), weights(draw, size)
