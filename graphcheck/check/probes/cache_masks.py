"""Masks that span a cache and the new tokens, and so are as long as the two together.

A model may pad or cut a mask of another length without a word. No user gives one, so no probe does.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from graphcheck.check.probes import contents
from graphcheck.check.probes.probe import Axis
from graphcheck.tensors.convert import to_torch

_TOKEN_RANKS = (2, 3)  # ids, or their embeddings
_LEAST_CACHE_RANK = 3  # a batch, the positions and their features

Shapes = Mapping[str, tuple[int, ...]]  # by the path of each input


class CacheMask(NamedTuple):
    """A mask's last axis, and the axes whose sizes add up to it."""

    axis: Axis
    new_tokens: Axis
    cached: tuple[Axis, ...]  # all of one size

    def growth(self, sizes: Mapping[Axis, int], inputs: Mapping[str, np.ndarray]) -> int:
        """Return how much longer the mask gets, where some axes of these inputs take other sizes."""
        growth = 0
        for axis in (self.new_tokens, self.cached[0]):
            if axis in sizes:
                growth += sizes[axis] - inputs[axis.path].shape[axis.number]
        return growth


def among(inputs: Mapping[str, np.ndarray]) -> list[CacheMask]:
    """Return such masks among one sample's inputs."""
    mask_paths = [path for path, array in inputs.items() if _may_be_mask(array)]
    other_shapes = {path: array.shape for path, array in inputs.items() if path not in mask_paths}
    cache_masks = []
    for path in mask_paths:
        cache_mask = _as_cache_mask(path, inputs[path].shape, other_shapes)
        if cache_mask is not None:
            cache_masks.append(cache_mask)
    return cache_masks


def _may_be_mask(array: np.ndarray) -> bool:
    return array.ndim > 1 and array.shape[-1] > 1 and contents.may_be_mask(to_torch(array))


def _as_cache_mask(mask_path: str, mask_shape: tuple[int, ...], other_shapes: Shapes) -> CacheMask | None:
    """Return a mask with the tokens and the cache that add up to its length; None if there are none."""
    batch, *_, length = mask_shape
    token_counts = {}
    for path, shape in other_shapes.items():
        if len(shape) in _TOKEN_RANKS and shape[0] == batch:
            token_counts[path] = shape[1]
    if length in token_counts.values():  # a plain mask of those tokens
        return None

    for path, count in token_counts.items():
        cached = _cached_axes(other_shapes, tokens_path=path, size=length - count)
        if cached:
            return CacheMask(Axis(mask_path, len(mask_shape) - 1), new_tokens=Axis(path, 1), cached=cached)
    return None


def _cached_axes(shapes: Shapes, *, tokens_path: str, size: int) -> tuple[Axis, ...]:
    """Return an axis of this size of each input that may be a cache. Positions come before features."""
    axes = []
    for path, shape in shapes.items():
        if path == tokens_path or len(shape) < _LEAST_CACHE_RANK:
            continue
        fitting = [number for number in range(1, len(shape) - 1) if shape[number] == size]
        if fitting:
            axes.append(Axis(path, fitting[-1]))
    return tuple(axes)
