"""Pairs the tensors of two dumps: by name where names agree, and by value where they do not."""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from graphcheck.dumps import statistics
from graphcheck.dumps.diff import views
from graphcheck.dumps.diff.views import Distance, View
from graphcheck.dumps.dump import Dump, Entry

RELATED = 0.3  # two tensors further apart than this are not paired for their values
_SHORTLIST = 128  # each side of two places: bounds the work for one tensor, however many share its size
_TRIES = 4  # candidates kept for each tensor
_TINY = 8  # so few elements, and any two tensors may be close by chance
_CHANCE = 1e-2
_OVERRULED = 3  # two swapped outputs are a fault, not an accident of naming
_INCOMPARABLE = Distance(math.inf, math.inf)


@dataclass(frozen=True, eq=False)
class EntryPair:
    """Two tensors that stand for the same thing, and how far apart they are."""

    left: View
    right: View
    distance: Distance
    named: bool = False
    fits: bool = True  # False where only the names agree, and the shapes do not

    def entry(self, side: int) -> Entry:
        return (self.left, self.right)[side].entry


class DumpPairing:
    """The pairs of two dumps. A tensor that repeats a paired one, as a cast does, is an `echo`."""

    def __init__(self, left: Dump, right: Dump) -> None:
        self.dumps = (left, right)
        self.by_statistics = not all(entry.load for dump in self.dumps for entry in _activations(dump))
        self.position = {entry: i for dump in self.dumps for i, entry in enumerate(dump.entries)}
        # A tensor whose namesake was lost must not be paired with whatever else is near.
        gone = [{entry.name for entry in dump.unread} for dump in (right, left)]
        self.spared = {
            e for dump, names in zip(self.dumps, gone, strict=True) for e in dump.entries if e.name in names
        }
        self.partner: dict[Entry, EntryPair] = {}
        self.echoes: dict[Entry, EntryPair] = {}
        named = self._by_name()
        doubtful = [pair for pair in named if pair.entry(0).role == "result" and pair.distance.l2 > _CHANCE]
        for pair in set(named) - set(doubtful):
            self._keep(pair)
        self._by_value(doubtful)
        # Names can agree by accident, as when both dumps number their files. Then values overrule most.
        overruled = sum(pair.entry(0) in self.partner or pair.entry(1) in self.partner for pair in doubtful)
        if overruled < max(_OVERRULED, len(doubtful) / 2):
            for pair in doubtful:
                self._keep(pair)

    @property
    def pairs(self) -> list[EntryPair]:
        return list(dict.fromkeys(self.partner.values()))

    def is_aligned(self, entry: Entry) -> bool:
        return entry in self.partner or entry in self.echoes

    def pair(self, left: Entry, right: Entry, named: bool = False) -> EntryPair | None:
        """Measure two entries in the best way that their shapes allow; None if there is none."""
        options = [
            EntryPair(a, b, views.measure(a, b, self.by_statistics), named)
            for a, b in self._ways(left, right)
        ]
        # Of equal errors, the larger view has cropped less.
        return min(options, key=lambda pair: (pair.distance.l2, -pair.left.size), default=None)

    def _ways(self, left: Entry, right: Entry) -> Iterator[tuple[View, View]]:
        a, b = views.own_view(self.dumps[0], left), views.own_view(self.dumps[1], right)
        if a and b and a.size == b.size:
            yield a, b
        if a:
            yield from ((a, view) for view in views.views_as(self.dumps[1], right, a.shape))
        if b:
            yield from ((view, b) for view in views.views_as(self.dumps[0], left, b.shape))
        if not a and not b:
            a, b = views.padded_view(self.dumps[0], left), views.padded_view(self.dumps[1], right)
            if a.shape == b.shape:
                yield a, b

    def _by_name(self) -> list[EntryPair]:
        others = {entry.name: entry for entry in self.dumps[1].entries if entry.role != "scratch"}
        shared = [entry for entry in self.dumps[0].entries if entry.name in others]
        fewer = min(len(dump.results) for dump in self.dumps)
        if 2 * sum(entry.role == "result" for entry in shared) < fewer:  # each tool has its own `relu`
            shared = [entry for entry in shared if entry.role == "input"]
        return list(filter(None, (self._named(entry, others[entry.name]) for entry in shared)))

    def _named(self, left: Entry, right: Entry) -> EntryPair | None:
        if not self.by_statistics and not (left.load and right.load):
            return None
        a, b = (
            View(dump, entry, entry.stored_shape if entry.shape is None else entry.shape)
            for dump, entry in zip(self.dumps, (left, right), strict=True)
        )
        return self.pair(left, right, named=True) or EntryPair(a, b, _INCOMPARABLE, named=True, fits=False)

    def _keep(self, pair: EntryPair) -> None:
        for entry in (pair.entry(0), pair.entry(1)):
            self.echoes.pop(entry, None)
            if replaced := self.partner.get(entry):
                del self.partner[replaced.entry(0)], self.partner[replaced.entry(1)]
        self.partner[pair.entry(0)] = self.partner[pair.entry(1)] = pair

    def _by_value(self, doubtful: list[EntryPair]) -> None:
        """Take the closest candidates first, so that a look-alike finds its place taken."""
        entries = [[e for e in _activations(dump) if e not in self.spared] for dump in self.dumps]
        if any(all(entry in self.partner for entry in side) for side in entries):
            return
        rivals = {pair.entry(side): pair.distance.l2 for pair in doubtful for side in (0, 1)}
        places: list[tuple[int, int]] = []  # of the pairs so far, on both sides, in order
        for near, _, a, b in sorted(self._candidates(entries), key=lambda candidate: candidate[:2]):
            if any(near > rivals.get(view.entry, math.inf) / 10 for view in (a, b)):
                continue  # it takes much better evidence to overrule a name
            free = [view.entry for view in (a, b) if not self.is_aligned(view.entry)]
            taken = self.partner.get(a.entry) or self.partner.get(b.entry)
            if len(free) == 2:
                place = self.position[a.entry], self.position[b.entry]
                # Four numbers are loosely alike for many tensors, so there the order has to agree as well.
                if not (self.by_statistics and near > _CHANCE and _crosses(place, places)):
                    bisect.insort(places, place)
                    self._keep(EntryPair(a, b, views.measure(a, b, self.by_statistics)))
            elif free and taken and near <= 4 * taken.distance.error + _rounding(free[0]):
                echo = EntryPair(a, b, views.measure(a, b, self.by_statistics))
                if echo.distance.error <= 1.1 * taken.distance.error + _rounding(free[0]):
                    self.echoes[free[0]] = echo

    def _candidates(self, entries: list[list[Entry]]) -> Iterator[tuple[float, float, View, View]]:
        """Yield near pairs, with their estimated distance and, for ties, how far apart they ran."""
        shapes = [{entry.shape for entry in side if entry.shape is not None} for side in entries]
        buckets: dict[int, tuple[list[View], list[View]]] = defaultdict(lambda: ([], []))
        for side, dump in enumerate(self.dumps):
            lost = {entry.stored_shape for entry in entries[1 - side] if entry.shape is None}
            for entry in entries[side]:
                own = views.own_view(dump, entry) or (
                    entry.stored_shape in lost and views.padded_view(dump, entry)
                )
                others = [view for shape in shapes[1 - side] for view in views.views_as(dump, entry, shape)]
                for view in [own, *others] if own else others:
                    buckets[view.size][side].append(view)
        for size, (left, right) in buckets.items():
            if size and left and right:
                tables = _Table(left, self.by_statistics), _Table(right, self.by_statistics)
                for side in (0, 1):
                    for row, view in enumerate(tables[side].views):
                        if view.entry in self.partner:
                            continue
                        place = row / len(tables[side].views)
                        for near, other in tables[1 - side].nearest(tables[side].rows[row], place):
                            a, b = (view, other) if side == 0 else (other, view)
                            if near <= (RELATED if size > _TINY else _CHANCE):
                                yield near, abs(self._depth(0, a) - self._depth(1, b)), a, b

    def _depth(self, side: int, view: View) -> float:
        return self.position[view.entry] / len(self.dumps[side].entries)


class _Table:
    """The sketches of one side's views of one size."""

    def __init__(self, members: list[View], by_statistics: bool) -> None:
        self.views, self.by_statistics = members, by_statistics
        self.rows = np.stack([view.numbers if by_statistics else view.sketch for view in members])
        keys = self._key(self.rows)
        self.order = np.argsort(keys)
        self.keys = keys[self.order].tolist()

    def nearest(self, row: np.ndarray, place: float) -> list[tuple[float, View]]:
        """Search those that ran at about the same `place`, and those whose elements have a similar sum."""
        here, alike = int(place * len(self.views)), bisect.bisect(self.keys, float(self._key(row)))
        close = np.arange(max(here - _SHORTLIST, 0), min(here + _SHORTLIST, len(self.views)))
        if len(close) < len(self.views):
            close = np.union1d(close, self.order[max(alike - _SHORTLIST, 0) : alike + _SHORTLIST])
        rows = self.rows[close]
        if self.by_statistics:
            distances = np.nan_to_num(statistics.distance(row, rows), nan=RELATED)
        else:
            gaps = rows - row
            distances = np.sqrt(np.einsum("ij,ij->i", gaps, gaps) / max(float(row @ row), 1e-30))
            distances = np.where(row.any() | gaps.any(axis=1), distances, _CHANCE)  # zeros prove little
        best = np.lexsort((np.abs(close - here), distances))[:_TRIES]
        return [(float(distances[i]), self.views[close[i]]) for i in best]

    def _key(self, rows: np.ndarray) -> np.ndarray:
        return np.nan_to_num(rows[..., 1]) if self.by_statistics else rows.sum(axis=-1)


def _crosses(place: tuple[int, int], places: list[tuple[int, int]]) -> bool:
    at = bisect.bisect(places, place)
    theirs = [other for _, other in (*places[max(at - 1, 0) : at], place, *places[at : at + 1])]
    return theirs != sorted(theirs)


def _activations(dump: Dump) -> list[Entry]:
    """Where a dump marks no input, its first operand is one."""
    marked = [entry for entry in dump.entries if entry.role in ("result", "input")]
    first = [entry for entry in dump.entries[:1] if entry.role == "operand"]
    return first + marked


def _rounding(entry: Entry) -> float:
    return {"float16": 1e-3, "bfloat16": 8e-3}.get(entry.dtype_name, 1e-6)
