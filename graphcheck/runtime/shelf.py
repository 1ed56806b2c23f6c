"""Keeps the results of a job's runs on disk, within a budget.

The idea: what a graph has computed once, it can compute again. So when the budget is reached, the files that
are large and have long gone unread are deleted, and a tensor that is gone is made again when it is read. Its
reader cannot tell. A worker says how large its results are before it writes them, so room is made first.

The invariant: the folder holds no more than the budget, unless that is less than what cannot go. That is the
outputs of one run, what the runs in hand read and write, and whatever cannot be computed again.
"""

from __future__ import annotations

import contextlib
import mmap
import uuid
import weakref
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from graphcheck import disk
from graphcheck.errors import ProviderCrash
from graphcheck.runtime import tensor_files
from graphcheck.runtime.client import Session
from graphcheck.runtime.tensor_files import TensorFile

# Shares of the budget.
_LEAST_SHARE = 1 / 2  # for tensors, however large an export beside them is
_RECENT_SHARE = (
    1 / 8
)  # stays even if what cannot go takes all the rest, or each read would start from scratch
_MAPPED_SHARE = 1 / 8  # a file takes its space for as long as it is mapped, so further reads are copies
_KEPT_SHARE = 1 / 4  # for the tensors of findings

_shelves: weakref.WeakValueDictionary[Path, Shelf] = weakref.WeakValueDictionary()  # by their folders


@dataclass(eq=False)
class Parcel:
    """One file, with some results of one run. It comes and goes as a whole."""

    path: str
    size: int
    results: dict[str, Any]  # by name, as `Session.write` returned them
    is_repeatable: bool
    last_used: int = 0  # by the shelf's count of runs
    is_present: bool = True
    is_kept: bool = False  # it goes last
    is_discarded: bool = False
    checksum: int | None = None  # taken when it first goes
    has_changed: bool = False  # it came back with other values
    maps: weakref.WeakSet[mmap.mmap] = field(default_factory=weakref.WeakSet)


class Maker(Protocol):
    """A run that can be made again."""

    def restore(self) -> None:
        """Bring back those of its results that are gone."""


@dataclass(frozen=True, eq=False)
class Shelved:
    """A tensor that is on disk, or is computed again when it is read."""

    file: TensorFile
    parcel: Parcel
    shelf: Shelf
    maker: Maker

    @property
    def shape(self) -> tuple[int, ...]:
        return self.file.shape

    @property
    def dtype(self) -> np.dtype:
        return self.file.dtype

    def read(self) -> np.ndarray:
        """Return the values, which stay valid whatever becomes of the file."""
        if not self.parcel.is_present and not self.parcel.is_discarded:
            self.maker.restore()
        return self.shelf.read(self.parcel, self.file)


class Shelf:
    """The files of tensors in one scratch folder.

    Attributes:
        is_steady: No run that was made again has given other values. Once one has, new files all stay.
    """

    def __init__(self, scratch: Path) -> None:
        self.budget = disk.budget()
        self.is_steady = True
        self._scratch = scratch
        self.folder = scratch / "tensors"
        self._present: dict[Parcel, None] = {}  # a set with an order, so that each check deletes alike
        self._bytes = 0
        self._runs = 0
        self._outputs_in_use: Parcel | None = None
        self._outputs: weakref.WeakSet[Parcel] = weakref.WeakSet()
        self._mapped: weakref.WeakKeyDictionary[mmap.mmap, int] = weakref.WeakKeyDictionary()
        self._has_overflowed = False

    @classmethod
    def of(cls, scratch: Path) -> Shelf:
        """Return the one shelf of a folder, so that all graphs and providers of a job share the budget."""
        scratch = scratch.absolute()
        shelf = _shelves.get(scratch)
        if shelf is None:
            shelf = _shelves[scratch] = cls(scratch)
        return shelf

    # A run is `compute`, and then `store` or `restore`.

    def compute(
        self,
        session: Session,
        feeds: Mapping[str, Any],
        names: Iterable[str] | None = None,
        *,
        needed: Collection[Parcel] = (),
        wanted: Collection[Parcel] = (),
    ) -> dict[str, int]:
        """Run a session, and return the bytes of each result, which its worker still holds.

        Args:
            session: The graph.
            feeds: Arrays, and tensors that are present.
            names: The results to compute; by default all.
            needed: What must stay, besides the feeds.
            wanted: What counts as just used.
        """
        self._runs += 1
        for parcel in wanted:
            parcel.last_used = self._runs

        files = dict(feeds)
        staying = set(needed)
        array_bytes = 0
        for name, value in feeds.items():
            if isinstance(value, Shelved):
                files[name] = value.file
                staying.add(value.parcel)
                value.parcel.last_used = max(value.parcel.last_used, self._runs - 1)
            elif isinstance(value, np.ndarray):
                array_bytes += value.nbytes
        self._make_room(array_bytes, staying)
        return session.compute(files, self.folder, names)

    def store(
        self,
        session: Session,
        sizes: Mapping[str, int],
        *,
        apart: bool,
        repeatable: bool,
        needed: Collection[Parcel] = (),
    ) -> list[Parcel]:
        """Write what was just computed to one file or, `apart`, to one for each result; return the files."""
        self._make_room(sum(sizes.values()), needed)
        groups = [[name] for name in sizes] if apart else [list(sizes)]
        names_by_path = {str(self.folder / f"{uuid.uuid4().hex}.out"): names for names in groups}
        results = session.write(names_by_path)

        parcels = []
        for path, names in names_by_path.items():
            size = sum(sizes[name] for name in names)
            own = {name: results[name] for name in names}
            parcels.append(Parcel(path, size, own, is_repeatable=repeatable and self.is_steady))
            self._enter(parcels[-1])
        return parcels

    def restore(self, session: Session, parcels: Collection[Parcel], needed: Collection[Parcel] = ()) -> None:
        """Write what was just computed to its former files, and note whether it is the same."""
        self._make_room(sum(parcel.size for parcel in parcels), needed)
        results = session.write({parcel.path: list(parcel.results) for parcel in parcels})
        for parcel in parcels:
            if any(results[name] != before for name, before in parcel.results.items()):
                raise ProviderCrash(
                    "A part of the graph gave results of other shapes when it was run again.",
                    f"raise {disk.BUDGET_VARIABLE}, so that all tensors of one run can stay on disk.",
                )
            self._enter(parcel)
            checksum = _checksum(parcel.path)
            if checksum != parcel.checksum:
                parcel.checksum = checksum
                parcel.has_changed = True
                self.is_steady = False

    def tensors(self, parcels: Iterable[Parcel], maker: Maker) -> dict[str, Any]:
        """Return the results in some files: each a tensor, a sequence of them, or None."""
        tensors: dict[str, Any] = {}
        for parcel in parcels:
            for name, result in parcel.results.items():
                if isinstance(result, list):
                    tensors[name] = [Shelved(member, parcel, self, maker) for member in result]
                else:
                    tensors[name] = result and Shelved(result, parcel, self, maker)
        return tensors

    # What stays.

    def expect_outputs(self) -> None:
        """Let the outputs in use go, if need be, for those of another run of a whole graph."""
        self._outputs_in_use = None

    def hold_outputs(self, parcel: Parcel) -> None:
        """Note that a file has a whole graph's outputs. Of such files, the one that was last used stays."""
        self._outputs.add(parcel)
        self._outputs_in_use = parcel

    def keep(self, tensors: Iterable[Shelved]) -> None:
        """Let these be the last to go, as far as the share of such tensors allows."""
        room = _KEPT_SHARE * self.budget - sum(parcel.size for parcel in self._present if parcel.is_kept)
        for tensor in tensors:
            parcel = tensor.parcel
            if not parcel.is_kept and parcel.size <= room:
                if not parcel.is_present:
                    tensor.maker.restore()
                parcel.is_kept = True
                room -= parcel.size

    def discard(self, values: Mapping[str, Any]) -> None:
        """Delete the files of some results, which will not be read again."""
        for tensor in tensor_files.flatten(values).values():
            if isinstance(tensor, Shelved):
                tensor.parcel.is_discarded = True
                self._remove(tensor.parcel)
            else:
                tensor_files.discard({tensor.path: tensor})

    def read(self, parcel: Parcel, file: TensorFile) -> np.ndarray:
        """Return the values of a tensor that is present."""
        parcel.last_used = self._runs
        if parcel in self._outputs:
            self._outputs_in_use = parcel

        def note(pages: mmap.mmap) -> None:
            parcel.maps.add(pages)
            self._mapped[pages] = file.size

        stays_anyway = parcel is self._outputs_in_use or not parcel.is_repeatable
        is_short_of_room = self._has_overflowed and not stays_anyway
        if is_short_of_room and sum(self._mapped.values()) + file.size > _MAPPED_SHARE * self.budget:
            return file.read(mapping=False)
        return file.read(on_map=note)

    def _make_room(self, size: int, needed: Collection[Parcel]) -> None:
        """Delete files until so many more bytes fit in the budget, and raise if the disk cannot take them."""
        self.folder.mkdir(exist_ok=True)
        if self._bytes + size > _LEAST_SHARE * self.budget:
            other_files = disk.bytes_in(self._scratch, without=self.folder)
            room = max(self.budget - other_files, _LEAST_SHARE * self.budget)
            if self._bytes + size > room:
                self._evict(self._bytes + size - room, {*needed, self._outputs_in_use})
        if size >= disk.LEAST_BYTES:
            disk.require(size)

    def _evict(self, excess: float, needed: Collection[Parcel | None]) -> None:
        """Delete files of so many bytes, as far as they can go."""
        self._has_overflowed = True
        spare = [parcel for parcel in self._present if parcel.is_repeatable and parcel not in needed]
        least = _RECENT_SHARE * self.budget
        left = sum(parcel.size for parcel in spare)
        for parcel in sorted(spare, key=self._burden, reverse=True):
            if excess <= 0 or left <= least:
                return
            if parcel.maps:
                continue
            if parcel.checksum is None:
                parcel.checksum = _checksum(parcel.path)
            self._remove(parcel)
            excess -= parcel.size
            left -= parcel.size

    def _burden(self, parcel: Parcel) -> tuple[int, int]:
        """Return what decides which file goes first: its size times the runs for which it has lain unused."""
        idle_runs = 0 if parcel.is_kept else self._runs - parcel.last_used
        return parcel.size * idle_runs, parcel.size

    def _enter(self, parcel: Parcel) -> None:
        parcel.is_present = True
        parcel.last_used = self._runs
        self._present[parcel] = None
        self._bytes += parcel.size

    def _remove(self, parcel: Parcel) -> None:
        if not parcel.is_present:
            return
        parcel.is_present = False
        del self._present[parcel]
        self._bytes -= parcel.size
        with contextlib.suppress(PermissionError):  # Windows keeps a mapped file; it goes with its folder
            Path(parcel.path).unlink(missing_ok=True)


def _checksum(path: str) -> int:
    """Return the sum of a file's words. It need only show rounding, and is far quicker than a CRC."""
    if not Path(path).stat().st_size:
        return 0
    data = np.memmap(path, np.uint8, "r")
    whole = data.size - data.size % 8
    return int(data[:whole].view(np.uint64).sum()) + int(data[whole:].sum())
