"""Shrinks a pair of tensors to what the report page draws."""

from __future__ import annotations

import numpy as np

from graphcheck.results import Picture
from graphcheck.tensors.metrics import HUGE, as_real

BINS = 24
CHANNELS = 12
POSITIONS = 24
_HISTOGRAM_SAMPLES = 1 << 15


def picture(expected: np.ndarray, actual: np.ndarray) -> Picture | None:
    """Return histograms of both sides, and the worst difference by channel and position."""
    if not expected.size:
        return None
    a = np.atleast_1d(as_real(expected))
    b = as_real(actual).reshape(a.shape)
    step = (a.size // _HISTOGRAM_SAMPLES) | 1
    with np.errstate(all="ignore"):
        sides = [x[np.abs(x) < HUGE].astype(np.float64) for x in (a.ravel()[::step], b.ravel()[::step])]
        both = np.concatenate(sides)
        low, high = (float(both.min()), float(both.max())) if both.size else (0.0, 0.0)
        bins = [((x - low) / ((high - low) or 1.0) * BINS).astype(int).clip(0, BINS - 1) for x in sides]
        gaps = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.abs(a - b))
        # Images keep channels on axis 1; sequences and matrices keep them last.
        gaps = np.moveaxis(gaps, 1 if a.ndim > 3 else -1, 0)
        gaps = gaps.reshape(len(gaps), -1)
        for axis, most in ((1, POSITIONS), (0, CHANNELS)):
            starts = np.unique(np.linspace(0, gaps.shape[axis], most, endpoint=False).astype(int))
            gaps = np.maximum.reduceat(gaps, starts, axis=axis)
        peak = float(gaps.max(initial=0, where=np.isfinite(gaps)))
        shades = np.nan_to_num(gaps / (peak or 1.0) * 255, nan=255, posinf=255).round().astype(int)
    left, right = (np.bincount(x, minlength=BINS).tolist() for x in bins)
    return Picture(low, high, left, right, peak, shades.tolist())
