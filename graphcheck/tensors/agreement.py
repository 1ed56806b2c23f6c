"""The measures of `--metric`. Each gives one number for each row of a batch, or each position of a row."""

from __future__ import annotations

import enum
import functools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from graphcheck.tensors import boxes
from graphcheck.tensors.metrics import MASKED, as_real, is_exact

_SCORES = re.compile("logit|prob|class|pred(?!_box)", re.IGNORECASE)
_CACHE = re.compile("past|present|cache", re.IGNORECASE)
_SUM_OF_PROBABILITIES = 0.02  # bfloat16 moves a sum of one by up to this
_LEAST_PROBABILITY = 1e-12  # a probability that was rounded to zero must not make the mean infinite
_MOST_DECIBELS = 200.0  # beyond float32, and stands for equal rows, so that the mean stays finite
_IMAGE_RANK = 4  # from here on the classes are on axis 1


class Fit(enum.IntEnum):
    """How well a measure suits an output. It is applied to those that it suits best."""

    NO = 0
    POSSIBLE = 1
    LIKELY = 2
    NAMED = 3


@dataclass(frozen=True)
class Pair:
    """One output on both sides."""

    expected: np.ndarray
    actual: np.ndarray
    counted: np.ndarray  # False at padded positions
    beside: tuple[tuple[np.ndarray, np.ndarray], ...] = ()  # the model's other outputs


@dataclass(frozen=True)
class Measure:
    """One way to say how well two outputs agree."""

    rows: Callable[[Pair], np.ndarray]
    fit: Callable[[str, np.ndarray], Fit]
    needs: str  # the outputs that it fits, in words
    rising: bool = True  # more is better
    largest: float = 1.0  # that it can be


def _by_class(
    rows: Callable[[np.ndarray, np.ndarray], np.ndarray], worst: float
) -> Callable[[Pair], np.ndarray]:
    """Measure each position's scores; a position with a NaN that the reference lacks gets the `worst`."""

    def measure(pair: Pair) -> np.ndarray:
        labels = is_exact(pair.expected.dtype)
        axis = 1 if pair.expected.ndim >= _IMAGE_RANK else -1
        counted = pair.counted if labels else pair.counted.any(axis)
        if pair.expected.shape != pair.actual.shape:
            return np.full(max(int(counted.sum()), 1), worst)
        if labels:
            return (pair.expected == pair.actual)[counted]
        ours, theirs = (np.moveaxis(as_real(x), axis, -1)[counted] for x in (pair.expected, pair.actual))
        known = ~np.isnan(ours).any(-1)
        ours, theirs = ours[known], theirs[known]
        return np.where(np.isnan(theirs).any(-1), worst, rows(ours, theirs))

    return measure


def _top(count: int, ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """Is the reference's first class among the graph's first `count`? Ties go to the lower index."""
    first = ours.argmax(-1)[:, None]
    score = np.take_along_axis(theirs, first, -1)
    ahead = (theirs > score) | ((theirs == score) & (np.arange(theirs.shape[-1]) < first))
    return ahead.sum(-1) < count


def _kl(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    sides = [ours.astype(np.float64), theirs.astype(np.float64)]
    if (ours >= 0).all() and (np.abs(ours.sum(-1) - 1) < _SUM_OF_PROBABILITIES).all():
        sides = [np.log(np.maximum(side, _LEAST_PROBABILITY)) for side in sides]
    sides = [side - side.max(-1, keepdims=True) for side in sides]
    p, q = (side - np.log(np.exp(side).sum(-1, keepdims=True)) for side in sides)
    weights = np.exp(p)
    return np.nan_to_num(np.where(weights > 0, weights * (p - q), 0).sum(-1), nan=np.inf, posinf=np.inf).clip(
        0
    )


def _by_row(
    rows: Callable[[np.ndarray, np.ndarray], np.ndarray], worst: float
) -> Callable[[Pair], np.ndarray]:
    """Measure each row of the batch as one vector, without what both sides mask out."""

    def measure(pair: Pair) -> np.ndarray:
        count = len(pair.expected) if pair.expected.ndim > 1 else 1
        if pair.expected.shape != pair.actual.shape:
            return np.full(max(count, 1), worst)
        if not pair.expected.size:
            return np.zeros(0)
        ours, theirs = (as_real(x).astype(np.float64) for x in (pair.expected, pair.actual))
        special = ~np.isfinite(ours) & ((ours == theirs) | (np.isnan(ours) & np.isnan(theirs)))
        counted = pair.counted & ~special & ~((ours <= MASKED) & (theirs <= MASKED))
        values = rows(*(np.where(counted, side, 0).reshape(count, -1) for side in (ours, theirs)))
        return np.where(np.isnan(values), worst, values)

    return measure


def _dot(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", left, right)


def _cosine(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    cosine = _dot(ours, theirs) / np.sqrt(_dot(ours, ours) * _dot(theirs, theirs))
    return np.where((ours == theirs).all(-1), 1.0, cosine.clip(-1, 1))


def _snr(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    noise = _dot(theirs - ours, theirs - ours)
    decibels = np.where(noise == 0, np.inf, 10 * np.log10(_dot(ours, ours) / noise))
    return decibels.clip(-_MOST_DECIBELS, _MOST_DECIBELS)


def _iou(pair: Pair) -> np.ndarray:
    """Of masks, the mean over the classes that either side shows; of two classes, the foreground's."""
    ours, theirs = pair.expected, pair.actual
    if boxes.are_boxes(ours):
        return boxes.overlaps(ours, theirs, pair.beside)
    if ours.shape != theirs.shape:
        return np.zeros(1)
    rank, binary = ours.ndim, ours.max(initial=0) <= 1
    if not is_exact(ours.dtype) and rank >= _IMAGE_RANK and ours.shape[1] > 1:
        ours, theirs, binary = as_real(ours).argmax(1), as_real(theirs).argmax(1), ours.shape[1] == 2
    elif not is_exact(ours.dtype):
        threshold = 0.5 if binary and ours.min(initial=0) >= 0 else 0.0
        ours, theirs, binary = ours > threshold, theirs > threshold, True
    values = []
    for left, right in zip(ours, theirs, strict=True) if rank > 2 else [(ours, theirs)]:
        sides = ((left == label, right == label) for label in np.union1d(left, right) if label or not binary)
        values.append(np.mean([(a & b).sum() / (a | b).sum() for a, b in sides] or [1.0]))
    return np.array(values)


def _fits_scores(name: str, array: np.ndarray) -> Fit:
    if is_exact(array.dtype) or not array.ndim or array.shape[1 if array.ndim >= _IMAGE_RANK else -1] < 2:
        return Fit.NO
    return Fit.NAMED if _SCORES.search(name) else _fits_floats(name, array)


def _fits_labels(name: str, array: np.ndarray) -> Fit:
    return Fit.POSSIBLE if is_exact(array.dtype) else _fits_scores(name, array)


def _fits_floats(name: str, array: np.ndarray) -> Fit:
    return Fit.POSSIBLE if is_exact(array.dtype) or _CACHE.search(name) else Fit.LIKELY


def _fits_boxes(name: str, array: np.ndarray) -> Fit:
    return Fit.NO if not boxes.are_boxes(array) else Fit.NAMED if "box" in name.lower() else Fit.LIKELY


def _fits_regions(name: str, array: np.ndarray) -> Fit:
    if boxes.are_boxes(array) or array.ndim < 2:
        return _fits_boxes(name, array)
    if "mask" in name.lower():
        return Fit.NAMED
    if array.ndim >= _IMAGE_RANK or is_exact(array.dtype):
        return Fit.LIKELY if array.ndim > 2 else Fit.POSSIBLE
    return Fit.POSSIBLE if array.ndim > 2 else Fit.NO


_CLASSES = "scores of two classes or more"
MEASURES = {
    "top1": Measure(_by_class(functools.partial(_top, 1), 0.0), _fits_labels, f"{_CLASSES}, or labels"),
    "top5": Measure(_by_class(functools.partial(_top, 5), 0.0), _fits_scores, _CLASSES),
    "cosine": Measure(_by_row(_cosine, 0.0), _fits_floats, "numbers"),
    "kl": Measure(_by_class(_kl, math.inf), _fits_scores, _CLASSES, rising=False, largest=math.inf),
    "snr": Measure(_by_row(_snr, -_MOST_DECIBELS), _fits_floats, "numbers", largest=_MOST_DECIBELS),
    "iou": Measure(_iou, _fits_regions, "masks, or boxes"),
    "boxes": Measure(
        lambda pair: boxes.matched(pair.expected, pair.actual, pair.beside),
        _fits_boxes,
        "boxes, as [..., 4] or with a score and a class after each",
    ),
}
