"""Tells from float32 values what arithmetic made them, since the runner widens whatever the chip gave."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

import numpy as np

_FEWEST = 8  # distinct values; fewer may lie on a grid by chance
_TRIED = 16  # so many lie within `_OFF_GRID` of one of 65,535 grids by chance once in 1e17 times
_OFF_GRID = 0.02  # of a step: float32 rounds the highest of 65,535 steps by a fifth of this


def precision(arrays: Iterable[np.ndarray]) -> str | None:
    """Return the low precision that most of the telling arrays show."""
    votes = Counter(filter(None, map(_shown, arrays)))
    lossy = votes.total() - votes["fp32"]
    return max(("int8", "fp16"), key=votes.__getitem__) if lossy > votes["fp32"] else None


def _shown(array: np.ndarray) -> str | None:
    values = np.unique(array[np.isfinite(array)])
    if len(values) < _FEWEST or np.array_equal(values, values.round()):  # indices are widened too
        return None
    if _on_grid(values, 2**8 - 1):
        return "int8"
    with np.errstate(over="ignore"):
        if np.array_equal(values, values.astype(np.float16)):
            return "fp16"
    # 16-bit activations go with 8-bit weights.
    return "int8" if _on_grid(values, 2**16 - 1) else "fp32"


def _on_grid(values: np.ndarray, most_steps: int) -> bool:
    wide = values.astype(np.float64)
    shares = (wide[1:-1] - wide[0]) / (wide[-1] - wide[0])
    steps = np.arange(len(values) - 1, most_steps + 1)
    # Beside one far outlier, all other values would lie on its grid's first point.
    steps = steps[steps * np.diff(wide).min() / (wide[-1] - wide[0]) > 0.5]
    places = np.outer(steps, shares[:: max(len(shares) // _TRIED, 1)])
    return bool((np.abs(places - places.round()) < _OFF_GRID).all(axis=1).any())
