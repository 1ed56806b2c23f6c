"""Finds the reference's own numbers behind a rounded weight, by value, since no name survives an export.

A stored matrix may hold several of the reference's, as it does query, key and value, or a piece of one, and
their rows may be interleaved. So it is found run by run. Its largest row that has no original yet is looked
up among all rows of the reference, and the run reaches as far to both sides as the neighbours agree too.

The invariant: each original is within a step of the grid of its copy, unless the copy is known to be wrong.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from graphcheck.align.match.few_bits.measuring import RELATED
from graphcheck.reference.model import Reference
from graphcheck.repair import surgery

_SKETCH_COLUMNS = 64  # strangers then correlate by 0.125 or so, and one row in two precisions by over 0.9
_LIKELIEST_ROWS = 8  # by their sketches, which are then compared in full
_MOST_RUNS = 512  # query, key and value of each head may alternate, and no layer has so many heads
_STORED_SCALES = 2.0**-7  # their own rounding, in bf16 at worst
_SIGMAS = 6  # of a gain that is measured through rounding noise


class Copy(NamedTuple):
    """A rounded weight, with a row for each channel of its result, or for each entry of its table."""

    values: np.ndarray
    bits: int
    block: int  # the columns that share a scale; 0 where the whole has one

    @property
    def steps(self) -> np.ndarray:
        """The root mean square step of each row, on a symmetric grid, which is the coarsest."""
        sizes = np.abs(self.values)
        if self.block:
            peaks = np.maximum.reduceat(sizes, np.arange(0, sizes.shape[1], self.block), axis=1)
        else:
            peaks = np.full((len(sizes), 1), sizes.max())
        return np.sqrt(np.square(peaks).mean(axis=1)) / (2 ** (self.bits - 1) - 1)


class _Weight(NamedTuple):
    """One of the reference's, seen as rows."""

    module: str | None
    rows: np.ndarray


class _Run(NamedTuple):
    """Rows of a copy that follow each other in one weight too."""

    start: int  # in the copy
    weight: _Weight  # only those rows


@dataclass(frozen=True)
class Original:
    """The reference's rows for a copy. They are not copied until they are read."""

    runs: Sequence[_Run]  # in the copy's order

    @property
    def modules(self) -> list[str]:
        """Their owners, where the reference names them."""
        return list(dict.fromkeys(run.weight.module for run in self.runs if run.weight.module is not None))

    def read(self) -> np.ndarray:
        """Return them as one matrix, which must not be changed."""
        pieces = [run.weight.rows for run in self.runs]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


class _Index:
    """All rows of one length."""

    def __init__(self, weights: Sequence[_Weight]) -> None:
        self._weights = weights
        self._starts = np.cumsum([0, *(len(weight.rows) for weight in weights)])
        sketches = np.concatenate([weight.rows[:, :_SKETCH_COLUMNS] for weight in weights])
        self._directions = sketches / np.maximum(_lengths(sketches), np.finfo(np.float32).tiny)[:, None]

    def likeliest(self, row: np.ndarray) -> Iterator[tuple[_Weight, int]]:
        """Yield the rows that point most nearly where this one does, each as a weight and a position."""
        cosines = self._directions @ row[:_SKETCH_COLUMNS]
        count = min(_LIKELIEST_ROWS, len(cosines))
        best = np.argpartition(-cosines, count - 1)[:count]
        for position in best[np.argsort(-cosines[best])]:
            number = int(np.searchsorted(self._starts, position, side="right")) - 1
            yield self._weights[number], int(position - self._starts[number])


class Originals:
    """The float weights of a reference."""

    def __init__(self, reference: Reference) -> None:
        self._weights = list(_weights_of(reference))
        self._index_for = functools.cache(self._index)

    def _index(self, width: int) -> _Index | None:
        weights = [weight for weight in self._weights if weight.rows.shape[1] == width]
        return _Index(weights) if weights else None

    def find(self, copy: Copy, *, is_wrong: bool = False) -> Original | None:
        """Return the original of a copy; None if the reference lacks some of it, as after a folded norm.

        Of a copy that `is_wrong`, as by a wrong scale, only the direction has to be the original's.
        """
        index = self._index_for(copy.values.shape[1])
        if index is None:
            return None
        sizes = _lengths(copy.values[:, :_SKETCH_COLUMNS])
        noise_floor = _STORED_SCALES * float(np.sqrt(np.square(copy.values).mean()))
        tolerances = (copy.steps + noise_floor) * math.sqrt(copy.values.shape[1])
        is_open = np.ones(len(sizes), bool)
        runs: list[_Run] = []
        while is_open.any() and len(runs) < _MOST_RUNS:
            anchor = int(np.where(is_open, sizes, -1).argmax())
            found = []
            for weight, position in index.likeliest(copy.values[anchor]):
                found.append(
                    _run_around(copy.values, anchor, weight, position, tolerances, is_open, is_wrong)
                )
            run = max(found, key=lambda run: len(run.weight.rows))
            if not len(run.weight.rows):
                return None
            is_open[run.start : run.start + len(run.weight.rows)] = False
            runs.append(run)

        if is_open.any() or not (is_wrong or all(_has_no_gain(copy.values, run) for run in runs)):
            return None
        return Original(sorted(runs, key=lambda run: run.start))


def _run_around(
    values: np.ndarray,
    anchor: int,
    weight: _Weight,
    position: int,
    tolerances: np.ndarray,
    is_open: np.ndarray,
    is_wrong: bool,
) -> _Run:
    """Return the open rows, if any, that agree with a weight's when the `anchor` is its row at `position`."""
    offset = position - anchor

    def agree(start: int, stop: int) -> np.ndarray:
        ours = weight.rows[start + offset : stop + offset]
        theirs = values[start:stop]
        if is_wrong and np.vdot(ours, theirs) > RELATED * np.linalg.norm(ours) * np.linalg.norm(theirs):
            return is_open[start:stop]
        return is_open[start:stop] & (_lengths(theirs - ours) <= tolerances[start:stop])

    start = stop = anchor
    if agree(anchor, anchor + 1).all():
        first = max(0, -offset)
        last = min(len(values), len(weight.rows) - offset)
        breaks = first + np.flatnonzero(~agree(first, last))
        if anchor not in breaks:
            start = int(breaks[breaks < anchor].max(initial=first - 1)) + 1
            stop = int(breaks[breaks > anchor].min(initial=last))
    return _Run(start, weight._replace(rows=weight.rows[start + offset : stop + offset]))


def _has_no_gain(values: np.ndarray, run: _Run) -> bool:
    """Say whether a run is no multiple of its original. A coarse grid would hide a folded scale."""
    ours = np.ascontiguousarray(run.weight.rows).ravel()
    errors = values[run.start : run.start + len(run.weight.rows)].ravel() - ours
    squares = float(ours @ ours)
    if not squares:
        return True
    lost = float(errors @ errors) / squares
    gain = float(errors @ ours) / squares
    # Rounding shrinks a weight by up to the share of it that is lost, and a search for its scales by as much.
    return abs(gain) <= 2 * (lost - gain**2) + _SIGMAS * math.sqrt(lost / ours.size) + _STORED_SCALES


def _lengths(rows: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->i", rows, rows))


def _weights_of(reference: Reference) -> Iterator[_Weight]:
    """Yield each float tensor as rows, and each matrix as columns too."""
    for module, array in _tensors_of(reference):
        if not (array.ndim and array.size):
            continue
        yield _Weight(module, array.reshape(len(array), -1) if array.ndim > 1 else array[None])
        if array.ndim == 2:
            yield _Weight(module, array.T)


def _tensors_of(reference: Reference) -> Iterator[tuple[str | None, np.ndarray]]:
    if reference.graph:
        for value in surgery.constants_of(surgery.load(reference.graph)):
            if value.const_value.dtype.is_floating_point():
                yield None, value.const_value.numpy().astype(np.float32, copy=False)
        return

    subject = reference.subject
    for named in (subject.module.named_parameters, subject.module.named_buffers):
        for name, tensor in named(prefix=subject.prefix):
            if tensor.is_floating_point() and not tensor.is_sparse:
                yield name.rpartition(".")[0], tensor.detach().float().cpu().numpy()
