"""Brings a picture of any depth, range and transparency to opaque bytes, without losing its content.

A blank sample hides a broken first layer, since every weight times zero is zero. Pictures are arrays of
`[height, width, channels]`.
"""

from __future__ import annotations

import numpy as np

_WHITE = 255
# What white is in the usual conventions: unit floats and masks, then 8, 10, 12, 14 and 16 bits. Cameras and
# scanners store fewer bits in 16, and no file says how many.
_USUAL_WHITES = (1, 255, 1023, 4095, 16383, 65535)
_WIDENED_BYTE = 257  # a byte that was widened to 16 bits is a multiple of this
# A scale is taken if the middle half of the picture's distinct values spans this many of the 256 shades,
# which is four bits of contrast. Counting each value once keeps a "no data" value from deciding.
_LEAST_SHADES = 16
_LIGHT_INK = 0.75 * _WHITE  # ink that is lighter than this on average is lost on a white ground


def is_blank(picture: np.ndarray) -> bool:
    """Say whether all pixels are alike."""
    return bool((picture == picture[0, 0]).all())


def as_bytes(values: np.ndarray) -> tuple[np.ndarray, str]:
    """Return finite values as shades of 0..255, and the words for how they were scaled.

    The first scale that shows the content is taken: the usual range that holds all values; their own range;
    their ranks, where outliers would press the rest into one shade.
    """
    distinct = np.unique(values).astype(np.float64)
    lowest, highest = distinct[0], distinct[-1]
    quarter = (len(distinct) - 1) // 4
    middle_half = distinct[-1 - quarter] - distinct[quarter]

    scales = []
    if (white := _usual_white(distinct)) is not None:
        scales.append((0.0, float(white), f"from 0..{white}"))
    if highest > lowest:
        scales.append((lowest, highest, "from their own least and greatest value"))
    for black, top, how in scales:
        gain = _WHITE / (top - black)
        if lowest == highest or middle_half * gain >= _LEAST_SHADES:
            return _rounded((values.astype(np.float64) - black) * gain), how
    ranks = np.searchsorted(distinct, values)
    return _rounded(ranks * (_WHITE / max(len(distinct) - 1, 1))), "by the ranks of their values"


def on_a_ground(picture: np.ndarray, alpha: np.ndarray) -> tuple[np.ndarray, str]:
    """Return a picture of bytes laid on white, or on black if its ink is light, and the ground's name.

    `alpha` may have any scale; its greatest value counts as opaque.
    """
    opacity = (alpha / np.float32(alpha.max()))[..., None]
    ink = picture * opacity
    is_light = ink.mean() > _LIGHT_INK * opacity.mean()
    if is_light:
        return _rounded(ink), "black, where their ink is light"
    return _rounded(ink + _WHITE * (1 - opacity)), "white"


def _usual_white(distinct: np.ndarray) -> int | None:
    """Return the least of the usual whites that holds these sorted values, if there is one."""
    if distinct[0] < 0 or distinct[-1] > _USUAL_WHITES[-1]:
        return None
    if not (distinct % _WIDENED_BYTE).any():
        return _USUAL_WHITES[-1]
    return next(white for white in _USUAL_WHITES if distinct[-1] <= white)


def _rounded(shades: np.ndarray) -> np.ndarray:
    return np.rint(shades).astype(np.uint8)
