"""Lays out the chart of the error by step, which the page draws without a script."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from graphcheck.report import wording
from graphcheck.results import Output

_MOST_LABELS = 6  # of each axis, so that they fit a phone
_MARGIN = 12  # percent of the height, below the scale for zero and above it for what is not finite


class Point(NamedTuple):
    """A step's worst output. Places are in percent, from the top left."""

    output: Output
    x: float
    y: float
    limit: float | None


class Chart(NamedTuple):
    points: list[Point]
    rules: list[tuple[float, str]]  # the height and label of each
    labelled: list[Point]
    half_step: float


def chart(outputs: Sequence[Output]) -> Chart | None:
    """Return None unless the model ran for several steps."""
    by_step = defaultdict(list)
    for output in outputs:
        if output.step is not None:
            by_step[output.step].append(output)
    if len(by_step) < 2:
        return None
    worst = {step: wording.worst_output(by_step[step]) for step in sorted(by_step)}
    sizes = [size for output in worst.values() for size in (output.error, output.limit or 0.0)]
    powers = [math.log10(size) for size in sizes if 0 < size < math.inf] or [0.0]
    low, high = math.floor(min(powers)), math.floor(max(powers)) + 1

    def height(size: float) -> float:
        if not 0 < size < math.inf:
            return 100 if size == 0 else 0
        return round(_MARGIN + (100 - 2 * _MARGIN) * (high - math.log10(size)) / (high - low), 2)

    width = 100 / (max(worst) + 1)
    points = [
        Point(
            o, round((step + 0.5) * width, 3), height(o.error), None if o.limit is None else height(o.limit)
        )
        for step, o in worst.items()
    ]
    marked = range(low, high + 1, math.ceil((high - low + 1) / _MOST_LABELS))
    rules = [(100.0, "0"), *((height(10.0**power), f"1e{power:+03d}") for power in marked)]
    rules += [(0.0, "inf")] * (not all(map(math.isfinite, sizes)))
    return Chart(points, rules, points[:: math.ceil(len(points) / (2 * _MOST_LABELS))], width / 2)
