"""The few numbers that stand for a tensor in a dump without values."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from graphcheck.tensors.metrics import as_real

_CHUNK = 1 << 16
_MASKED = -9e3  # attention masks are written as anything from -10000 to minus infinity


def summarize(array: np.ndarray) -> dict[str, float]:
    """Return min, max, mean and L2 norm of the finite elements, and the counts of the others."""
    flat = array.reshape(-1)
    low, high, total, squares, count, nans, infinities = math.inf, -math.inf, 0.0, 0.0, 0, 0, 0
    with np.errstate(all="ignore"):
        for start in range(0, flat.size, _CHUNK):
            chunk = as_real(flat[start : start + _CHUNK]).reshape(-1).astype(np.float64)
            if not math.isfinite(chunk.sum()):
                nans, infinities = nans + int(np.isnan(chunk).sum()), infinities + int(np.isinf(chunk).sum())
                chunk = chunk[np.isfinite(chunk)]
            low, high = float(chunk.min(initial=low)), float(chunk.max(initial=high))
            total += float(chunk.sum())
            squares += float(np.einsum("i,i", chunk, chunk))
            count += chunk.size
    finite = {"min": low, "max": high, "mean": total / count, "norm": math.sqrt(squares)} if count else {}
    return {**finite, "nan": nans, "inf": infinities}


def without_padding(statistics: Mapping[str, float], padded: int, size: int) -> dict[str, float]:
    """Return what a blocked tensor's statistics say of its `size` elements, if the padding is zeros."""
    if size in (padded, 0):
        return dict(statistics)
    kept = {key: value for key, value in statistics.items() if value or key not in ("min", "max")}
    return kept | ({"mean": kept["mean"] * padded / size} if "mean" in kept else {})


def is_masked(statistics: Mapping[str, float]) -> bool:
    return statistics.get("min", 0) <= _MASKED and math.isfinite(statistics.get("max", 0))


def is_nonfinite(statistics: Mapping[str, float]) -> bool:
    """Other tools keep no counts; their NaN and infinity show in the extremes."""
    extremes = (statistics.get("min", 0), statistics.get("max", 0))
    return bool(statistics.get("nan") or statistics.get("inf")) or not all(map(math.isfinite, extremes))


def comparable(statistics: Mapping[str, float], size: int) -> np.ndarray:
    """Return min, max, mean and RMS, which share one scale; NaN for each that says nothing."""
    if is_nonfinite(statistics) or is_masked(statistics):
        return np.array([math.nan, statistics.get("max", math.nan), math.nan, math.nan])
    low, high, mean, norm = (statistics.get(key, math.nan) for key in ("min", "max", "mean", "norm"))
    numbers = np.array([low, high, mean, norm / math.sqrt(max(size, 1))])
    return np.where(np.isfinite(numbers), numbers, math.nan)  # a float16 norm overflows on healthy data


def distance(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return the largest relative difference between `comparable` numbers; `right` may have many rows."""
    with np.errstate(all="ignore"):
        both = np.fmax(np.abs(left), np.abs(right))
        peak = np.fmax.reduce(both, axis=-1)
        rms = np.where(np.isnan(both[..., 3]), peak, both[..., 3])
        scale = np.stack([peak, peak, rms, rms], axis=-1)
        return np.fmax.reduce(np.abs(left - right) / np.where(scale > 0, scale, 1), axis=-1)
