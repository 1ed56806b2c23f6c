"""Tells whether a candidate's random draws follow the reference's distribution.

Two generators never draw the same numbers, so random values cannot be compared one by one. Each side gives
many draws instead, and a test asks whether they differ by more than chance explains. Which test fits depends
on what there is to draw from:

- `gap_test` takes one tensor from each side, and treats its elements as the draws. That judges a layer.
- `departure` takes many runs of each side, and follows each element through them. That judges a model's
  output, whose elements each have a distribution of their own, and depend on each other.
- `violation` takes a few very large draws of one operator. It also checks what the operator promises, such as
  a range, and that two draws are independent.

The invariant: no test assumes a shape of the distribution, and each limit follows from a false-alarm rate
that is stated below, so a correct candidate fails only that seldom. Where a test needs chance itself, its
seed is fixed, so the same draws always get the same answer.

Reproducers carry a copy of this file, so it imports only numpy and the standard library.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

# How often a correct candidate may fail by chance.
LAYER_FALSE_ALARM_RATE = 1e-8  # for each random result of a layer
OUTPUT_FALSE_ALARM_RATE = 1e-6  # for each family of rank tests on an output
SUITE_FALSE_ALARM_RATE = 1e-4  # for one run of all the cases of random operators
MOST_SUITE_TESTS = 1000  # that rate is shared out among so many tests
OPERATOR_FALSE_ALARM_RATE = SUITE_FALSE_ALARM_RATE / MOST_SUITE_TESTS  # for each of those tests

_MOST_POINTS = 1 << 20  # a gap is taken at so many, which misses it by far less than its limit
_NARROW = 4  # deviations of the blur; past that, a shift within it is too small for the ranks to show
_OVER_RARE = 8  # a side with so many times the other's NaN runs has them by chance once in 250 at most
_SURELY_RANDOM = 0.5  # if over this share of its runs differ from the first, equal runs are no accident
_BINS = 8  # a continuous draw is cut into so many equally likely bins, each full enough for a chi-square test
_RARE_ONE_IN = 100  # a value that is drawn no more often is too rare for a bin of its own
_LEVEL_EPSILONS = 4  # a level such as 1 / (1 - p) is computed, so it may be off by a few roundings


# One tensor from each side: the Kolmogorov-Smirnov test.


@dataclass(frozen=True)
class GapTest:
    """How far apart two cumulative distributions are, and how far chance may put them."""

    gap: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.gap <= self.limit


def gap_test(
    expected: np.ndarray, actual: np.ndarray, *, draws: int, rate: float, rtol: float = 0.0, atol: float = 0.0
) -> GapTest:
    """Compare the elements of two arrays as two sets of draws.

    NaN or infinity that only `actual` has makes the gap infinite, however few elements it is in.

    Args:
        expected: The reference's values.
        actual: The candidate's values.
        draws: How many independent draws lie behind an array. After a broadcast it has more elements.
        rate: The false-alarm rate.
        rtol: As for `gap`.
        atol: As for `gap`.
    """
    limit = gap_limit(draws, rate)
    if np.isfinite(expected).all() and not np.isfinite(actual).all():
        return GapTest(math.inf, limit)
    return GapTest(gap(expected, actual, rtol, atol), limit)


def gap(expected: np.ndarray, actual: np.ndarray, rtol: float = 0.0, atol: float = 0.0) -> float:
    """Return the two-sample Kolmogorov-Smirnov statistic of two arrays of independent draws.

    A value that many elements share may differ by `rtol` and `atol`. It would else count as a jump.
    """
    expected = np.sort(expected, axis=None)
    actual = np.sort(actual, axis=None)
    return max(_lead(expected, actual, rtol, atol), _lead(actual, expected, rtol, atol), 0.0)


def gap_limit(draws: int, rate: float) -> float:
    """Return the `gap` that two sets of so many draws of one distribution exceed at this `rate`."""
    return math.sqrt(math.log(2 / rate) / max(draws, 1))


def _lead(first: np.ndarray, second: np.ndarray, rtol: float, atol: float) -> float:
    """Return the most by which one sorted array's cumulative distribution is ahead of another's."""
    points = np.arange(0, first.size, 1 + first.size // _MOST_POINTS)
    values = first[points]
    with np.errstate(invalid="ignore"):
        reached = np.searchsorted(second, values + rtol * np.abs(values) + atol, "right")
    return float(((points + 1) / first.size - reached / second.size).max())


# Many runs of each side: tests on ranks. A table has a row for each run, and a column for each element.


def excess_of_nonfinite(expected: Sequence[int], actual: Sequence[int]) -> str | None:
    """Return a complaint if the candidate gives NaN or infinity in far more runs than the reference.

    Each side has the count of such elements in each run. As many as the reference always has do not count.
    """
    always = min(expected)
    expected_runs = sum(count > always for count in expected)
    actual_runs = sum(count > always for count in actual)
    if actual_runs >= _OVER_RARE * (expected_runs + 1):
        return (
            f"the graph gave NaN or infinite values {actual_runs} times, and the model {expected_runs} times"
        )
    return None


def lack_of_randomness(expected: np.ndarray, actual: np.ndarray) -> str | None:
    """Return a complaint if all rows of the candidate's table are equal, while the reference's vary."""
    share_changed = (expected != expected[0]).any(axis=1).mean()
    if share_changed > _SURELY_RANDOM and (actual == actual[0]).all():
        return "the graph's output never changed, and the model's is random"
    return None


def departure(expected: np.ndarray, actual: np.ndarray, blur: float, *, jointly: bool = True) -> str | None:
    """Return how the candidate's table departs from the reference's, or None if chance explains it.

    Every test is on ranks, so it holds for any distribution.

    Args:
        expected: The reference's table.
        actual: The candidate's table, of the same shape.
        blur: Differences under this, relative to an element's size, are drowned in noise first.
        jointly: Whether the elements are also tested together, which shows what is too small in any one.
    """
    elements = expected.shape[1]
    if not elements:
        return None
    slack = _slack(expected, blur)
    shifts = actual.mean(axis=0) - expected.mean(axis=0)
    deviations = expected.std(axis=0)
    worst = np.abs(shifts / (deviations + slack)).argmax()
    other_mean = (
        f"an element's mean is {actual[:, worst].mean():.3g}, and the model's {expected[:, worst].mean():.3g}"
    )

    # Only where an element varies little is its shift known well enough to take the accepted part out.
    actual = actual - np.where(deviations < _NARROW * slack, np.clip(shifts, -slack, slack), 0.0)
    other_spread = f"it varies by {actual.std(axis=0).mean():.3g}, and the model's by {deviations.mean():.3g}"

    both = np.vstack([expected, actual])
    ranks = _ranks(both + slack * np.random.default_rng(0).normal(size=both.shape))
    extremes = np.abs(ranks)  # the side with the wider spread has more of the ranks at both ends
    if _halves_differ(ranks):
        return other_mean
    if _halves_differ(extremes):
        return other_spread
    if not jointly or elements == 1:
        return None

    if _scores_differ(ranks.mean(axis=1, keepdims=True)):
        return other_mean
    if _scores_differ(extremes.mean(axis=1, keepdims=True)):
        return other_spread

    # Half of the runs show in which direction the two sides differ, and the other half tests that.
    learning = ranks[0::2]
    testing = ranks[1::2]
    if _scores_differ(_along_difference(learning, testing)):
        return other_mean
    if _scores_differ(_along_difference(_centred_extremes(learning), _centred_extremes(testing))):
        return other_spread
    if _scores_differ(_along_difference_of_pairs(learning, testing)):
        return "its elements vary together otherwise, as when they share a draw"
    return None


def _slack(table: np.ndarray, blur: float) -> np.ndarray:
    """Return by how much each element may differ. One that is always near zero gets a little too."""
    sizes = np.sqrt(np.square(table).mean(axis=0))
    least_size = blur * sizes.max() or blur
    return blur * np.maximum(sizes, least_size)


def _centred_extremes(ranks: np.ndarray) -> np.ndarray:
    """Return how much further from the middle each rank is than the average one."""
    extremes = np.abs(ranks)
    return extremes - extremes.mean()


def _signs_of_sides(runs: int) -> np.ndarray:
    """Return 1 for each run of the first half, which is the reference's, and -1 for each of the second."""
    return np.repeat([1.0, -1.0], [runs // 2, runs - runs // 2])


def _along_difference(learning: np.ndarray, testing: np.ndarray) -> np.ndarray:
    """Return how far each testing run lies along the difference between the sides of the learning runs."""
    direction = learning.T @ _signs_of_sides(len(learning))
    return testing @ direction[:, None]


def _along_difference_of_pairs(learning: np.ndarray, testing: np.ndarray) -> np.ndarray:
    """Return the scores of `_along_difference` for the products of all pairs of different elements.

    The products are too many to form. The square of two runs' dot product is the sum over all pairs, from
    which the pairs of an element with itself are taken out.
    """
    likeness = np.square(testing @ learning.T) - np.square(testing) @ np.square(learning).T
    return likeness @ _signs_of_sides(len(learning))[:, None]


def _scores_differ(scores: np.ndarray) -> bool:
    """Say whether a column with one score for each run tells the two sides apart."""
    return _halves_differ(_ranks(scores))


def _ranks(table: np.ndarray) -> np.ndarray:
    """Return the ranks in each column, from -1 to 1. Equal values get their order by chance, not by side."""
    shuffle = np.random.default_rng(0).permutation(len(table))
    ranks = np.empty(table.shape)
    ranks[shuffle] = table[shuffle].argsort(axis=0, kind="stable").argsort(axis=0)
    return 2 * ranks / (len(table) - 1) - 1


def _halves_differ(ranks: np.ndarray) -> bool:
    """Say whether, in any column, the mean of the first half of the rows differs from that of the second.

    A mean of ranks has a normal tail or less. The columns share the false-alarm rate.
    """
    runs, columns = ranks.shape
    first, second = np.array_split(ranks, 2)
    with np.errstate(invalid="ignore"):
        sigmas = np.abs(first.mean(axis=0) - second.mean(axis=0)) / ranks.std(axis=0) * math.sqrt(runs / 4)
    limit = math.sqrt(2 * math.log(2 * columns / OUTPUT_FALSE_ALARM_RATE))
    return bool((sigmas > limit).any())


# Large draws of one operator: its promises, its distribution, and independence.


@dataclass(frozen=True)
class Law:
    """What holds for draws of shape (draws, columns, ...); each column has a distribution of its own."""

    low: float = -math.inf
    high: float = math.inf
    discrete: bool = False
    levels: bool = False  # only the few values that torch draws may occur, such as 0 and 1 / (1 - p)
    distinct: bool = False  # no value occurs twice in a row
    permutation: bool = False  # the draw is one permutation of 0 to n - 1

    @property
    def has_few_values(self) -> bool:
        return self.discrete or self.levels


def violation(
    law: Law,
    reference: np.ndarray,
    first_run: Sequence[np.ndarray],
    second_run: Sequence[np.ndarray],
    epsilon: float,
) -> str | None:
    """Return the first promise of a random operator that a graph breaks, or None.

    Args:
        law: The hard constraints.
        reference: One draw by torch.
        first_run: The outputs of a graph that draws twice; after each draw come the tensors that it mutated.
        second_run: The outputs of another run of that graph.
        epsilon: The relative rounding error of a value.
    """
    outputs_per_draw = len(first_run) // 2
    for position, output in enumerate(first_run):
        returned = first_run[position - position % outputs_per_draw]
        if not np.array_equal(output, returned):
            return "the mutated tensor differs from the returned one"

    reference = reference.astype(np.float64)
    draws = [draw.astype(np.float64) for draw in (first_run[0], first_run[outputs_per_draw], second_run[0])]
    for draw in draws:
        complaint = _broken_constraint(law, reference, draw, epsilon)
        if complaint:
            return complaint

    tables = [_columns(law, draw) for draw in (reference, *draws)]
    for columns in zip(*tables, strict=True):
        complaint = _failed_test(law, *columns)
        if complaint:
            return complaint
    return None


def _broken_constraint(law: Law, reference: np.ndarray, draw: np.ndarray, epsilon: float) -> str | None:
    """Return what is in a draw that no correct one can hold."""
    low = law.low - abs(law.low) * epsilon
    high = law.high + abs(law.high) * epsilon
    inside = np.isfinite(draw) & (draw >= low) & (draw <= high)
    if not inside.all():
        return f"it drew {draw[~inside][0]:g}, outside [{law.low:g}, {law.high:g}]"
    if law.permutation:
        is_permutation = np.array_equal(np.sort(draw), np.arange(draw.size))
        return None if is_permutation else "the result is no permutation"
    if law.discrete:
        fractional = draw != draw.round()
        if fractional.any():
            return f"it drew {draw[fractional][0]:g}, which is no whole number"
    if law.levels:
        levels = np.unique(reference)
        allowed = np.isclose(draw[..., None], levels, rtol=_LEVEL_EPSILONS * epsilon, atol=0).any(axis=-1)
        if not allowed.all():
            return f"it drew {draw[~allowed][0]:g}, where torch draws only {levels.round(6).tolist()}"
    if law.distinct:
        repeating = (np.diff(np.sort(draw, axis=1), axis=1) == 0).any(axis=1)
        if repeating.any():
            return f"{repeating.mean():.0%} of the rows repeat an index, drawn without replacement"
    channels = _by_channel(draw)
    if (channels != channels[..., :1]).any():
        return "the mask varies within a channel"
    return None


def _by_channel(draw: np.ndarray) -> np.ndarray:
    """Return a draw with three axes. The elements along the last share one draw, as in `dropout2d`."""
    return draw.reshape(*draw.shape[:2], -1)


def _columns(law: Law, draw: np.ndarray) -> np.ndarray:
    """Return the sets of values that are tested apart, one after the other."""
    if law.permutation:  # its values are the same every time; how far they moved, and apart, is not
        moved = draw - np.arange(draw.size)
        apart = draw - np.roll(draw, 1)
        return np.stack([moved, apart]) % draw.size
    return _by_channel(draw)[..., 0].T


def _failed_test(
    law: Law, reference: np.ndarray, first: np.ndarray, second: np.ndarray, next_run: np.ndarray
) -> str | None:
    """Return the first failure of one column: in torch's draw, a run's two draws, and the next run's."""
    edges = _bin_edges(law, reference)
    for draw in (first, second):
        if not _same_distribution(law, reference, draw, edges):
            return (
                f"another distribution: mean {draw.mean():.3g} and deviation {draw.std():.3g}, "
                f"where torch has {reference.mean():.3g} and {reference.std():.3g}"
            )
    for pair, other in (("two draws in one graph", second), ("two runs", next_run)):
        if not _independent(np.digitize(first, edges), np.digitize(other, edges)):
            relation = "identical" if np.array_equal(first, other) else "not independent"
            return f"{pair} are {relation}"
    return None


def _bin_edges(law: Law, reference: np.ndarray) -> np.ndarray:
    """Return the borders of bins that all hold enough draws for a chi-square test."""
    if not law.has_few_values:
        return np.quantile(reference, np.arange(1, _BINS) / _BINS)
    values, counts = np.unique(reference, return_counts=True)
    common = values[counts > reference.size / _RARE_ONE_IN]
    return (common[1:] + common[:-1]) / 2


def _same_distribution(law: Law, reference: np.ndarray, draw: np.ndarray, edges: np.ndarray) -> bool:
    """Say whether a draw follows torch's. Of few values it does if a value's bin does not tell its side."""
    if law.has_few_values:
        sides = np.repeat([0, 1], [reference.size, draw.size])
        return _independent(sides, np.digitize(np.concatenate([reference, draw]), edges))
    draws = min(reference.size, draw.size)
    return gap_test(reference, draw, draws=draws, rate=OPERATOR_FALSE_ALARM_RATE).passed


def _independent(left: np.ndarray, right: np.ndarray) -> bool:
    return chance_if_independent(left, right) >= OPERATOR_FALSE_ALARM_RATE


def chance_if_independent(left: np.ndarray, right: np.ndarray) -> float:
    """Return the p-value of Pearson's chi-square test on pairs of labels, which are small whole numbers."""
    counts = _counts_of_pairs(left, right)
    freedom = (counts.shape[0] - 1) * (counts.shape[1] - 1)
    if not freedom:
        return 1.0
    expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()
    surprises = np.abs(counts - expected)
    if freedom == 1:
        surprises = np.maximum(surprises - 0.5, 0)  # Yates's correction
    return _chi_square_tail(float((surprises**2 / expected).sum()), freedom)


def _counts_of_pairs(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return how often each left label meets each right one. Labels that never occur are left out."""
    height = int(left.max()) + 1
    width = int(right.max()) + 1
    counts = np.bincount(left * width + right, minlength=height * width).reshape(height, width)
    return counts[counts.any(axis=1)][:, counts.any(axis=0)]


def _chi_square_tail(statistic: float, freedom: int) -> float:
    """Return the chance of a statistic so large. For whole degrees of freedom, that is a finite series."""
    half = statistic / 2
    if not half:
        return 1.0
    is_odd = freedom % 2 == 1
    powers = np.arange(0.5 if is_odd else 0.0, freedom / 2)
    tail = sum(math.exp(power * math.log(half) - half - math.lgamma(power + 1)) for power in powers)
    if is_odd:
        tail += math.erfc(math.sqrt(half))
    return tail
