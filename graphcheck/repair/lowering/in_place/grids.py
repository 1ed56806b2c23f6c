"""The forms that a matrix may take, what it is in one of them, and the plainest way to round it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

FLOAT_BITS = 32
MIDDLE_OF_A_BYTE = 128


class Form(NamedTuple):
    """One way to keep a matrix."""

    bits: int
    block: int = 0  # the columns that share a scale; 0 for a whole row
    has_zero_points: bool = False
    rounds_operand: bool = False  # the product is one of integers


FLOAT = Form(FLOAT_BITS)
AS_GIVEN = Form(0)


class Rounded(NamedTuple):
    """A matrix as unsigned integers. Without zero points of its own, each is the middle of the integers."""

    integers: np.ndarray  # [row, block, column in the block]; the last block is filled up
    scales: np.ndarray  # [row, block]
    zero_points: np.ndarray  # [row, block]
    columns: int

    @property
    def rows(self) -> np.ndarray:
        """The integers, in the matrix's shape."""
        return self.integers.reshape(len(self.integers), -1)[:, : self.columns]

    def values(self) -> np.ndarray:
        """Return the matrix that it stands for."""
        steps = self.integers.astype(np.float32)
        steps -= self.zero_points[..., None]
        steps *= self.scales.astype(np.float32)[..., None]
        return steps.reshape(len(steps), -1)[:, : self.columns]


def by_rows(exact: np.ndarray, bits: int) -> Rounded:
    """Round each row to its nearest steps, about the middle of a byte."""
    peaks = np.abs(exact).max(axis=1, keepdims=True)
    scales = np.maximum(peaks / np.float32(2 ** (bits - 1) - 1), np.finfo(np.float32).tiny)
    integers = (np.rint(exact / scales) + MIDDLE_OF_A_BYTE).astype(np.uint8, order="C")
    return Rounded(
        integers[:, None], scales, np.full(scales.shape, MIDDLE_OF_A_BYTE, np.uint8), exact.shape[1]
    )
