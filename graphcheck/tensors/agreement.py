"""The measures of `--metric`, and the outputs that each says something of.

Most give one number for each row of a batch, or each position of a row. Boxes, ranks and texts add up in
their own ways, which `outputs/tallies.py` has.
"""

from __future__ import annotations

import enum
import functools
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from graphcheck.tensors import heads
from graphcheck.tensors.metrics import MASKED, as_real, is_exact

_SCORES = re.compile("logit|prob|class|pred(?!_box)", re.IGNORECASE)
_RELEVANCE = re.compile("logit|score|relevance|similarit", re.IGNORECASE)
_CACHE = re.compile("past|present|cache", re.IGNORECASE)
_SUM_OF_PROBABILITIES = 0.02  # bfloat16 moves a sum of one by up to this
_LEAST_PROBABILITY = 1e-12  # a probability that was rounded to zero must not make the mean infinite
_MOST_DECIBELS = 200.0  # beyond float32, and stands for equal rows, so that the mean stays finite
_IMAGE_RANK = 4  # from here on the classes are on axis 1
_TOP = 5  # the classes of `top5`
_BYTES_OF_AN_INDEX = 4  # narrower integers may be pixels or sound; these are labels, tokens or counts


class Fit(enum.IntEnum):
    """How well a measure suits an output. It is applied to those that it suits best."""

    NO = 0
    ON_REQUEST = 1  # only where a glob names the output
    POSSIBLE = 2
    LIKELY = 3
    NAMED = 4


@dataclass(frozen=True)
class Pair:
    """One output on both sides."""

    expected: np.ndarray
    actual: np.ndarray
    counted: np.ndarray  # False at padded positions
    beside: Mapping[str, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)  # the other outputs


@dataclass(frozen=True)
class Measure:
    """One way to say how well two outputs agree."""

    rows: Callable[[Pair], np.ndarray] | None  # None where it has a tally of its own
    fit: Callable[[str, np.ndarray], Fit]
    needs: str  # the outputs that it fits, in words
    rising: bool = True  # more is better
    largest: float = 1.0  # that it can be
    blank: str = "no output had values to measure"  # why it may end with no row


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
    """Return for each mask the mean over the classes that either side shows; of two, the foreground's.

    A mask that is empty on both sides has no value.
    """
    ours, theirs = pair.expected, pair.actual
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
        sides = [(left == label, right == label) for label in np.union1d(left, right) if label or not binary]
        if sides:
            values.append(np.mean([(a & b).sum() / (a | b).sum() for a, b in sides]))
    return np.array(values)


def lists_of_scores(output: np.ndarray) -> np.ndarray:
    """Return a matrix in which each row holds scores that are ranked against each other."""
    output = np.atleast_1d(output)
    width = math.prod(output.shape[1:])
    table = output.reshape(len(output), width)
    if width == 1:
        return table.T
    if width == 2:  # the classes "irrelevant" and "relevant"
        return (table[:, 1] - table[:, 0])[None]
    return table


def is_of_boxes(name: str, array: np.ndarray) -> bool:
    """Say whether `iou` takes an output for boxes. A mask's probabilities may look like a raw head too."""
    if "mask" in name.lower() or not _fits_boxes(name, array):
        return False
    layout = heads.layout_of(array)
    return (layout is not None and not layout.is_raw) or heads.has_scores_beside_pixels(array)


def _fits_classes(fewest: int, name: str, array: np.ndarray) -> Fit:
    if is_exact(array.dtype) or not array.ndim or heads.has_scores_beside_pixels(array):
        return Fit.NO
    if array.shape[1 if array.ndim >= _IMAGE_RANK else -1] < fewest:
        return Fit.NO
    if _SCORES.search(name):
        return Fit.NAMED
    return Fit.ON_REQUEST if heads.FEATURES.search(name) or _CACHE.search(name) else Fit.LIKELY


def _fits_labels(name: str, array: np.ndarray) -> Fit:
    return Fit.POSSIBLE if is_exact(array.dtype) else _fits_classes(2, name, array)


def _fits_numbers(name: str, array: np.ndarray) -> Fit:
    if heads.has_scores_beside_pixels(array):  # its scores could all be lost, and not move the figure
        return Fit.ON_REQUEST
    if is_exact(array.dtype):
        return Fit.POSSIBLE if array.dtype.itemsize < _BYTES_OF_AN_INDEX else Fit.ON_REQUEST
    return Fit.POSSIBLE if _CACHE.search(name) else Fit.LIKELY


def _fits_vectors(name: str, array: np.ndarray) -> Fit:
    """The cosine of one number is only its sign."""
    length = math.prod(array.shape[1:]) if array.ndim > 1 else array.size
    return Fit.NO if length == 1 else _fits_numbers(name, array)


def _fits_boxes(name: str, array: np.ndarray) -> Fit:
    layout = heads.layout_of(array)
    if layout is None:
        return Fit.NO
    if "box" in name.lower():
        return Fit.NAMED
    if "logit" in name.lower() or heads.FEATURES.search(name):
        return Fit.ON_REQUEST
    # Class scores that are an output of their own look like a head whose boxes are shares of the picture.
    is_plain = not layout.is_raw or bool((as_real(array) > 1).any())
    return Fit.LIKELY if is_plain else Fit.POSSIBLE


def _fits_regions(name: str, array: np.ndarray) -> Fit:
    if is_of_boxes(name, array):
        return _fits_boxes(name, array)
    if array.ndim < 2:
        return Fit.NO
    if "mask" in name.lower():
        return Fit.NAMED
    if is_exact(array.dtype):
        return Fit.LIKELY if array.ndim > 2 else Fit.POSSIBLE
    if array.ndim == 2:
        return Fit.NO
    if heads.FEATURES.search(name) or _CACHE.search(name):
        return Fit.ON_REQUEST
    return Fit.LIKELY if array.ndim >= _IMAGE_RANK else Fit.POSSIBLE


def _fits_ranks(name: str, array: np.ndarray) -> Fit:
    if is_exact(array.dtype) or math.prod(array.shape[2:]) != 1 or not array.size:
        return Fit.NO
    if _RELEVANCE.search(name):
        return Fit.NAMED
    if heads.FEATURES.search(name):
        return Fit.ON_REQUEST
    return Fit.LIKELY if math.prod(array.shape[1:]) <= 2 else Fit.POSSIBLE


def _fits_no_single_call(name: str, array: np.ndarray) -> Fit:
    return Fit.NO


_CLASSES = "scores of two classes or more"
_GENERATION = "a model that generates tokens, and a candidate that can be run on its own"
_NO_TEXT = "no text could be generated"
MEASURES = {
    "top1": Measure(_by_class(functools.partial(_top, 1), 0.0), _fits_labels, f"{_CLASSES}, or labels"),
    "top5": Measure(
        _by_class(functools.partial(_top, _TOP), 0.0),
        functools.partial(_fits_classes, _TOP + 1),
        "scores of more than five classes, or any file would have them all among its first five",
    ),
    "cosine": Measure(
        _by_row(_cosine, 0.0),
        _fits_vectors,
        "two numbers or more for each item, which are no labels and no mix of boxes and scores",
    ),
    "kl": Measure(
        _by_class(_kl, math.inf),
        functools.partial(_fits_classes, 2),
        _CLASSES,
        rising=False,
        largest=math.inf,
    ),
    "snr": Measure(
        _by_row(_snr, -_MOST_DECIBELS),
        _fits_numbers,
        "numbers that are no labels and no mix of boxes and scores",
        largest=_MOST_DECIBELS,
    ),
    "iou": Measure(_iou, _fits_regions, "masks, or boxes", blank="neither side shows anything on any sample"),
    "boxes": Measure(
        None,
        _fits_boxes,
        "decoded boxes, as corners or as a centre and a size, alone or before scores from 0 to 1",
        blank="neither side has a box on any sample",
    ),
    "rank": Measure(
        None,
        _fits_ranks,
        "a score for each item, as a reranker gives, or a row of scores for each query",
        blank="an order needs two items or more, whose scores differ",
    ),
    "text": Measure(None, _fits_no_single_call, _GENERATION, blank=_NO_TEXT),
    "wer": Measure(
        None,
        _fits_no_single_call,
        _GENERATION,
        rising=False,
        largest=math.inf,
        blank="neither side generated a word",
    ),
}
OF_TEXTS = ("text", "wer")
