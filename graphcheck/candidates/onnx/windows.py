"""Parts of a graph that have been run, and are run again when a result of theirs has left the shelf.

The idea: a window starts from the few values that cross its *border*. Those after the window in hand must
stay, so reading a graph's tensors in order costs one run of it. Some earlier borders stay too, ever further
apart, so a step back costs about as many windows as it is long.

The invariant: a window is run again with the same nodes, outputs and operands, so that a provider which is
deterministic gives the same bits. One that draws random numbers is never run again.
"""

from __future__ import annotations

import contextlib
import itertools
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import onnx

from graphcheck.candidates.onnx import rounding
from graphcheck.graph.file import Graph
from graphcheck.runtime.client import Session, Worker
from graphcheck.runtime.shelf import Parcel, Shelf, Shelved

_WANTED_SHARE = 1 / 3  # of the budget, for earlier borders and the graph's outputs
_numbers = itertools.count()


@dataclass(frozen=True)
class PartRunner:
    """Loads parts of one graph on one provider."""

    graph: Graph
    worker: Worker
    shelf: Shelf
    opt_level: str
    threads: int | None
    rounds: bool

    @contextlib.contextmanager
    def session(
        self, nodes: list[onnx.NodeProto], outputs: list[str], given: Mapping[str, Any], worker: Worker
    ) -> Iterator[Session]:
        """Yield a session of some nodes, whose inputs are the `given` values that they read."""
        read = {name for node in nodes for name in self.graph.reads[node.name]}
        forms = {name: (given[name].dtype, given[name].shape) for name in read if name in given}
        model = self.graph.part(nodes, outputs, forms)
        if self.rounds:
            rounding.round_each_result(model.graph)

        self.shelf.folder.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.shelf.folder, ignore_cleanup_errors=True) as folder:
            path = Path(folder, "tapped.onnx")
            onnx.save_model(model, path)
            with worker.open(
                path,
                data_dir=self.graph.data_dir,
                opt_level=self.opt_level,
                threads=self.threads,
                require_nodes=False,
            ) as session:
                yield session


class Border(NamedTuple):
    """The files of the values that were computed up to some window, and are read after it."""

    size: int
    parcels: list[Parcel]

    @classmethod
    def of(cls, parcels: Iterable[Parcel]) -> Border:
        distinct = list(dict.fromkeys(parcels))
        return cls(sum(parcel.size for parcel in distinct), distinct)


class Borders:
    """The border after each window of one tapping, and the files of the graph's outputs."""

    def __init__(self) -> None:
        # At level n, the narrowest border in each stretch of 2**n windows. Level 0 has them all.
        self._narrowest: list[list[Border]] = [[]]
        self.outputs: list[Parcel] = []

    def __len__(self) -> int:
        return len(self._narrowest[0])

    def after(self, position: int) -> Border:
        """Return the border after a window."""
        return self._narrowest[0][position]

    def append(self, border: Border) -> None:
        """Enter the border after the next window."""
        for level in self._narrowest:
            level.append(border)
            if len(level) % 2:
                return
            border = min(level[-1], level[-2], key=lambda each: each.size)
        self._narrowest.append([border])

    def wanted(self, position: int, budget: int) -> set[Parcel]:
        """Return the files worth keeping while a window runs: earlier borders, and then outputs."""
        earlier = []
        for power, level in enumerate(self._narrowest):
            stretch = position >> power
            if stretch:
                earlier.append(level[stretch - 1])
        earlier.sort(key=lambda border: border.size)

        wanted: set[Parcel] = set()
        room = _WANTED_SHARE * budget
        for parcels in (*(border.parcels for border in earlier), *([output] for output in self.outputs)):
            further = [parcel for parcel in parcels if parcel.is_present and parcel not in wanted]
            size = sum(parcel.size for parcel in further)
            if size <= room:
                wanted.update(further)
                room -= size
        return wanted


@dataclass(eq=False)
class TappedWindow:
    """Consecutive nodes, with the operands that they had."""

    runner: PartRunner
    nodes: list[onnx.NodeProto]
    outputs: list[str]
    operands: Mapping[str, Any]  # arrays, and the tensors of earlier windows
    parcels: list[Parcel]
    borders: Borders
    position: int  # among those borders
    number: int = field(default_factory=_numbers.__next__)  # it may also read another tapping's windows

    def restore(self) -> None:
        """Bring back its results, and before that the operands that are gone."""
        _run_again([*_makers_of_absent(self.operands.values()), self], needed=())

    def run_again(self, worker: Worker, needed: Collection[Parcel]) -> None:
        """Bring back its results from operands that are present. The `needed` files stay."""
        shelf = self.runner.shelf
        absent = [parcel for parcel in self.parcels if not parcel.is_present]
        names = [name for parcel in absent for name in parcel.results]
        needed = {*needed, *self.parcels, *self.borders.after(self.position).parcels}
        wanted = self.borders.wanted(self.position, shelf.budget)
        with self.runner.session(self.nodes, self.outputs, self.operands, worker) as session:
            shelf.compute(session, self.operands, names, needed=needed, wanted=wanted)
            shelf.restore(session, absent, needed)


def parcels_of(values: Iterable[Any]) -> list[Parcel]:
    """Return the files of those values that are on the shelf."""
    return [value.parcel for value in values if isinstance(value, Shelved)]


def bring_back(values: Collection[Any]) -> None:
    """Make these values present, all at once."""
    _run_again(_makers_of_absent(values), needed=parcels_of(values))


def _makers_of_absent(values: Iterable[Any]) -> list[TappedWindow]:
    """Return the windows that must run, in order, for these values to be present."""
    windows: set[TappedWindow] = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        if isinstance(value, Shelved) and not value.parcel.is_present and value.maker not in windows:
            assert isinstance(value.maker, TappedWindow)
            windows.add(value.maker)
            pending += value.maker.operands.values()
    return sorted(windows, key=lambda window: window.number)


def _run_again(windows: list[TappedWindow], needed: Collection[Parcel]) -> None:
    """Run some windows in order. What a later one reads stays until then, so none has to run twice."""
    if not windows:
        return
    last_reader: dict[Parcel, int] = {}
    for turn, window in enumerate(windows):
        last_reader.update(dict.fromkeys(parcels_of(window.operands.values()), turn))

    worker = windows[0].runner.worker
    with contextlib.ExitStack() as stack:
        if worker.is_closed:  # the check is over, and its report is asked for a tensor
            worker = stack.enter_context(contextlib.closing(Worker(worker.provider)))
        for turn, window in enumerate(windows):
            read_later = [parcel for parcel, last in last_reader.items() if last > turn and parcel.is_present]
            window.run_again(worker, [*needed, *read_later])
