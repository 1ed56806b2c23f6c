"""Gives a layer's tensors after the check. The candidate's stay on disk, and the reference's are replayed."""

from __future__ import annotations

import contextlib
import difflib
import shutil
import tempfile
import weakref
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from graphcheck.align import blame
from graphcheck.align.blame import Cause
from graphcheck.align.match.catalog import Partner
from graphcheck.align.match.shadow import Shadow
from graphcheck.check.call.examination import Examination
from graphcheck.errors import InputError, RunError
from graphcheck.reference import sampling
from graphcheck.reference.replay import Replay, own_value
from graphcheck.reference.tape import Value, descendants, span

Pair = tuple[np.ndarray, np.ndarray]
_ADVICE = "give one of the modules, or the value, of a row of report.layers."


class Kept:
    """A job's scratch folder and its shadow runs. The folder goes when this does."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="graphcheck-"))
        self.discard = weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)
        self._causes: list[Cause] = []
        self._shadows: list[Shadow] = []
        self._checksums: dict[int, int] = {}  # of each weight and input, by its tensor's id

    def add(self, causes: Sequence[Cause], shown: Sequence[Examination]) -> None:
        """Keep what a report's rows were made from."""
        self._causes += (cause for cause in causes if cause.shadow)
        self._shadows += (seen.alignment.shadow for seen in shown if seen.alignment)
        for shadow in filter(None, (*self._shadows, *(cause.shadow for cause in self._causes))):
            for value in shadow.tape.values:
                if value.step is None and not value.opaque and id(value.data) not in self._checksums:
                    self._checksums[id(value.data)] = _checksum(value)

    def tensors(self, name: str, *, own: bool) -> Pair:
        """Return the reference's and the candidate's values for a module, a row or a node."""
        if not isinstance(name, str):
            raise InputError(f"A layer's name is a string, not {name!r}.", _ADVICE)
        for cause in self._causes:
            if cause.shadow and name in (*cause.finding.modules[:1], *_row_names(cause)):
                return self._of_cause(cause, cause.shadow, name, own)
        for shadow in self._shadows:
            if value := _find(shadow, name, self._spoiled(shadow)):
                return self._pair(shadow, value, own)
        close = difflib.get_close_matches(name, {*self._names()} - {name})
        suggestion = f" Did you mean {' or '.join(close)}?" * bool(close)
        raise InputError(f"No aligned layer is called {name!r}.{suggestion}", _ADVICE)

    def _of_cause(self, cause: Cause, shadow: Shadow, name: str, own: bool) -> Pair:
        value = _find(shadow, name, self._spoiled(shadow), cause.value)
        value = value or (cause.row.value if cause.row else None)
        if cause.value and (own or not value) and (measured := cause.arrays()):
            self._check_unchanged(cause.value)
            return blame.unflattened(cause.value, np.array(measured[0]), np.array(measured[1]))
        if value is None:
            raise InputError(f"The finding at {name!r} is about no one tensor.", _ADVICE)
        # Where the graph changes a module's result with further nodes, it is that which goes on.
        changed = cause.row.operand if cause.row and name not in _row_names(cause) else None
        return self._pair(shadow, value, own, changed)

    def _spoiled(self, shadow: Shadow) -> set[Value]:
        faults = [value for cause in self._causes if cause.shadow is shadow for value in cause.values]
        return set(faults).union(*map(descendants, faults))

    def _check_unchanged(self, value: Value) -> None:
        """The tape holds the model's own weights, and no copies."""
        leaves = (leaf for leaf in span([value], ())[1] if id(leaf.data) in self._checksums)
        if any(_checksum(leaf) != self._checksums[id(leaf.data)] for leaf in leaves):
            raise RunError("The model has been changed since the check.", "compare it again.")

    def _pair(
        self, shadow: Shadow, value: Value, own: bool, changed: tuple[Value, Partner] | None = None
    ) -> Pair:
        self._check_unchanged(value)
        partners = {each: row.partner for each, row in shadow.rows.items()} | dict(
            [changed] if changed else []
        )
        source = value  # a module may return a view of what was paired
        while source not in partners and source.step and source.step.inputs:
            source = source.step.inputs[0]
        with shadow.supposing(*changed) if changed else contextlib.nullcontext():
            viewed = None if value in partners else Replay(shadow.given).get(value)
        if viewed is None and source is not value:  # a wrong shape fits no view
            return self._pair(shadow, source, own, changed)
        actual = shadow.catalog.read(partners[value]) if viewed is None else sampling.plain(viewed)
        given = {each: read for each, read in shadow.given.items() if each is not source}
        expected = own_value(given, value) if own else None
        expected = sampling.plain(Replay().get(value)) if expected is None else expected
        return blame.unflattened(value, np.array(expected), np.array(actual))

    def _names(self) -> Iterator[str]:
        for shadow in self._shadows:
            yield from (
                shadow.catalog.items[row.partner.index].name for row in shadow.rows.values() if row.value.step
            )
            yield from (each.module for returns in shadow.tape.returns.values() for each in returns)


def _row_names(cause: Cause) -> list[str]:
    assert cause.shadow
    return [cause.shadow.catalog.items[cause.row.partner.index].name] if cause.row else []


def _find(shadow: Shadow, name: str, spoiled: set[Value], fault: Value | None = None) -> Value | None:
    """Return a value that both sides have. Of a module's calls it takes the first, or the `fault`'s."""
    rows = sorted((value for value in shadow.rows if value.step), key=lambda value: value.index)
    start = fault.step.index if fault and fault.step else -1
    returns = ((r, value) for value, each in shadow.tape.returns.items() for r in each if r.module == name)
    # Of one call's results, the first that a fault reaches says most.
    ranks = {(r.position, value not in spoiled, r.place): value for r, value in returns if r.position > start}
    outputs = sorted(shadow.tape.outputs, key=lambda value: value not in spoiled)
    for returned in [ranks[rank] for rank in sorted(ranks)[:1]] if name else outputs[:1]:
        computed = [step for step in shadow.span(returned) if not step.moves]
        if returned in shadow.rows or not computed:
            return returned
        # The graph has fused the module with what follows, as a convolution with its batch norm.
        if fused := next((value for value in rows if computed[-1] in shadow.span(value)), None):
            return fused
    ran = {value: blame.modules_of(blame.busy_steps(shadow, value)) for value in rows}
    inside = [value for value in rows if any(f"{module}.".startswith(f"{name}.") for module in ran[value])]
    partners = {value: shadow.rows[value].partner for value in rows}
    named = [value for value in rows if shadow.catalog.items[partners[value].index].name == name]
    holding = (value for value in rows if name in blame.nodes_of(shadow, partners[value]))
    return next(iter(inside[-1:] or named), None) or next(holding, None)


def _checksum(leaf: Value) -> int:
    return zlib.crc32(np.ascontiguousarray(sampling.plain(leaf.data)).reshape(-1).view(np.uint8).data)
