"""Finds the pair at which two dumps first part.

With no model to rerun, every error includes all that came before it. Rounding grows slowly from
layer to layer, and a fault is a jump: so a pair's limit is a multiple of the largest error so far.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np

from graphcheck.dumps.diff import slices, views
from graphcheck.dumps.diff.pairing import RELATED, DumpPairing, EntryPair
from graphcheck.dumps.diff.views import Distance
from graphcheck.dumps.dump import Dump, Entry
from graphcheck.options import Options
from graphcheck.precision import PrecisionPolicy
from graphcheck.tensors import metrics

_FLIPS = 0.1  # the share of indices that rounding may change, at a low precision
_RECOVERY = 10  # a later pair this much closer shows that two look-alikes were paired
CLOSE = 0.1  # so close a pair is seldom two different tensors
_REACH = 6  # how many unpaired tensors of one shape are tried as the partner of another


class Parting:
    """The limit of each pair, and the first pair that is over it."""

    def __init__(self, pairing: DumpPairing, policy: PrecisionPolicy, options: Options) -> None:
        self.pairing, self.policy, self.options = pairing, policy, options
        # The dump with the larger share of partners is the one in which a missing partner means something.
        self.results = [[e for e in dump.results if e not in pairing.spared] for dump in pairing.dumps]
        shares = [sum(map(pairing.is_aligned, side)) / max(len(side), 1) for side in self.results]
        self.side = int((shares[1], -len(self.results[1])) >= (shares[0], -len(self.results[0])))
        self._unpaired = [[entry for entry in side if not pairing.is_aligned(entry)] for side in self.results]
        self._slices: dict[Entry, bool] = {}
        self.pairs = sorted([*pairing.pairs, *self._guesses()], key=self._place)
        self.limits: dict[EntryPair, float] = {}
        self.first: EntryPair | None = None
        self.dismissed: list[EntryPair] = []
        self._judge()

    def is_slice(self, side: int, entry: Entry) -> bool:
        if entry not in self._slices:
            self._slices[entry] = slices.is_slice(self.pairing.dumps[side], entry)
        return self._slices[entry]

    def is_guessed(self, entry: Entry) -> bool:
        """Say whether an entry was compared with what ran in its place."""
        return any(entry in (pair.entry(0), pair.entry(1)) for pair in self.limits)

    def _place(self, pair: EntryPair) -> int:
        return self.pairing.position[pair.entry(self.side)]

    def _judge(self) -> None:
        level = 0.0
        for pair in self.pairs:
            limit = self._limit(pair, level)
            if pair.distance.error <= limit:
                if self.first is None and not _is_exact(pair):
                    level = max(level, pair.distance.error)
            elif self.first is None:
                if not pair.named and not self._is_only_difference(pair) and pair in self._look_alikes:
                    self.dismissed.append(pair)
                    continue
                self.first = pair
            self.limits[pair] = limit

    def _limit(self, pair: EntryPair, level: float) -> float:
        if self.options.rtol is not None or self.options.atol is not None:
            return self._fixed_limit(pair)
        if _is_exact(pair):
            return _FLIPS if self.policy.lossy else 0.0
        noise = self.policy.drift
        return min(max(noise.floor, noise.growth * level), noise.ceiling)

    def _fixed_limit(self, pair: EntryPair) -> float:
        """Express `|a - b| <= atol + rtol * |a|` on the scale of the pair's error."""
        if not math.isfinite(pair.distance.error):
            return self.options.rtol or 0.0
        if self.pairing.by_statistics:
            a, b = pair.left.numbers, pair.right.numbers
        else:
            a, b = map(metrics.as_real, views.read_both(pair.left, pair.right))
        with np.errstate(all="ignore"):
            used = np.abs(a - b) / ((self.options.atol or 0.0) + (self.options.rtol or 0.0) * np.abs(a))
        most = float(np.fmax.reduce(used, axis=None, initial=0))
        return pair.distance.error / most if most else max(self.options.rtol or 0.0, pair.distance.error)

    @functools.cached_property
    def _look_alikes(self) -> set[EntryPair]:
        """The pairs after which the dumps agree far better. A fault would have spread, so these are two
        different tensors, such as a product before and after its bias."""
        pairs = self.pairing.echoes | {pair.entry(self.side): pair for pair in self.pairs}
        parents = _parents(self.pairing.dumps[self.side])
        after: dict[Entry, Distance] = {}  # of the closest among the next pairs computed from an entry
        found = set()
        for entry in reversed(self.pairing.dumps[self.side].results):
            nearest, pair = after.get(entry), pairs.get(entry)
            if pair and nearest and not pair.named and self._recovers(pair, nearest):
                found.add(pair)
            if pair and not _is_exact(pair) and pair.distance.l2 <= (CLOSE if pair in found else RELATED):
                nearest = pair.distance
            for parent in parents[entry] if nearest else ():
                after[parent] = min(filter(None, (nearest, after.get(parent))), key=lambda d: d.l2)
        return found

    def _recovers(self, pair: EntryPair, later: Distance) -> bool:
        if later.l2 > min(pair.distance.l2, 1.0) / _RECOVERY:
            return False
        # A residual connection shrinks a fault's relative error, and keeps its absolute one.
        diluted = later.absolute > pair.distance.absolute / _RECOVERY
        return pair.distance.l2 > RELATED or not diluted

    def _is_only_difference(self, pair: EntryPair) -> bool:
        """Where all else corresponds, so do these two."""
        if any(dump.lost_results for dump in self.pairing.dumps) and not self.pairing.spared:
            return False
        if pair.entry(0) in self.pairing.partner:
            return not self._unpaired[self.side] and len(self._outliers) == 1
        return self._unpaired == [[pair.entry(0)], [pair.entry(1)]]

    @functools.cached_property
    def _outliers(self) -> list[EntryPair]:
        noise = self.policy.drift
        return [pair for pair in self._look_alikes if pair.distance.error > noise.floor]

    def _guesses(self) -> Iterator[EntryPair]:
        """A gross fault leaves no resemblance: offer each unpaired tensor what ran in its place."""
        pairing, side = self.pairing, self.side
        spare = list(filter(_is_layer, self._unpaired[1 - side]))
        places = [pairing.position[entry] for entry in spare]
        anchor, offered, in_a_row = -1, set(), 0
        for entry in self.results[side]:
            if known := pairing.partner.get(entry):
                if known.distance.l2 <= RELATED:
                    anchor, in_a_row = pairing.position[known.entry(1 - side)], 0
            elif entry not in pairing.echoes and in_a_row < _REACH and _is_layer(entry):
                in_a_row += 1
                start = bisect.bisect(places, anchor)
                others = (other for other in spare[start : start + 4 * _REACH] if other not in offered)
                pairs = (pairing.pair(*((other, entry) if side else (entry, other))) for other in others)
                options = list(itertools.islice(filter(self._is_plausible, filter(None, pairs)), _REACH))
                if options:
                    best = min(options, key=_unlikeliness)
                    offered.add(best.entry(1 - side))
                    yield best

    def _is_plausible(self, pair: EntryPair) -> bool:
        """A slice did not run in the place of a layer that computes."""
        return self.is_slice(0, pair.entry(0)) == self.is_slice(1, pair.entry(1))


def _is_layer(entry: Entry) -> bool:
    """Each tool computes shapes, masks and scalars in its own way, so these often lack a partner."""
    return not metrics.is_exact(entry.dtype) and math.prod(entry.stored_shape) > 1


def _unlikeliness(pair: EntryPair) -> tuple[bool, bool, float]:
    """Prefer the module that a fused op ends in, then what still resembles it; a tie goes to the earliest."""
    left, right = pair.entry(0).modules, pair.entry(1).modules
    return not left or left[-1:] != right[-1:], not set(left) & set(right), min(pair.distance.l2, 0.7)


def _parents(dump: Dump) -> dict[Entry, list[Entry]]:
    """Follow the dump's graph or recorded operands; without them, each op reads the one before."""
    by_name = {entry.name: entry for entry in dump.entries}
    repeated = set(dump.origins.values())
    found: dict[Entry, list[Entry]] = {}
    previous: list[Entry] = []
    for _, members in itertools.groupby(dump.entries, key=lambda entry: entry.node):
        group = list(members)
        results = [entry for entry in group if entry.role == "result"]
        read = [dump.origins.get(entry.name, "") for entry in group if entry.role == "operand"]
        for result in results:
            names = read if result.parents is None else result.parents
            found[result] = [by_name[name] for name in names if name in by_name]
            if result.parents is None:  # what no operand repeats was read by an op that the dump leaves out
                found[result] += [entry for entry in previous if entry.name not in repeated]
        previous = results or previous
    return found


def _is_exact(pair: EntryPair) -> bool:
    dtypes = (pair.entry(0).dtype, pair.entry(1).dtype)
    return all(metrics.is_exact(dtype) and dtype.name not in ("int8", "uint8") for dtype in dtypes)
