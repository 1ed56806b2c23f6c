"""Makes samples of a data set's items, which may hold labels that the model does not take."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.data import default_collate

from graphcheck.errors import InputError, first_line
from graphcheck.loading import guard, samples, trees
from graphcheck.loading.subject import Sample, Subject

_LABEL = re.compile(r"(labels?|targets?|class(es)?)(_ids?)?", re.IGNORECASE)
_LENGTHS = re.compile("len|size", re.IGNORECASE)  # inputs that are one integer a row, as class labels are


@dataclass(frozen=True)
class _Reading:
    """One way to call the model with an item."""

    make: Callable[[Any], Sample]
    did: tuple[str, ...] = ()  # what it does to the item, in words

    def after(self, change: Callable[[Any], Any], *did: str) -> _Reading:
        return _Reading(lambda item: self.make(change(item)), (*did, *self.did))


class Reader:
    """Settles once, for each form of item, what of it goes where. The subject's own sample is the pattern."""

    def __init__(
        self,
        subject: Subject,
        origin: str,
        *,
        labelled: bool = False,
        single: bool = False,
        cast: bool = True,
    ) -> None:
        """Items are `labelled` if they were made for training, and `single` if they are no batches yet.

        With `cast`, they are moved to the model's device and out of float64.
        """
        self._subject, self._origin, self._labelled, self._single = subject, origin, labelled, single
        self._cast = cast
        self._declared = {p.name: p for p in trees.parameters(subject.module)}
        self._chosen: dict[Any, _Reading] = {}

    def __call__(self, item: Any) -> Sample:
        if item is None:
            raise InputError(f"{self._origin} gave None.", "give a tensor, a tuple or a dict.")
        form = _form(item)
        if form not in self._chosen:
            self._chosen[form] = self._choose(item)
        return self._sample(self._chosen[form], item, self._subject)

    def _sample(self, reading: _Reading, item: Any, subject: Subject) -> Sample:
        sample = samples.with_tensors(reading.make(item))
        return samples.conformed(subject, sample, self._origin) if self._cast else sample

    def _choose(self, item: Any) -> _Reading:
        readings = [reading for reading in self._readings(item) if self._binds(reading.make(item))]
        if not readings:
            raise InputError(
                f"{self._origin} gave {_described(item)}, but the model takes {', '.join(self._names())}.",
                "give a tuple of its arguments, or a dict with their names.",
            )
        readings = [each for reading in readings for each in self._batched(reading, item)]
        chosen, failure = readings[0], None
        if len(readings) > 1 and not self._is_plain(chosen, item):
            chosen, failure = self._first_that_runs(readings, item)
        if chosen.did:
            why = f" The model fails otherwise: {failure}" if failure else ""
            samples.note(self._subject, f"In each item of {self._origin}, {', and '.join(chosen.did)}.{why}")
        return chosen

    def _readings(self, item: Any) -> Iterator[_Reading]:
        """The likeliest comes first."""
        if isinstance(item, Mapping):
            yield from self._by_name(item)
        elif isinstance(item, tuple | list):
            yield from self._by_position(item)
        yield _Reading(lambda whole: Sample((whole,)))

    def _by_name(self, item: Mapping[Any, Any]) -> Iterator[_Reading]:
        def only(keys: list[Any]) -> tuple[str, ...]:
            left = [repr(key) for key in item if key not in keys]
            return (f"{', '.join(left)} {'was' if len(left) == 1 else 'were'} left out",) if left else ()

        def named(keys: list[Any]) -> _Reading:
            return _Reading(lambda each: Sample((), {key: each[key] for key in keys}), only(keys))

        data = [key for key in item if not _LABEL.fullmatch(str(key)) and not _is_text(item[key])]
        declared = [key for key in item if key in self._names()]
        sets = [[key for key in item if key in declared or key in data], declared]
        bare = [[key for key in keys if not _LABEL.fullmatch(str(key))] for keys in sets]
        ordered = (*bare, *sets) if self._labelled else (*sets, *bare)
        yield from (named(list(keys)) for keys in dict.fromkeys(map(tuple, ordered)) if keys or not item)
        if len(data) == 1 and not declared:
            did = (f"{data[0]!r} was taken for the input", *only(data))
            yield _Reading(lambda each: Sample((each[data[0]],)), did)

    def _by_position(self, item: tuple[Any, ...] | list[Any]) -> Iterator[_Reading]:
        def left_out(count: int) -> tuple[str, ...]:
            left = len(item) - count
            return (f"the last {'part was' if left == 1 else f'{left} parts were'} left out",) if left else ()

        def first(count: int) -> _Reading:
            return _Reading(lambda each: Sample(tuple(each[:count])), left_out(count))

        counts = list(range(len(item), 0, -1)) or [0]
        counts.sort(key=lambda count: count > 1 and self._takes_label_for_option(item[:count]))
        if item and isinstance(item[0], Mapping) and item[0].keys() & set(self._names()):
            yield from (
                reading.after(lambda each: each[0], *left_out(1)) for reading in self._by_name(item[0])
            )
        yield from map(first, counts)

    def _takes_label_for_option(self, parts: Any) -> bool:
        """A model may run with the labels for its optional mask or switch, and compute something else."""
        declared, last = list(self._declared.values())[len(parts) - 1 :][:1], parts[-1]
        if not self._labelled or not declared or declared[0].default is declared[0].empty:
            return False
        integers = isinstance(last, int) or (
            isinstance(last, torch.Tensor) and last.ndim <= 1 and not last.is_floating_point()
        )
        return declared[0].default is not None or (integers and not _LENGTHS.search(declared[0].name))

    def _batched(self, reading: _Reading, item: Any) -> list[_Reading]:
        """Return the reading as it is or with a batch axis; both, if only a run of the model can tell."""
        stacked = _Reading(
            lambda each: _with_batch_axis(reading.make(each)), (*reading.did, "a batch axis was added")
        )
        own = _ranks(self._subject.samples[0]) if self._subject.samples else []
        ranks = _ranks(samples.with_tensors(reading.make(item)))
        if own and ranks and max(own) - max(ranks) in (0, 1):
            return [reading if max(own) == max(ranks) else stacked]
        return [stacked, reading] if self._single else [reading]

    def _is_plain(self, reading: _Reading, item: Any) -> bool:
        """An item that is just the model's arguments needs no trial."""
        needed = sum(p.default is p.empty for p in self._declared.values())
        return not reading.did and (isinstance(item, Mapping) or len(reading.make(item).args) <= needed)

    def _first_that_runs(self, readings: list[_Reading], item: Any) -> tuple[_Reading, str | None]:
        """Also return how the first failed. If all do, the check itself will report that."""
        module, failure = self._subject.module, None
        for reading in () if module is None or guard.is_lazy(module) else readings:
            try:
                sample = trees.copy_sample(self._sample(reading, item, replace(self._subject, notices=[])))
                with guard.preserved(module, 0):
                    module(*sample.args, **sample.kwargs)
            except Exception as error:
                failure = failure or first_line(error, 160)
            else:
                return reading, failure
        return readings[0], None

    def _names(self) -> list[str]:
        return list(self._subject.samples[0].kwargs if self._subject.module is None else self._declared)

    def _binds(self, sample: Sample) -> bool:
        if self._subject.module is not None:
            return not self._declared or samples.binds(self._subject.module, sample)
        return len(sample.args) == len(self._names()) or sample.kwargs.keys() == set(self._names())


def _form(item: Any) -> Any:
    if isinstance(item, Mapping):
        return tuple(item)
    return len(item) if isinstance(item, tuple | list) else None


def _described(item: Any) -> str:
    if isinstance(item, Mapping):
        return f"a dict of {', '.join(map(str, item))}"
    return f"{len(item)} parts" if isinstance(item, tuple | list) else f"one {type(item).__name__}"


def _is_text(value: Any) -> bool:
    """A loader gathers file names and captions in lists."""
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(part, str) for part in value)


def _ranks(sample: Sample) -> list[int]:
    return [tensor.ndim for tensor in trees.tensors(sample)]


def _with_batch_axis(sample: Sample) -> Sample:
    """Do what a DataLoader with batches of one does."""

    def collated(leaf: Any) -> Any:
        return (
            default_collate([leaf]) if type(leaf) in (int, float) or isinstance(leaf, torch.Tensor) else leaf
        )

    return trees.map_leaves(collated, samples.with_tensors(sample))
