"""Where the elements of a deferred tensor come from. A source is flat, as a storage is, and never changes."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch


class ElementSource(Protocol):
    @property
    def size(self) -> int:
        """How many elements it has."""

    def read(self, start: int, stop: int) -> torch.Tensor:
        """Return a run of elements, in any float type. Do not write to it."""


class Pieces:
    """Flat tensors, one after another. The experts of a mixture are such pieces of a checkpoint."""

    def __init__(self, pieces: Sequence[torch.Tensor]) -> None:
        self._pieces = pieces
        self._starts = [0, *itertools.accumulate(map(len, pieces))]
        self.size = self._starts[-1]

    def read(self, start: int, stop: int) -> torch.Tensor:
        parts = list(self.parts(start, stop))
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def parts(self, start: int, stop: int) -> Iterator[torch.Tensor]:
        """Yield a run of elements as views of the pieces."""
        number = bisect.bisect_right(self._starts, start) - 1
        while self._starts[number] < stop:
            offset = self._starts[number]
            yield self._pieces[number][max(start - offset, 0) : stop - offset]
            number += 1


@dataclass(frozen=True)
class ComputedRows:
    """A matrix whose rows a function works out."""

    compute: Callable[[slice], torch.Tensor]
    count: int
    width: int

    @property
    def size(self) -> int:
        return self.count * self.width

    def read(self, start: int, stop: int) -> torch.Tensor:
        first, skipped = divmod(start, self.width)
        end = -(-stop // self.width)
        return self.compute(slice(first, end)).reshape(-1)[skipped : skipped + stop - start]
