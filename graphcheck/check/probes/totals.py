"""Masks that span a cache and the new tokens, and so are as long as the two together.

A model may pad or cut a mask of another length without a word. No user gives one, so no probe does.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from graphcheck.check.probes import varying
from graphcheck.check.probes.probe import Axis
from graphcheck.tensors.convert import to_torch

_TOKEN_RANKS = (2, 3)  # ids, or their embeddings
_LEAST_CACHE_RANK = 3  # a batch, the positions and their features


class Total(NamedTuple):
    """A mask's last axis, and the axes whose sizes add up to it."""

    mask: Axis
    new: Axis
    cached: tuple[Axis, ...]  # all of one size

    def growth(self, sizes: Mapping[Axis, int], inputs: Mapping[str, np.ndarray]) -> int:
        """Return how much longer the mask gets, where some axes of these inputs take other sizes."""
        changed = [axis for axis in (self.new, self.cached[0]) if axis in sizes]
        return sum(sizes[axis] - inputs[axis.path].shape[axis.number] for axis in changed)


def in_sample(inputs: Mapping[str, np.ndarray]) -> Iterator[Total]:
    """Yield the totals among one sample's inputs."""
    masks = [path for path, array in inputs.items() if _may_be_mask(array)]
    others = {path: array.shape for path, array in inputs.items() if path not in masks}
    for path in masks:
        batch, *_, length = inputs[path].shape
        tokens = {
            p: shape[1] for p, shape in others.items() if len(shape) in _TOKEN_RANKS and shape[0] == batch
        }
        if length in tokens.values():
            continue
        for new, count in tokens.items():
            if cached := _cached_axes(others, new, length - count):
                yield Total(Axis(path, inputs[path].ndim - 1), Axis(new, 1), cached)
                break


def _may_be_mask(array: np.ndarray) -> bool:
    return array.ndim > 1 and array.shape[-1] > 1 and varying.is_two_valued(to_torch(array))


def _cached_axes(shapes: Mapping[str, tuple[int, ...]], new: str, size: int) -> tuple[Axis, ...]:
    """Return an axis of this size of each input that may be a cache. Positions come before features."""
    found = []
    for path, shape in shapes.items():
        if path != new and len(shape) >= _LEAST_CACHE_RANK:
            numbers = [number for number in range(1, len(shape) - 1) if shape[number] == size]
            found += [Axis(path, number) for number in numbers[-1:]]
    return tuple(found)
