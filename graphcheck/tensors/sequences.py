"""How far two sequences agree: in the order of their scores, or in their tokens and words."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np


def rank_correlation(ours: np.ndarray, theirs: np.ndarray) -> float | None:
    """Return Spearman's coefficient; None if the reference's scores have no order.

    Scores that are all equal have lost the order, which is 0, and a NaN among them is the worst, -1.
    """
    is_known = ~np.isnan(ours)
    ours, theirs = ours[is_known], theirs[is_known]
    if len(np.unique(ours)) < 2:
        return None
    if np.isnan(theirs).any():
        return -1.0
    left, right = _centred_ranks(ours), _centred_ranks(theirs)
    if not right.any():
        return 0.0
    return float(left @ right / np.sqrt((left @ left) * (right @ right)))


def _centred_ranks(scores: np.ndarray) -> np.ndarray:
    """Return each score's rank less the mean rank. Equal scores share theirs."""
    _, group, counts = np.unique(scores, return_inverse=True, return_counts=True)
    ranks = np.cumsum(counts) - (counts - 1) / 2
    return ranks[group] - (len(scores) + 1) / 2


def shared_start(ours: Sequence[int], theirs: Sequence[int]) -> int:
    """Return how many tokens come before the first difference."""
    for index, (own, other) in enumerate(zip(ours, theirs, strict=False)):
        if own != other:
            return index
    return min(len(ours), len(theirs))


def edits(ours: Sequence[str], theirs: Sequence[str]) -> int:
    """Return the fewest words to replace, drop or add that turn one text into the other."""
    above = list(range(len(theirs) + 1))
    for row, own in enumerate(ours, 1):
        costs = [row]
        for column, other in enumerate(theirs):
            costs.append(min(above[column] + (own != other), above[column + 1] + 1, costs[-1] + 1))
        above = costs
    return above[-1]
