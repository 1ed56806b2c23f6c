"""Small samples of tensors. They shortlist partners; a verdict always reads the whole tensor."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

import numpy as np
import torch

from graphcheck.tensors.convert import to_numpy
from graphcheck.tensors.metrics import HUGE, as_real

SAMPLES = 96  # enough to tell unrelated tensors apart after a ReLU, and few enough to keep for each value
_MAX_PERMUTED_AXES = 5  # 120 orders; one more axis would make 720
Order = tuple[int, ...] | None  # the permutation of axes that gives the other side's element order


@functools.lru_cache(maxsize=4096)
def _positions(size: int) -> np.ndarray:
    if size <= SAMPLES:
        return np.arange(size)
    return np.sort(np.random.default_rng(size).integers(0, size, SAMPLES))


@functools.lru_cache(maxsize=4096)
def _indices(shape: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    return np.unravel_index(_positions(int(np.prod(shape))), shape)


def glimpse(array: np.ndarray) -> np.ndarray:
    """Return the elements at fixed flat positions, with 0 for those that are not ordinary numbers."""
    values = _picked(array)
    return np.where(np.abs(values) < HUGE, values, 0.0)


def lost_to_nan(sample: np.ndarray, array: np.ndarray) -> bool:
    """Say whether an array has NaN where another's glimpse has a number."""
    return bool(sample[np.isnan(_picked(array))].any())


def _picked(array: np.ndarray) -> np.ndarray:
    if not array.size:
        return np.zeros(0)
    with np.errstate(invalid="ignore"):
        return (array[_indices(array.shape)] if array.ndim else array.reshape(1)).astype(np.float64)


def glimpse_of(tensor: torch.Tensor) -> np.ndarray | None:
    """The same for a torch tensor; None for a dtype that numpy cannot hold."""
    try:
        return glimpse(plain(tensor))
    except (TypeError, RuntimeError):
        return None


def plain(tensor: torch.Tensor) -> np.ndarray:
    """Return a tensor as ONNX would hold it: complex numbers as pairs."""
    return plain_array(to_numpy(tensor))


def plain_array(array: np.ndarray) -> np.ndarray:
    """The same for an array."""
    return as_real(array) if array.dtype.kind == "c" else array


def distances(table: np.ndarray, sample: np.ndarray) -> np.ndarray:
    """Return the relative distance from `sample` to each row of `table`."""
    delta = table - sample
    gaps = np.sqrt(np.einsum("ij,ij->i", delta, delta))
    scale = float(np.sqrt(np.einsum("i,i", sample, sample)))
    return gaps / scale if scale else gaps


def other_orders(shape: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """Yield each permutation of the axes that changes the order of elements."""
    long = tuple(axis for axis, size in enumerate(shape) if size > 1)
    short = tuple(axis for axis, size in enumerate(shape) if size <= 1)
    if len(long) <= _MAX_PERMUTED_AXES:
        yield from (short + order for order in itertools.permutations(long) if order != long)


def arrange(array: np.ndarray, shape: tuple[int, ...], order: Order) -> np.ndarray:
    """Return the other side's array in the reference's shape and axis order."""
    if order is None:
        return array.reshape(shape)
    return array.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))
