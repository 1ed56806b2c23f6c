"""Samples that are read as they are needed, the same ones in every pass."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from graphcheck.errors import InputError
from graphcheck.loading import guard, trees
from graphcheck.loading.subject import Sample, Subject
from graphcheck.results import Gap

# An export must know which axes vary, so it reads ahead. Lengths that vary at all do so within a few
# dozen samples; the bytes keep that from costing more memory than a small model does.
AHEAD_SAMPLES = 64
AHEAD_BYTES = 32 << 20

Item = Sample | Gap


@dataclass(frozen=True)
class Source:
    """Where samples come from."""

    origin: str  # for messages
    start: Callable[[], Iterator[Item] | None]  # begins a pass; None where a source can be read only once
    total: int | None = None
    ragged: bool = False  # its last batch may be smaller than the others


def attach(subject: Subject, source: Source, limit: int | None, *, exporting: bool) -> None:
    """Read the first sample into the subject, and leave it the means to read the others."""
    stream = _Stream(source, limit)
    subject.samples, subject.gaps = [stream.first], stream.gaps
    subject.total = source.total if source.total is None or limit is None else min(source.total, limit)
    if 1 in (subject.total, limit):
        subject.total = 1
        return
    subject.more = stream.rest
    if exporting:
        subject.unlike = _unlike(subject, stream.ahead(), ragged=source.ragged)


class _Stream:
    def __init__(self, source: Source, limit: int | None) -> None:
        self._source, self._limit, self._seed = source, limit, guard.Randomness()
        self._waiting: collections.deque[Item] = collections.deque()
        self._longest = 0  # the most items that a pass has given
        self._open: Iterator[Item] | None = self._pass()
        self.gaps: list[Gap] = []
        for item in self._open:
            if isinstance(item, Sample):
                self.first = item
                return
            self.gaps.append(item)
        if not self.gaps:
            raise InputError(f"{source.origin} gave no sample.", "give at least one.")
        raise InputError(
            f"No sample of {source.origin} can be read. {self.gaps[0].what}: {self.gaps[0].why}",
            "mend the inputs, or the code that reads them.",
        )

    def ahead(self) -> Iterator[Sample]:
        """Yield some of the next samples, which the first call of `rest` still gets."""
        size = 0
        for item in itertools.islice(self._open or (), AHEAD_SAMPLES):
            self._waiting.append(item)
            if isinstance(item, Sample):
                yield item
                size += sum(tensor.numel() * tensor.element_size() for tensor in trees.tensors(item))
                if size > AHEAD_BYTES:
                    return

    def rest(self) -> Iterator[Item]:
        """Go on with the pass that gave the first sample; after that, begin anew."""
        begun, self._open = self._open, None
        if begun is not None:
            while self._waiting:
                yield self._waiting.popleft()
            yield from begun
            return
        count, known = 0, self._longest
        for count, item in enumerate(self._pass(), 1):
            if count > len(self.gaps) + 1:
                yield item
        if count < known:
            why = "they can be read only once; give a DataLoader, a list, or a function that starts them anew"
            yield Gap(f"the later samples of {self._source.origin}", why)

    def _pass(self) -> Iterator[Item]:
        """The source draws from generators of its own, whatever is drawn between two samples."""
        randomness, count, samples = self._seed.copy(), 0, 0
        with randomness.resumed():
            items = self._source.start()
        while items is not None and samples != self._limit:
            with randomness.resumed():
                item = next(items, None)
            if item is None:
                return
            count, samples = count + 1, samples + isinstance(item, Sample)
            self._longest = max(self._longest, count)
            yield item


def _unlike(subject: Subject, later: Iterator[Sample], *, ragged: bool) -> list[Sample]:
    def shapes(sample: Sample) -> tuple[torch.Size, ...]:
        return tuple(tensor.shape for tensor in trees.tensors(sample))

    first = subject.samples[0]
    found = {shapes(first): first}
    for sample in later:
        found.setdefault(shapes(sample), sample)
    batch = next((len(tensor) for tensor in trees.tensors(first) if tensor.ndim), 0)
    if ragged and batch > 1:
        short = trees.map_tensors(lambda t: t[:-1] if t.ndim and len(t) == batch else t, first)
        found.setdefault(shapes(short), short)
    return list(found.values())[1:]
