"""Which of a dump's results an alignment leaves unexplained."""

from __future__ import annotations

import bisect
import math

from graphcheck.align.match.shadow import Shadow
from graphcheck.dumps.dump import Dump, Entry
from graphcheck.dumps.statistics import summarize
from graphcheck.precision import FP16, of_dtype
from graphcheck.tensors.metrics import is_exact

_SHAPE_LENGTH = 8  # so few integers are a shape
_NEAREST = 8  # the casts and copies of one tensor, which sort next to each other


def counted(dump: Dump) -> list[Entry]:
    """The results that could have a partner: shapes and lone constants that a graph computes have none."""
    results = [entry for entry in dump.results if entry.load]
    least = {True: _SHAPE_LENGTH, False: 1}
    return [e for e in results if math.prod(e.stored_shape) > least[is_exact(e.dtype)]] or results


def aligned(shadow: Shadow, dump: Dump) -> set[str]:
    """Name the results that have a partner, or that repeat one as a cast or a transposition does."""
    catalog, results = shadow.catalog, counted(dump)
    claimed = {item.name for index, item in enumerate(catalog.items) if catalog.claimed(index)}
    if all(entry.name in claimed for entry in results):
        return claimed
    known = sorted(_mark(summarize(catalog.read(row.partner))) for row in shadow.rows.values())
    return claimed | {entry.name for entry in results if entry.name not in claimed and _repeats(entry, known)}


def _mark(summary: dict[str, float]) -> tuple[float, float]:
    """Two numbers that no order of the elements, and no padding with zeros, changes."""
    return summary.get("norm", 0.0), max(summary.get("max", 0.0), -summary.get("min", 0.0))


def _repeats(entry: Entry, known: list[tuple[float, float]]) -> bool:
    mark, slack = _mark(summarize(entry.read())), max(of_dtype(entry.dtype).epsilon, FP16.epsilon)
    at = bisect.bisect(known, mark)
    return any(
        all(math.isclose(ours, theirs, rel_tol=slack) for ours, theirs in zip(mark, other, strict=True))
        for other in known[max(at - _NEAREST, 0) : at + _NEAREST]
    )
