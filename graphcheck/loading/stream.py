"""Samples that are read as they are needed, the same ones in every pass."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterator

import torch

from graphcheck.errors import InputError, RunError
from graphcheck.loading import failures, guard, samples, trees
from graphcheck.loading.subject import Sample, Subject
from graphcheck.results import Gap

# An export must know which axes vary, so it reads ahead. Lengths that vary at all do so within a few
# dozen samples; the bytes keep that from costing more memory than a small model does.
AHEAD_SAMPLES = 64
AHEAD_BYTES = 32 << 20

Item = Sample | Gap


@dataclasses.dataclass(frozen=True)
class ItemSource:
    """Where samples come from."""

    origin: str  # for messages
    start: Callable[[], Iterator[Item] | None]  # begins a pass; None where a source can be read only once
    total: int | None = None


def attempt(name: str, read: Callable[[], Sample]) -> Item:
    """Return an item's sample, or the gap that it leaves."""
    try:
        return read()
    except RunError:  # no fault of this item's
        raise
    except Exception as error:
        return Gap(name, failures.reason(error))


def attach(subject: Subject, source: ItemSource, limit: int | None, *, exporting: bool) -> None:
    """Read the first sample into the subject, and leave it the means to read the others."""
    stream = _Stream(source, limit)
    subject.samples, subject.gaps = [stream.first], stream.gaps
    subject.total = source.total if source.total is None or limit is None else min(source.total, limit)
    if limit == 1 or source.total == len(stream.gaps) + 1:
        subject.total = 1
    elif exporting:
        subject.unlike = _unlike(stream.first, stream.ahead())
        exported = dataclasses.replace(subject)

        def more() -> Iterator[Item]:
            fixed = not any(map(subject.export_options.get, ("dynamic_shapes", "dynamic_axes")))
            return _for_export(exported, stream.rest()) if fixed else stream.rest()

        subject.more = more
    else:
        subject.more = stream.rest


class _Stream:
    def __init__(self, source: ItemSource, limit: int | None) -> None:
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
        randomness, count, good = self._seed.copy(), 0, 0
        with randomness.resumed():
            items = self._source.start()
        while items is not None and good != self._limit:
            with randomness.resumed():
                item = next(items, None)
            if item is None:
                return
            count, good = count + 1, good + isinstance(item, Sample)
            self._longest = max(self._longest, count)
            if isinstance(item, Sample):  # a source may write the next one into the same memory
                name = item.name or f"item {count - 1}" * (good < count)  # its number skips the gaps
                item = dataclasses.replace(trees.copy_sample(item), name=name)
            yield item


def _unlike(first: Sample, later: Iterator[Sample]) -> list[Sample]:
    found: dict[tuple[torch.Size, ...], Sample] = {}
    for sample in itertools.chain([first], later):
        found.setdefault(tuple(tensor.shape for tensor in trees.tensors(sample)), sample)
    return list(found.values())[1:]


def _for_export(subject: Subject, items: Iterator[Item]) -> Iterator[Item]:
    """Hold later samples to the sizes that the export took for fixed, having seen no others."""
    seen = [_sizes(subject, sample) for sample in (*subject.samples, *subject.unlike)]
    fixed = {axis: size for axis, size in seen[0].items() if all(s.get(axis, size) == size for s in seen)}
    index = 0
    for item in items:
        if isinstance(item, Gap):
            yield item
            continue
        index += 1
        sizes = _sizes(subject, item)
        other = [axis for axis, size in fixed.items() if sizes.get(axis, size) != size]
        if not other:
            yield item
        elif all(axis[1] == 0 and 0 < sizes[axis] < fixed[axis] for axis in other):
            samples.note(
                subject, "A short batch was filled with its own rows, to the size that was exported."
            )
            yield _filled(subject, item, {path: fixed[path, 0] for path, _ in other})
        else:
            path, axis = other[0]
            yield Gap(
                item.name or f"sample {index}",
                f"axis {axis} of {path} has size {sizes[path, axis]}, but was exported as the first "
                f"samples have it, {fixed[path, axis]}; name the dynamic axes in EXPORT_OPTIONS",
            )


def _sizes(subject: Subject, sample: Sample) -> dict[tuple[str, int], int]:
    named = (
        (path, leaf) for path, leaf in trees.named_inputs(subject, sample) if isinstance(leaf, torch.Tensor)
    )
    return {(path, axis): size for path, leaf in named for axis, size in enumerate(leaf.shape)}


def _filled(subject: Subject, sample: Sample, rows: dict[str, int]) -> Sample:
    def fill(path: str, leaf: torch.Tensor) -> torch.Tensor:
        return leaf[torch.arange(rows[path]) % len(leaf)] if path in rows else leaf

    return dataclasses.replace(trees.map_inputs(fill, subject, sample), name=sample.name)
