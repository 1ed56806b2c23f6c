"""Matches the boxes of two detectors, which may differ in their order and their number."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from graphcheck.tensors.metrics import as_real, is_exact

_SAME_OBJECT = 0.5  # the overlap from which PASCAL VOC and COCO count a detection
_SAME_BOX = 0.9  # two boxes at the same index that overlap so far need no search, which is quadratic
_CORNERS, _WITH_CLASS = 4, 6  # columns: x1, y1, x2, y2, and then perhaps a score and a class

Beside = Sequence[tuple[np.ndarray, np.ndarray]]  # other outputs, one of which may hold the classes


def are_boxes(array: np.ndarray) -> bool:
    return not is_exact(array.dtype) and array.ndim in (2, 3) and _CORNERS <= array.shape[-1] <= _WITH_CLASS


def matched(expected: np.ndarray, actual: np.ndarray, beside: Beside = ()) -> np.ndarray:
    """Return for each image the share of both sides' boxes that have a partner of their class."""
    images = _images(expected, actual, beside, _SAME_OBJECT)
    return np.array(
        [2 * len(found) / (ours + theirs) if ours + theirs else 1.0 for found, ours, theirs in images]
    )


def overlaps(expected: np.ndarray, actual: np.ndarray, beside: Beside = ()) -> np.ndarray:
    """Return for each image the mean overlap of partners, where a box without one counts as zero."""
    images = _images(expected, actual, beside, 0.0)
    return np.array([sum(found) / max(counts) if any(counts) else 1.0 for found, *counts in images])


def _images(
    expected: np.ndarray, actual: np.ndarray, beside: Beside, least: float
) -> Iterator[tuple[list[float], int, int]]:
    """Yield the overlaps of the partners in each image, and the number of boxes on either side."""
    if (expected.shape[:-2], expected.shape[-1], expected.ndim) != (
        actual.shape[:-2],
        actual.shape[-1],
        actual.ndim,
    ):
        yield [], 1, 1
        return
    sides = [as_real(expected).astype(np.float64), as_real(actual).astype(np.float64)]
    shapes = expected.shape[:-1], actual.shape[:-1]
    own = [x[..., -1] if x.shape[-1] == _WITH_CLASS else np.zeros(x.shape[:-1]) for x in sides]
    given = (two for two in beside if two[0].dtype.kind in "iu" and (two[0].shape, two[1].shape) == shapes)
    classes = next(given, own)
    if (sides[0][..., 2:4] < sides[0][..., :2]).any():  # these are no corners, but a centre and a size
        sides = [
            np.concatenate([x[..., :2] - x[..., 2:4] / 2, x[..., :2] + x[..., 2:4] / 2], -1) for x in sides
        ]
    for image in np.ndindex(expected.shape[:-2]):
        tables = [
            np.column_stack([x[image][:, :_CORNERS], c[image]]) for x, c in zip(sides, classes, strict=True)
        ]
        ours, theirs = (table[_area(table) != 0] for table in tables)  # an empty box pads a fixed number
        yield _partners(ours, theirs, least), len(ours), len(theirs)


def _partners(ours: np.ndarray, theirs: np.ndarray, least: float) -> list[float]:
    shared = min(len(ours), len(theirs))
    in_place = _overlap(ours[:shared], theirs[:shared])
    settled = np.flatnonzero(in_place >= _SAME_BOX)
    found, theirs = in_place[settled].tolist(), np.delete(theirs, settled, 0)
    for box in np.delete(ours, settled, 0):
        overlap = _overlap(box[None], theirs)
        if (best := overlap.max(initial=0)) and best >= least:
            found.append(float(best))
            theirs = np.delete(theirs, overlap.argmax(), 0)
    return found


def _area(table: np.ndarray) -> np.ndarray:
    return (table[:, 2:4] - table[:, :2]).clip(0).prod(-1)


def _overlap(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    both = _area(
        np.hstack([np.maximum(ours[:, :2], theirs[:, :2]), np.minimum(ours[:, 2:4], theirs[:, 2:4])])
    )
    return np.nan_to_num(both / (_area(ours) + _area(theirs) - both)) * (ours[:, -1] == theirs[:, -1])
