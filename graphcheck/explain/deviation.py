"""How a candidate's tensor deviates from the reference's, as the patterns in `hints` need to know it."""

from __future__ import annotations

import numpy as np

from graphcheck.tensors.metrics import HUGE, MASKED, as_real

CLEARLY = 8  # a pattern must leave this much less of the difference than there was
_LARGEST_BESIDE_A_MASK = -MASKED / 10  # among larger values, a very negative one is just another


class Deviation:
    """Two arrays of one shape, and how much of their difference noise can explain.

    Attributes:
        expected: The reference's values, in float64.
        actual: The candidate's values, in float64.
        delta: The candidate's less the reference's; 0 where both have the same infinity, or NaN.
        peak: The largest ordinary magnitude among the reference's values.
        is_ordinary: There is a difference, and no NaN, huge value or mask, so that a formula can be fitted.
        noise: The largest difference of an element that counts as none.
        wrong: Marks the elements that differ by more.
        is_spatial: The axes after the first two are places, as in an image.
    """

    def __init__(
        self,
        expected: np.ndarray,
        actual: np.ndarray,
        *,
        limit: float,
        channel_axis: int | None,
        is_spatial: bool,
        noun: str,
    ) -> None:
        """Take two arrays, the relative `limit` of their layer, and the `noun` for the candidate."""
        self.limit = limit
        self.channel_axis = channel_axis
        self.noun = noun
        self.expected_dtype = expected.dtype
        self.actual_dtype = actual.dtype
        self.expected = as_real(expected).astype(np.float64)
        self.actual = as_real(actual).astype(np.float64)
        self.is_spatial = is_spatial and self.expected.ndim > 2

        is_same = (self.expected == self.actual) | (np.isnan(self.expected) & np.isnan(self.actual))
        self.delta = np.where(is_same, 0, self.actual - self.expected)
        is_moderate = np.isfinite(self.expected) & (np.abs(self.expected) < HUGE)
        self.peak = float(np.abs(self.expected[is_moderate]).max(initial=0))

        is_finite = bool(is_moderate.all() and np.isfinite(self.delta).all())
        differs = bool(self.delta.any())  # integers past 2**53 can differ by less than a float shows
        self.is_ordinary = is_finite and differs and not _holds_a_mask(self.expected)

        self.noise = limit * self.peak
        if self.is_ordinary:
            self.noise = min(self.noise, float(np.abs(self.delta).max()) / CLEARLY)
        self.wrong = ~(np.abs(self.delta) <= self.noise)  # written this way round so that a NaN is wrong

    @property
    def axes_to_search(self) -> list[int]:
        """The axes along which a few indices may be wrong, the channels' first."""
        if self.channel_axis is None:
            return []
        axes = [self.channel_axis]
        may_be_an_attention = self.expected.ndim > 3 and not self.is_spatial
        if may_be_an_attention:  # one of its columns or one of its heads may be wrong
            axes += [self.expected.ndim - 1, 1]
        return list(dict.fromkeys(axes))

    def axes_but(self, axis: int) -> tuple[int, ...]:
        """Return all the other axes."""
        return tuple(other for other in range(self.expected.ndim) if other != axis)

    def is_explained_by(self, predicted_delta: np.ndarray | float) -> bool:
        """Say whether every element differs by what a pattern predicts, up to noise."""
        return bool(np.abs(self.delta - predicted_delta).max() <= self.noise)


def _holds_a_mask(array: np.ndarray) -> bool:
    return bool(array.min(initial=0) <= MASKED and array.max(initial=0) < _LARGEST_BESIDE_A_MASK)
