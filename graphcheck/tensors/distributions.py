"""Tells whether two sets of draws follow one distribution. Reproducers copy it, so it needs only numpy."""

from __future__ import annotations

import math

import numpy as np

FALSE_ALARM_RATE = 1e-6  # for each family of tests
_MOST_POINTS = 1 << 20  # a gap is taken at so many, which misses it by far less than its limit
_NARROW = 4  # deviations of the blur; past that, a shift within it is too small for the ranks to show


def departure(ours: np.ndarray, theirs: np.ndarray, blur: float, *, jointly: bool = True) -> str | None:
    """Say how `theirs` departs from `ours`; each has a row for each run, and a column for each element.

    Every test is on ranks, so it holds for any distribution. Differences under `blur`, relative to an
    element's size, are drowned in noise first.
    """
    runs, sizes = len(ours), np.sqrt(np.square(ours).mean(axis=0))
    slack = blur * np.maximum(sizes, blur * sizes.max(initial=0) or blur)
    shifts = theirs.mean(axis=0) - ours.mean(axis=0)
    worst = np.abs(shifts / (ours.std(axis=0) + slack)).argmax() if len(slack) else slice(None)
    means = f"an element's mean is {theirs[:, worst].mean():.3g}, and the model's {ours[:, worst].mean():.3g}"
    # Only where an element varies little is its shift known well enough to take the accepted part out.
    theirs = theirs - np.clip(shifts, -slack, slack) * (ours.std(axis=0) < _NARROW * slack)
    ranks = _ranks(
        np.vstack([ours, theirs]) + slack * np.random.default_rng(0).normal(size=(2 * runs, len(slack)))
    )
    spreads = (
        f"it varies by {theirs.std(axis=0).mean():.3g}, and the model's by {ours.std(axis=0).mean():.3g}"
    )
    tests = [(ranks, means), (np.abs(ranks), spreads)]
    if jointly and len(slack) > 1:
        # Half of the runs show in which direction the two sides differ, and the other half tests that.
        learn, test = ranks[0::2], ranks[1::2]
        sides = np.repeat([1.0, -1.0], [len(learn) // 2, len(learn) - len(learn) // 2])
        wide, wider = np.abs(learn) - np.abs(learn).mean(), np.abs(test) - np.abs(test).mean()
        together = np.square(test @ learn.T) - np.square(test) @ np.square(learn).T
        tests += [(_ranks(table.mean(axis=1, keepdims=True)), text) for table, text in tests]
        tests += [
            (_ranks(test @ (learn.T @ sides)[:, None]), means),
            (_ranks(wider @ (wide.T @ sides)[:, None]), spreads),
        ]
        tests += [
            (
                _ranks(together @ sides[:, None]),
                "its elements vary together otherwise, as when they share a draw",
            )
        ]
    return next((text for table, text in tests if _halves_differ(table)), None)


def gap(ours: np.ndarray, theirs: np.ndarray, rtol: float = 0.0, atol: float = 0.0) -> float:
    """Return the two-sample Kolmogorov-Smirnov statistic of two arrays of independent draws.

    Values that many elements share may differ by `rtol` and `atol`, and would else count as a jump.
    """

    def lead(first: np.ndarray, second: np.ndarray) -> float:
        at = np.arange(0, first.size, 1 + first.size // _MOST_POINTS)
        with np.errstate(invalid="ignore"):
            reached = np.searchsorted(second, first[at] + rtol * np.abs(first[at]) + atol, "right")
        return float(((at + 1) / first.size - reached / second.size).max())

    ours, theirs = np.sort(ours, axis=None), np.sort(theirs, axis=None)
    return max(lead(ours, theirs), lead(theirs, ours), 0.0)


def gap_limit(draws: int, rate: float) -> float:
    """Return the `gap` that two sets of so many draws of one distribution exceed at this `rate`."""
    return math.sqrt(math.log(2 / rate) / max(draws, 1))


def chance_if_independent(left: np.ndarray, right: np.ndarray) -> float:
    """Return the p-value of Pearson's chi-square test on pairs of labels, which are small whole numbers."""
    width = int(right.max()) + 1
    table = np.bincount(left * width + right, minlength=(int(left.max()) + 1) * width).reshape(-1, width)
    table = table[table.any(axis=1)][:, table.any(axis=0)]
    freedom = (table.shape[0] - 1) * (table.shape[1] - 1)
    expected = np.outer(table.sum(axis=1), table.sum(axis=0)) / table.sum()
    gaps = np.maximum(np.abs(table - expected) - 0.5 * (freedom == 1), 0)  # Yates's correction
    if not freedom or not (half := float((gaps**2 / expected).sum()) / 2):
        return 1.0
    # For whole degrees of freedom, the tail is a finite series.
    powers = np.arange(freedom % 2 / 2, freedom / 2)
    series = sum(math.exp(power * math.log(half) - half - math.lgamma(power + 1)) for power in powers)
    return series + freedom % 2 * math.erfc(math.sqrt(half))


def _ranks(table: np.ndarray) -> np.ndarray:
    """Rank each column, from -1 to 1. Equal values get their order by chance, not by side."""
    shuffle = np.random.default_rng(0).permutation(len(table))
    ranks = np.empty(table.shape)
    ranks[shuffle] = table[shuffle].argsort(axis=0, kind="stable").argsort(axis=0)
    return 2 * ranks / (len(table) - 1) - 1


def _halves_differ(table: np.ndarray) -> bool:
    """Compare the first rows' mean with the last rows', in each column. Ranks have a normal tail or less."""
    first, second = np.array_split(table, 2)
    with np.errstate(invalid="ignore"):
        scores = (
            np.abs(first.mean(axis=0) - second.mean(axis=0)) / table.std(axis=0) * math.sqrt(len(table) / 4)
        )
    return bool((scores > math.sqrt(2 * math.log(2 * max(table.shape[1], 1) / FALSE_ALARM_RATE))).any())
