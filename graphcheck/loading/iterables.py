"""Generators, DataLoaders and Datasets, as sources of samples."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sized
from types import GeneratorType
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from graphcheck.loading import failures, trees
from graphcheck.loading.stream import Item, ItemSource, attempt
from graphcheck.loading.subject import Sample
from graphcheck.results import Gap

# An iterator that raises every time would never end. No sound data set has so many bad items in a row.
_MOST_FAILURES = 100


def is_stream(inputs: Any) -> bool:
    """Tell an iterable of samples from a sample, and from a list of samples."""
    if isinstance(inputs, DataLoader | Dataset):
        return True
    if isinstance(inputs, torch.Tensor | np.ndarray | np.generic | str | bytes) or trees.split(inputs):
        return False
    return isinstance(inputs, Iterable) or _is_indexed(inputs)


def holds_single_items(inputs: Any) -> bool:
    """Say whether these items are what a DataLoader would make batches of."""
    return isinstance(inputs, Dataset) or _is_indexed(inputs)


def _is_indexed(inputs: Any) -> bool:
    return hasattr(inputs, "__getitem__") and isinstance(inputs, Sized) and not isinstance(inputs, Iterable)


def source(
    inputs: Any, again: Callable[[], Any] | None, read: Callable[[Any], Sample], origin: str
) -> ItemSource:
    """Return the items of `inputs`, each made a sample by `read`. `again` makes a used iterator anew."""
    passes = itertools.count()

    def at(index: int) -> Item:
        return attempt(f"item {index} of {origin}", lambda: read(inputs[index]))

    def start() -> Iterator[Item] | None:
        if _is_indexed(inputs):
            return map(at, range(len(inputs)))
        items = inputs
        used = isinstance(inputs, Iterator) and next(passes) > 0
        if used and (again is None or (items := again()) is inputs):
            return None
        with failures.blamed_on(origin):
            return _items(iter(items), read, origin)

    return ItemSource(origin, start, _length(inputs))


def _length(inputs: Any) -> int | None:
    counted = inputs.dataset if isinstance(inputs, DataLoader) else inputs
    samplers = (inputs.sampler, inputs.batch_sampler) if isinstance(inputs, DataLoader) else ()
    sized = all(isinstance(part, Sized) for part in (counted, *samplers) if part is not None)
    return len(inputs) if sized else None


def _items(iterator: Iterator[Any], read: Callable[[Any], Sample], origin: str) -> Iterator[Item]:
    failed = 0
    for index in itertools.count():
        name = f"item {index} of {origin}"
        try:
            item = attempt(name, functools.partial(read, next(iterator)))
        except StopIteration:
            return
        except Exception as error:
            # A loader goes on with its next batch; a generator that has raised is over.
            item = Gap(
                name + ", and any after it" * isinstance(iterator, GeneratorType), failures.reason(error)
            )
        yield item
        failed = failed + 1 if isinstance(item, Gap) else 0
        if failed == _MOST_FAILURES:
            yield Gap(f"the items of {origin} after {index}", f"{failed} in a row could not be read")
            return
