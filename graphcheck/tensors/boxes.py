"""Matches the detections of two sides in one image, which may differ in their order and their number."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from graphcheck.tensors.heads import Proposals

# What Ultralytics predicts with, unless told otherwise.
USUAL_SCORE = 0.25
_SUPPRESSING = 0.7
_MOST_DETECTIONS = 300

_BOX_NUMBERS = 4
_FEWEST_NUMBERS = 2 * _BOX_NUMBERS  # one box may fit a form by chance

SAME_OBJECT = 0.5  # the overlap from which PASCAL VOC and COCO count a detection
_SAME_BOX = 0.9  # two boxes that overlap so far differ by rounding
_TIE = 0.02  # scores that differ by this share are level; at the usual score it is about one step of 8 bits


class Overlaps(NamedTuple):
    """For each detection of either side, its overlap with its partner, or 0 if it has none."""

    ours: np.ndarray
    theirs: np.ndarray

    @property
    def share_matched(self) -> float:
        return float((np.concatenate(self) > 0).mean())

    @property
    def mean(self) -> float:
        """Of the side that has more detections."""
        return float(max(self, key=len).mean())


def best_score(proposals: Proposals) -> float:
    """Return the highest score of a box that has an area."""
    return float(proposals.best[_area(proposals.corners) != 0].max(initial=0))


def are_all_level(ours: Proposals, theirs: Proposals) -> bool:
    """Say whether both sides have several boxes, and one score for all of them."""
    scores = np.concatenate([ours.best, theirs.best])
    return len(ours.best) == len(theirs.best) > 1 and bool(scores.min() >= (1 - _TIE) * scores.max())


def overlaps(ours: Proposals, theirs: Proposals, *, score: float, least: float, raw: bool) -> Overlaps:
    """Return how the detections from this `score` on meet. Partners share a class, and overlap by `least`."""
    our_found, their_found = detections(ours, score, raw=raw), detections(theirs, score, raw=raw)
    pairs = _partners(ours, our_found, theirs, their_found, least)
    of_ours = {own: overlap for own, _, overlap in pairs}
    of_theirs = {other: overlap for _, other, overlap in pairs}
    # A finished detection that repeats another is a fault. Of a raw head, suppression has left no such.
    our_taken, their_taken = ([], []) if raw else (list(of_ours), list(of_theirs))
    return Overlaps(
        _with_ties(ours, our_found, of_ours, theirs, their_taken),
        _with_ties(theirs, their_found, of_theirs, ours, our_taken),
    )


def detections(proposals: Proposals, score: float, *, raw: bool) -> np.ndarray:
    """Return the indices of the boxes that reach a score, best first. Of a `raw` head, one an object."""
    best, labels, corners = proposals.best, proposals.labels, proposals.corners
    left = np.flatnonzero((best >= score) & (_area(corners) != 0))  # an empty box pads a fixed number
    left = left[np.argsort(-best[left], kind="stable")]
    if not raw:
        return left
    kept: list[int] = []
    while left.size and len(kept) < _MOST_DETECTIONS:
        first, left = left[0], left[1:]
        kept.append(first)
        is_suppressed = labels[left] == labels[first]
        is_suppressed[is_suppressed] = _overlap(corners[first], corners[left[is_suppressed]]) > _SUPPRESSING
        left = left[~is_suppressed]
    return np.array(kept, int)


def _partners(
    ours: Proposals, our_found: np.ndarray, theirs: Proposals, their_found: np.ndarray, least: float
) -> list[tuple[int, int, float]]:
    """Return the index of each pair on either side, and its overlap."""
    our_labels, their_labels = ours.labels, theirs.labels
    # Most partners have the same index, and need no search, which is quadratic.
    shared = np.intersect1d(our_found, their_found)
    in_place = _overlap(ours.corners[shared], theirs.corners[shared])
    is_settled = (in_place >= _SAME_BOX) & (our_labels[shared] == their_labels[shared])
    settled = shared[is_settled]
    pairs = list(zip(settled.tolist(), settled.tolist(), in_place[is_settled].tolist(), strict=True))

    free = their_found[~np.isin(their_found, settled)]
    for own in our_found[~np.isin(our_found, settled)]:
        alike = free[their_labels[free] == our_labels[own]]
        overlap = _overlap(ours.corners[own], theirs.corners[alike])
        best = float(overlap.max(initial=0))
        if best and best >= least:
            other = alike[overlap.argmax()]
            pairs.append((int(own), int(other), best))
            free = free[free != other]
    return pairs


def _with_ties(
    side: Proposals, found: np.ndarray, matched: dict[int, float], other: Proposals, taken: list[int]
) -> np.ndarray:
    """Return the overlap of each detection with its partner, or else with a box that only lost a tie.

    That is the same box with the same score on the other side, where it fell just short of the threshold, of
    a neighbour or of another class. Rounding decides those, and with random weights nearly all are such.
    """
    scores, labels, best_of_other = side.best, side.labels, other.best
    is_free = np.ones(len(best_of_other), bool)
    is_free[taken] = False
    values = []
    for index in found.tolist():
        if index in matched:
            values.append(matched[index])
            continue
        for_class = other.scores_for(labels[index])
        is_level = np.abs(for_class - scores[index]) <= _TIE * scores[index]
        level = np.flatnonzero(is_free & is_level & (for_class >= (1 - _TIE) * best_of_other))
        overlap = _overlap(side.corners[index], other.corners[level]).max(initial=0)
        values.append(overlap if overlap >= _SAME_BOX else 0.0)
    return np.array(values)


def are_corners_of(corners: np.ndarray, centred: np.ndarray, limit: float) -> bool:
    """Say whether one array is the other, within a relative `limit`, but for the form of its boxes.

    The boxes are the first four entries of some axis: two corners in one, a centre and a size in the other.
    """
    if corners.shape != centred.shape or centred.dtype.kind != "f" or centred.size < _FEWEST_NUMBERS:
        return False
    for axis in np.flatnonzero(np.array(centred.shape) >= _BOX_NUMBERS):
        entries = np.moveaxis(centred, axis, 0).astype(np.float64)
        centre, size = entries[:2], entries[2:_BOX_NUMBERS]
        converted = np.concatenate([centre - size / 2, centre + size / 2, entries[_BOX_NUMBERS:]])
        if np.abs(converted - np.moveaxis(corners, axis, 0)).max() <= limit * np.abs(converted).max():
            return True
    return False


def _area(corners: np.ndarray) -> np.ndarray:
    return (corners[..., 2:] - corners[..., :2]).clip(0).prod(-1)


def _overlap(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    near, far = np.maximum(ours[..., :2], theirs[..., :2]), np.minimum(ours[..., 2:], theirs[..., 2:])
    both = (far - near).clip(0).prod(-1)
    return np.nan_to_num(both / (_area(ours) + _area(theirs) - both))
