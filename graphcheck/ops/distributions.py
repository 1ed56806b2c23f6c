"""Tests of a random operator's draws against torch's own.

Reproducers carry a copy of this file and of `tensors/distributions.py`, so it imports only that and numpy.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from graphcheck.tensors.distributions import chance_if_independent, gap, gap_limit

# A correct provider fails one run of all random cases with at most this probability.
SUITE_FALSE_ALARM_RATE = 1e-4
MOST_TESTS = 1000
ALPHA = SUITE_FALSE_ALARM_RATE / MOST_TESTS
TESTS_PER_COLUMN = 4
_BINS = 8


@dataclass(frozen=True)
class Law:
    """What holds for draws of shape (draws, columns, ...); each column has a distribution of its own."""

    low: float = -math.inf
    high: float = math.inf
    discrete: bool = False
    levels: bool = False  # only the few values that torch draws may occur, such as 0 and 1 / (1 - p)
    distinct: bool = False  # no value occurs twice in a row
    permutation: bool = False  # the draw is one permutation of 0 to n - 1


def violation(
    law: Law,
    reference: np.ndarray,
    first: Sequence[np.ndarray],
    second: Sequence[np.ndarray],
    epsilon: float,
) -> str | None:
    """Return the first broken promise.

    Args:
        law: The hard constraints.
        reference: One draw by torch.
        first: The outputs of a graph that draws twice; each draw is followed by the tensors that it mutated.
        second: The outputs of another run of that graph.
        epsilon: The relative rounding error of a value.
    """
    half = len(first) // 2
    if not all(np.array_equal(first[at], first[at // half * half]) for at in range(len(first))):
        return "the mutated tensor differs from the returned one"
    reference, *draws = (x.astype(np.float64) for x in (reference, first[0], first[half], second[0]))
    for draw in draws:
        if broken := _constraint(law, reference, draw, epsilon):
            return broken
    failed = (text for held, text in _tests(law, reference, *draws) if not held)
    return next(failed, None)


def _constraint(law: Law, reference: np.ndarray, draw: np.ndarray, epsilon: float) -> str | None:
    low, high = law.low - abs(law.low) * epsilon, law.high + abs(law.high) * epsilon
    if not (inside := np.isfinite(draw) & (draw >= low) & (draw <= high)).all():
        return f"it drew {draw[~inside][0]:g}, outside [{law.low:g}, {law.high:g}]"
    if law.permutation:
        return None if np.array_equal(np.sort(draw), np.arange(draw.size)) else "the result is no permutation"
    if law.discrete and (fractional := draw != draw.round()).any():
        return f"it drew {draw[fractional][0]:g}, which is no whole number"
    if law.levels:
        levels = np.unique(reference)
        allowed = np.isclose(draw[..., None], levels, rtol=4 * epsilon, atol=0).any(-1)
        if not allowed.all():
            return f"it drew {draw[~allowed][0]:g}, where torch draws only {levels.round(6).tolist()}"
    if law.distinct and (share := (np.diff(np.sort(draw, axis=1), axis=1) == 0).any(1).mean()):
        return f"{share:.0%} of the rows repeat an index, drawn without replacement"
    channels = draw.reshape(*draw.shape[:2], -1)
    if (channels != channels[..., :1]).any():
        return "the mask varies within a channel"
    return None


def _tests(law: Law, *draws: np.ndarray) -> Iterator[tuple[bool, str]]:
    """Yield whether each test held, with what its failure means."""
    for reference, one, two, later in zip(*(_columns(law, draw) for draw in draws), strict=True):
        edges = _edges(law, reference)
        for draw in (one, two):
            yield (
                _same_distribution(law, reference, draw, edges),
                f"another distribution: mean {draw.mean():.3g} and deviation {draw.std():.3g}, "
                f"where torch has {reference.mean():.3g} and {reference.std():.3g}",
            )
        for other, what in ((two, "two draws in one graph"), (later, "two runs")):
            how = "identical" if np.array_equal(one, other) else "not independent"
            yield _independent(np.digitize(one, edges), np.digitize(other, edges)), f"{what} are {how}"


def _columns(law: Law, draw: np.ndarray) -> np.ndarray:
    if law.permutation:  # its values are the same every time; how far they moved, and apart, is not
        return np.stack([draw - np.arange(draw.size), draw - np.roll(draw, 1)]) % draw.size
    return draw.reshape(*draw.shape[:2], -1)[..., 0].T


def _edges(law: Law, reference: np.ndarray) -> np.ndarray:
    """Return the borders of bins that all hold enough draws for a chi-square test."""
    if not (law.discrete or law.levels):
        return np.quantile(reference, np.arange(1, _BINS) / _BINS)
    values, counts = np.unique(reference, return_counts=True)
    common = values[counts > reference.size / 100]
    return (common[1:] + common[:-1]) / 2


def _same_distribution(law: Law, reference: np.ndarray, draw: np.ndarray, edges: np.ndarray) -> bool:
    if law.discrete or law.levels:
        sides = np.repeat([0, 1], [reference.size, draw.size])
        return _independent(sides, np.digitize(np.concatenate([reference, draw]), edges))
    return gap(reference, draw) <= gap_limit(min(reference.size, draw.size), ALPHA)


def _independent(left: np.ndarray, right: np.ndarray) -> bool:
    return chance_if_independent(left, right) >= ALPHA
