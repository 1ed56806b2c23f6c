"""Gives a layer's tensors after the check. The candidate's stay on disk, and the reference's are replayed."""

from __future__ import annotations

import difflib
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from graphcheck.align import blame
from graphcheck.align.blame import Cause
from graphcheck.align.shadow import Shadow
from graphcheck.check.examination import Examination
from graphcheck.errors import InputError, RunError
from graphcheck.precision import FP32
from graphcheck.reference import sampling
from graphcheck.reference.replay import Replay, own_value
from graphcheck.reference.tape import Value

Pair = tuple[np.ndarray, np.ndarray]


class Kept:
    """A job's scratch folder and its shadow runs. The folder goes when this does."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="graphcheck-"))
        self.discard = weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)
        self._causes: list[Cause] = []
        self._shadows: list[Shadow] = []

    def add(self, causes: Sequence[Cause], shown: Sequence[Examination]) -> None:
        """Keep what a report's rows were made from."""
        self._causes += (cause for cause in causes if cause.shadow)
        self._shadows += (seen.alignment.shadow for seen in shown if seen.alignment)

    def tensors(self, name: str, *, own: bool) -> Pair:
        """Return the reference's and the candidate's values for a module, a row or a node."""
        for cause in self._causes:
            if cause.shadow and name in (*cause.finding.modules[:1], *_row_names(cause)):
                if own and (measured := cause.arrays()):
                    return np.array(measured[0]), np.array(measured[1])
                if value := _find(cause.shadow, name, cause.value) or (cause.row and cause.row.value):
                    return _pair(cause.shadow, value, own)
        for shadow in self._shadows:
            if value := _find(shadow, name):
                return _pair(shadow, value, own)
        close = difflib.get_close_matches(name, {*self._names()})
        raise InputError(
            f"No aligned layer is called {name!r}." + f" Did you mean {' or '.join(close)}?" * bool(close),
            "give one of the modules, or the value, of a row of report.layers.",
        )

    def _names(self) -> Iterator[str]:
        for shadow in self._shadows:
            yield from (shadow.catalog.items[row.partner.index].name for row in shadow.rows.values())
            yield from (each.module for returns in shadow.tape.returns.values() for each in returns)


def _row_names(cause: Cause) -> list[str]:
    assert cause.shadow
    return [cause.shadow.catalog.items[cause.row.partner.index].name] if cause.row else []


def _find(shadow: Shadow, name: str, fault: Value | None = None) -> Value | None:
    """Return a value that both sides have. Of a module's calls it takes the first, or the `fault`'s."""
    rows = sorted((value for value in shadow.rows if value.step), key=lambda value: value.index)
    returns = [(r.position, v) for v, each in shadow.tape.returns.items() for r in each if r.module == name]
    start = fault.step.index if fault and fault.step else -1
    calls = [value for position, value in sorted(returns, key=lambda pair: pair[0]) if position > start]
    for returned in calls[:1] if name else shadow.tape.outputs[:1]:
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


def _pair(shadow: Shadow, value: Value, own: bool) -> Pair:
    source = value  # a module may return a view of what was paired
    while source not in shadow.rows and source.step and source.step.inputs:
        source = source.step.inputs[0]
    replay = Replay()
    plain, before = replay.get_all([value, source])
    drifted = source.glimpse is not None and (
        before is None
        or sampling.distances(sampling.glimpse(sampling.plain(before))[None], source.glimpse)[0] > FP32.gate
    )
    if plain is None or drifted:
        raise RunError("The model or its inputs have been changed since the check.", "compare them again.")
    if value in shadow.rows:
        actual = shadow.catalog.read(shadow.rows[value].partner)
    elif (viewed := Replay(shadow.given).get(value)) is not None:
        actual = sampling.plain(viewed)
    else:  # a wrong shape fits no view
        return _pair(shadow, source, own)
    given = {each: read for each, read in shadow.given.items() if each is not source}
    expected = own_value(given, value) if own else None
    return np.array(sampling.plain(plain) if expected is None else expected), np.array(actual)
