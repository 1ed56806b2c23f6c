"""Turns the bytes of a packed weight into the numbers that they stand for."""

from __future__ import annotations

import ml_dtypes
import numpy as np

# The number of each code, for floats of 4 bits.
E2M1 = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
E2M1_EPSILON = float(ml_dtypes.finfo(ml_dtypes.float4_e2m1fn).eps)


def codes(packed: np.ndarray, bits: int) -> np.ndarray:
    """Return the unsigned numbers in each row of bytes, where the low bits come first."""
    if 8 % bits:
        spread = np.unpackbits(packed, axis=1, bitorder="little")
        whole = spread[:, : spread.shape[1] // bits * bits].reshape(len(packed), -1, bits)
        return whole @ (1 << np.arange(bits, dtype=np.uint8))
    if bits == 4:  # by far the commonest: each byte becomes two at once, which is several times as fast
        pairs = packed.astype("<u2")
        pairs |= pairs << 4
        pairs &= 0x0F0F
        return np.ascontiguousarray(pairs).view(np.uint8)
    numbers = np.empty((*packed.shape, 8 // bits), np.uint8)
    for place in range(8 // bits):
        np.bitwise_and(packed >> place * bits, 2**bits - 1, out=numbers[..., place])
    return numbers.reshape(len(packed), -1)


def integers(
    packed: np.ndarray, scales: np.ndarray, zeros: np.ndarray | None, *, bits: int, block: int
) -> np.ndarray:
    """Return rows of packed integers, with a scale and a zero point, perhaps packed, for each block."""
    if zeros is not None and zeros.dtype == np.uint8:
        zeros = codes(zeros, bits)[:, : scales.shape[1]]
    numbers = codes(packed, bits).astype(np.float32)
    return in_blocks(numbers, scales, 2 ** (bits - 1) if zeros is None else zeros, block)


def in_blocks(numbers: np.ndarray, scales: np.ndarray, zeros: np.ndarray | int, block: int) -> np.ndarray:
    """Return float32 rows less each block's zero point, and times its scale. They may be changed in place."""
    rows, columns = numbers.shape
    if columns % block:
        numbers = np.pad(numbers, ((0, 0), (0, -columns % block)))
    blocks = numbers.reshape(rows, -1, block)
    blocks -= np.asarray(zeros, np.float32)[..., None]
    blocks *= scales.astype(np.float32)[..., None]
    return blocks.reshape(rows, -1)[:, :columns]
