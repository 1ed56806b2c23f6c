"""The running value of one metric on one output. There is a class for each way in which samples add up."""

from __future__ import annotations

import abc
import collections
import dataclasses
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from graphcheck.results import Scored
from graphcheck.tensors import agreement, boxes, heads, sequences
from graphcheck.tensors.agreement import Pair
from graphcheck.tensors.metrics import as_real

_WORST = 5  # samples that are named for each metric
_SHARE_OF_BEST = 0.5  # of an image's best score, from which its boxes count where none reaches the usual one
_LISTED_LAYOUTS = 2
_SHOWN_OF_QUERY = 40  # characters


class FromSample(NamedTuple):
    """The sample that some values come from."""

    number: int
    name: str
    query: str | None = None


class Text(NamedTuple):
    """What one side generated from one prompt."""

    tokens: list[int]  # with the one that ends it, if it ended
    decoded: str


class Obstacle(NamedTuple):
    """Why a metric may end with nothing measured, and what the user can do about it."""

    why: str
    remedy: str


_ALL_TIED = Obstacle(
    "the scores of all detections are level, so rounding chose which boxes each side kept",
    "check the raw head, or trained weights on pictures with something to detect",
)


@dataclass
class Mean:
    """A weighted mean of rows, with its worst samples. A sample's steps come in turn, and are its rows."""

    rising: bool
    rows: int = 0
    _total: float = 0.0
    _weight: float = 0.0
    _worst: list[Scored] = field(default_factory=list)
    _last: tuple[Scored, float, float] | None = None  # the latest sample, with its own total and weight
    _unlisted: tuple[float, int] = (math.inf, 0)  # the goodness of the worst that `_worst` lost, and how many

    def add_rows(self, source: FromSample, values: np.ndarray) -> None:
        """Enter rows that weigh the same."""
        if values.size:
            total = float(values.sum(dtype=np.float64))
            self.add(Scored(source.number, source.name, total / values.size), total, values.size, values.size)

    def add(self, scored: Scored, total: float, weight: float, rows: int = 1) -> None:
        """Enter some rows of a sample. Of all its entries, the worst gives the sample its texts."""
        self._total += total
        self._weight += weight
        self.rows += rows
        if self._last and (self._last[0].sample, self._last[0].name) == (scored.sample, scored.name):
            earlier, earlier_total, earlier_weight = self._last
            scored = min(earlier, scored, key=self._goodness)
            total += earlier_total
            weight += earlier_weight
        else:
            self._worst, self._unlisted = self._ranking()
        self._last = dataclasses.replace(scored, value=total / max(weight, 1)), total, weight

    @property
    def value(self) -> float:
        return self._total / max(self._weight, 1)

    @property
    def worst(self) -> list[Scored]:
        worst, _ = self._ranking()
        return worst

    @property
    def more_tied(self) -> int:
        """How many samples that are not among the `worst` are as bad as the last of them."""
        worst, (goodness, count) = self._ranking()
        return count if worst and goodness == self._goodness(worst[-1]) else 0

    def _ranking(self) -> tuple[list[Scored], tuple[float, int]]:
        """Return `_worst` and `_unlisted` as they are with the latest sample."""
        latest = [self._last[0]] if self._last else []
        ranked = sorted([*self._worst, *latest], key=self._goodness)
        least, count = self._unlisted
        for goodness in map(self._goodness, ranked[_WORST:]):
            if goodness < least:
                least, count = goodness, 1
            elif goodness == least:
                count += 1
        return ranked[:_WORST], (least, count)

    def _goodness(self, scored: Scored) -> float:
        if math.isnan(scored.value):
            return -math.inf
        return scored.value if self.rising else -scored.value


class Tally(abc.ABC):
    """What has been gathered for one metric on one output."""

    obstacle: Obstacle | None = None

    @abc.abstractmethod
    def add(self, source: FromSample, pair: Pair) -> None:
        """Enter the output of one sample, or of one step of it."""

    @abc.abstractmethod
    def mean(self) -> Mean:
        """Return the value so far. It has no rows while there was nothing to measure."""

    def worst_sample(self) -> int | None:
        """Return the number of the sample whose layers would best show what the metric loses."""
        return next((scored.sample for scored in self.mean().worst), None)

    def speaks_for(self, output: str) -> set[str]:
        """Return the outputs whose default budget a bound replaces, given the one that is measured."""
        return {output}

    def remarks(self) -> list[str]:
        """Return what a reader must know of how it was measured, each to follow "The metric X of Y"."""
        return []


class Rows(Tally):
    """Of a metric that gives each row of a batch a number."""

    def __init__(self, rows: Callable[[Pair], np.ndarray], *, rising: bool) -> None:
        self._rows = rows
        self._mean = Mean(rising)

    def add(self, source: FromSample, pair: Pair) -> None:
        self._mean.add_rows(source, self._rows(pair))

    def mean(self) -> Mean:
        return self._mean


class Detections(Tally):
    """Of boxes. Each image in which either side detects something is a row.

    A head with random weights detects nothing anywhere, and so would agree with any file. Until the reference
    detects something, each image is therefore also measured at a threshold under its own best score.
    """

    def __init__(self, *, by_overlap: bool) -> None:
        self._by_overlap = by_overlap
        self._usual = Mean(rising=True)
        self._faint: Mean | None = Mean(rising=True)
        self._layouts: dict[heads.Layout, None] = {}
        self._empty_images = 0
        self._unread_calls = 0

    def add(self, source: FromSample, pair: Pair) -> None:
        our_others = {name: sides[0] for name, sides in pair.beside.items()}
        their_others = {name: sides[1] for name, sides in pair.beside.items()}
        layout = heads.layout_of(pair.expected, our_others)
        if layout is None:  # as `iou` fits masks too, only the first sample was sure to hold boxes
            self._unread_calls += 1
            return
        if pair.expected.any():
            self._layouts[layout] = None
        ours, theirs = (
            layout.proposals(pair.expected, our_others),
            layout.proposals(pair.actual, their_others),
        )
        assert ours is not None
        if theirs is None or [image.scores.shape[1] for image in ours] != [i.scores.shape[1] for i in theirs]:
            self._faint = None
            self._usual.add_rows(source, np.zeros(max(len(ours), 1)))
            return

        for own, other in zip(ours, theirs, strict=True):
            best = boxes.best_score(own)
            usual = self._measured(own, other, layout, boxes.USUAL_SCORE)
            self._usual.add_rows(source, usual)
            self._empty_images += not usual.size
            if best >= boxes.USUAL_SCORE:
                self._faint = None
            elif self._faint is not None:
                faint = self._measured(own, other, layout, _SHARE_OF_BEST * best) if best else usual
                self._faint.add_rows(source, faint)
                if layout.class_column is not None and (faint < 1).any() and boxes.are_all_level(own, other):
                    self.obstacle = _ALL_TIED

    def _measured(
        self, ours: heads.Proposals, theirs: heads.Proposals, layout: heads.Layout, score: float
    ) -> np.ndarray:
        """Return the value of one image; none if neither side detects anything."""
        least = 0.0 if self._by_overlap else boxes.SAME_OBJECT
        overlaps = boxes.overlaps(ours, theirs, score=score, least=least, raw=layout.is_raw)
        if not overlaps.ours.size and not overlaps.theirs.size:
            return np.zeros(0)
        return np.array([overlaps.mean if self._by_overlap else overlaps.share_matched])

    def mean(self) -> Mean:
        if self._faint is None:
            return self._usual
        return Mean(rising=True) if self.obstacle else self._faint

    def speaks_for(self, output: str) -> set[str]:
        outputs = {name for layout in self._layouts for name in layout.other_outputs}
        if not any(layout.unread for layout in self._layouts):
            outputs.add(output)
        return outputs

    def remarks(self) -> list[str]:
        said = []
        for layout in list(self._layouts)[:_LISTED_LAYOUTS]:
            reading = f"reads each box as {layout}."
            if layout.is_raw and len(layout.score_columns) > 1:
                reading += " Only the values tell an objectness from a first class, so check that reading."
            if layout.unread:
                reading += " The output therefore keeps its budget."
            said.append(reading)
        if self._faint is not None and self.mean().rows:
            said.append(
                f"finds no score of {boxes.USUAL_SCORE} in the reference, as with random weights or empty "
                "pictures. It compares the boxes from half of each image's best score on."
            )
        elif self._empty_images:
            said.append(
                f"leaves out the images in which neither side detects anything: {self._empty_images}."
            )
        if self._unread_calls:
            said.append(f"leaves out the calls whose values make no boxes: {self._unread_calls}.")
        return said


class _Item(NamedTuple):
    """One scored thing, such as a passage."""

    source: FromSample
    ours: float
    theirs: float

    @property
    def error(self) -> float:
        return math.inf if math.isnan(self.theirs) else abs(self.ours - self.theirs)


class Orders(Tally):
    """Of ranks. Each list is a row: the pairs of one query, a batch, or the scores in one row of an output.

    Items that are alone in their list make one further list together. Each item's two scores are kept.
    """

    def __init__(self) -> None:
        self._by_query: dict[str, list[_Item]] = collections.defaultdict(list)
        self._alone: list[_Item] = []
        self._finished = Mean(rising=True)
        self._farthest: _Item | None = None

    def add(self, source: FromSample, pair: Pair) -> None:
        ours = as_real(pair.expected).astype(np.float64)
        theirs = as_real(pair.actual) if pair.actual.shape == ours.shape else np.full(ours.shape, np.nan)
        ours, theirs = (np.where(pair.counted, side, np.nan) for side in (ours, theirs))
        lists = agreement.lists_of_scores(ours), agreement.lists_of_scores(theirs)
        for own, other in zip(*lists, strict=True):
            if len(own) > 1:
                correlation = sequences.rank_correlation(own, other)
                self._finished.add_rows(source, np.array([] if correlation is None else [correlation]))
                continue
            item = _Item(source, float(own[0]), float(other[0]))
            items = self._alone if source.query is None else self._by_query[source.query]
            items.append(item)
            if self._farthest is None or item.error > self._farthest.error:
                self._farthest = item

    def _lone_items(self) -> list[_Item]:
        return [*self._alone, *(items[0] for items in self._by_query.values() if len(items) == 1)]

    def _open_lists(self) -> Iterable[tuple[str, list[_Item]]]:
        for query, items in self._by_query.items():
            shown = query if len(query) <= _SHOWN_OF_QUERY else f"{query[:_SHOWN_OF_QUERY]}..."
            yield f'"{shown}"', items
        yield "the samples that share no query", self._lone_items()

    def mean(self) -> Mean:
        mean = dataclasses.replace(self._finished)
        for name, items in self._open_lists():
            ours, theirs = np.array([item.ours for item in items]), np.array([item.theirs for item in items])
            correlation = sequences.rank_correlation(ours, theirs)
            if correlation is not None:
                farthest = max(items, key=lambda item: item.error)
                mean.add_rows(FromSample(farthest.source.number, name), np.array([correlation]))
        return mean

    def worst_sample(self) -> int | None:
        """Which list is worst shows only at the end, so this is the item whose score moved farthest."""
        if self._farthest is not None:
            return self._farthest.source.number
        return next((scored.sample for scored in self._finished.worst), None)

    def remarks(self) -> list[str]:
        lone = self._lone_items()
        if len(lone) == 1:
            return [f"leaves out {lone[0].source.name}, which has no other to be ranked with."]
        return [f"ranks the {len(lone)} samples that share no query as one list."] if lone else []


class Texts(Tally):
    """Of generated texts, each of which is a row. They come from runs of their own, and not from outputs."""

    def __init__(self, feeding: Iterable[str], *, by_words: bool) -> None:
        """`feeding` are the outputs that serve only to make the texts, as an encoder's does."""
        self._feeding = set(feeding)
        self._by_words = by_words
        self._mean = Mean(rising=not by_words)

    def add(self, source: FromSample, pair: Pair) -> None:
        """Enter nothing: these logits follow the reference's tokens."""

    def add_texts(self, source: FromSample, ours: Text, theirs: Text) -> None:
        """Enter what the two sides made of one prompt."""
        if self._by_words:
            words = ours.decoded.split()
            total, weight = float(sequences.edits(words, theirs.decoded.split())), len(words)
        else:
            longest = max(len(ours.tokens), len(theirs.tokens))
            total, weight = sequences.shared_start(ours.tokens, theirs.tokens) / longest, 1
        if total or weight:
            value = total / max(weight, 1)
            self._mean.add(
                Scored(source.number, source.name, value, ours.decoded, theirs.decoded), total, weight
            )

    def mean(self) -> Mean:
        return self._mean

    def speaks_for(self, output: str) -> set[str]:
        return {output, *self._feeding}
