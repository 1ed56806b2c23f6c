"""Chooses other ranges for activations than the samples' extremes: tighter ones, or wider ones."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from graphcheck.precision import INT8
from graphcheck.repair.lowering.calibration import TensorRange
from graphcheck.repair.lowering.float_session import Arrays

_SHARES = np.linspace(1, 0.3, 15)  # of a range, that are tried; the whole one is first, and so wins a tie
_ROUNDING_ERROR = 1 / 12  # the mean square of a rounding error, in steps
# Standard deviations of the samples' peaks. The largest of a few dozen is two above their mean already,
# and five above it is rare.
_HEADROOM = 3


def tightened(ranges: Mapping[str, TensorRange], runs: Iterable[Arrays]) -> dict[str, TensorRange]:
    """Return for each tensor the range with the least squared error, from rounding and clipping together.

    `runs` has the tensors of each sample.
    """
    errors = {name: np.zeros(len(_SHARES)) for name in ranges}
    for tensors in runs:
        for name in ranges.keys() & tensors.keys():
            errors[name] += _rounding_errors(tensors[name], ranges[name])
            errors[name] += _clipping_errors(tensors[name], ranges[name])

    tighter = {}
    for name, whole_range in ranges.items():
        best_share = float(_SHARES[np.argmin(errors[name])])
        tighter[name] = whole_range.scaled(best_share)
    return tighter


def _rounding_errors(array: np.ndarray, whole_range: TensorRange) -> np.ndarray:
    """Return the squared error to expect from rounding, for each share of a range. Zeros are exact."""
    steps = _SHARES * (whole_range.high - whole_range.low) / INT8.levels
    return np.count_nonzero(array) * np.square(steps) * _ROUNDING_ERROR


def _clipping_errors(array: np.ndarray, whole_range: TensorRange) -> list[float]:
    """Return the squared error from clipping, for each share of a range."""
    tightest = whole_range.scaled(_SHARES[-1])
    at_risk = array[(array < tightest.low) | (array > tightest.high)].astype(np.float64)
    errors = []
    for share in _SHARES:
        low, high = whole_range.scaled(share)
        errors.append(np.square(at_risk - at_risk.clip(low, high)).sum())
    return errors


def headroom(sample_ranges: Sequence[TensorRange]) -> float:
    """Return how many times wider a range must be for other inputs. One that an op bounds does not vary."""
    peaks = np.array([sample_range.peak for sample_range in sample_ranges])
    if not peaks.any():
        return 1.0
    return 1 + _HEADROOM * float(peaks.std() / peaks.max())
