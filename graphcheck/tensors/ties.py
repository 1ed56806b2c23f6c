"""Judges indices by what they select, since two right answers may differ among equal elements."""

from __future__ import annotations

import numpy as np


def wrong_selection(
    source: np.ndarray,
    expected: np.ndarray,
    actual: np.ndarray,
    axis: int,
    epsilon: float,
    ordered: bool = True,
) -> str | None:
    """Say what is wrong with the `actual` indices along an axis; values within `epsilon` count as equal."""
    expected, actual = (along(source, indices, axis) for indices in (expected, actual))
    if wrong := invalid(source, actual, axis):
        return wrong
    wanted, picked = (np.take_along_axis(source, indices, axis) for indices in (expected, actual))
    if not ordered:
        wanted, picked = np.sort(wanted, axis=axis), np.sort(picked, axis=axis)
    return None if close(wanted, picked, epsilon) else "the indices select other values than torch's"


def count_strangers(source: np.ndarray, expected: np.ndarray, actual: np.ndarray, axis: int) -> int:
    """Count the `actual` indices that select a value outside the range of those that `expected` selects."""
    expected, actual = (along(source, indices, axis).astype(np.int64) for indices in (expected, actual))
    if not expected.size or invalid(source, actual, axis):
        return actual.size
    wanted, picked = (np.take_along_axis(source, indices, axis) for indices in (expected, actual))
    outside = (picked < wanted.min(axis, keepdims=True)) | (picked > wanted.max(axis, keepdims=True))
    return int(outside.sum())


def invalid(source: np.ndarray, indices: np.ndarray, axis: int) -> str | None:
    """Say why these indices are no selection at all."""
    if ((indices < 0) | (indices >= source.shape[axis])).any():
        return "an index is out of range"
    return "an index is repeated" if (np.diff(np.sort(indices, axis=axis), axis=axis) == 0).any() else None


def along(source: np.ndarray, result: np.ndarray, axis: int) -> np.ndarray:
    """Give a result back the axis that the op removed."""
    return result if result.ndim == source.ndim else np.expand_dims(result, axis)


def close(left: np.ndarray, right: np.ndarray, epsilon: float) -> bool:
    """Integers must be equal; floats may differ by a relative `epsilon`."""
    if left.dtype.kind in "biu":
        return np.array_equal(left, right)
    return np.allclose(left, right, rtol=epsilon, atol=0, equal_nan=True)


def same_but_for_ties(keys: np.ndarray, expected: np.ndarray, actual: np.ndarray) -> bool:
    """Say whether two lists that are sorted by `keys` differ only in the order among equal keys."""
    runs = np.cumsum(np.append(False, keys[1:] != keys[:-1]))
    return np.array_equal(expected[np.lexsort((expected, runs))], actual[np.lexsort((actual, runs))])
