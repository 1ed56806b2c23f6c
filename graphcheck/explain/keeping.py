"""Gives a layer's tensors after the check. The reference's are replayed, and the candidate's are on disk.

Those that a large graph dropped for room are computed again, and must come out as they were.

The tape holds the model's own weights and inputs, and no copies. So each has a checksum, and a tensor is
replayed only while all that it is computed from is unchanged.
"""

from __future__ import annotations

import contextlib
import difflib
import weakref
import zlib
from collections.abc import Iterator, Sequence

import numpy as np

from graphcheck import disk, temporary
from graphcheck.align import blame
from graphcheck.align.blame import Cause
from graphcheck.align.match.partner import Partner
from graphcheck.align.match.shadow import Shadow
from graphcheck.check.call.examination import Examination
from graphcheck.errors import InputError, ProviderError, RunError
from graphcheck.explain import layer_names
from graphcheck.reference import sampling
from graphcheck.reference.replay import Replay, own_value
from graphcheck.reference.tape import Tape, Value, descendants, span
from graphcheck.tensors.deferred import Deferred

Pair = tuple[np.ndarray, np.ndarray]  # the reference's values, and the candidate's
_ADVICE = "give one of the modules, or the value, of a row of report.layers."


class Kept:
    """A job's scratch folder and its shadow runs. The folder goes when this does."""

    def __init__(self) -> None:
        with disk.explaining():
            made = temporary.TemporaryFolder()
        self.folder = made.path
        self.discard = weakref.finalize(self, made.remove)
        self._causes: list[Cause] = []
        self._shadows: list[Shadow] = []
        self._checksums: dict[int, int] = {}  # of each weight and input, by its tensor's id

    def add(self, causes: Sequence[Cause], shown: Sequence[Examination]) -> None:
        """Keep what a report's rows were made from."""
        for seen in shown:
            if seen.alignment:
                self._shadows.append(seen.alignment.shadow)
                self._take_checksums(seen.alignment.shadow.tape)
        for cause in causes:
            if cause.shadow:
                self._causes.append(cause)
                self._take_checksums(cause.shadow.tape)

    def tensors(self, name: str, *, own: bool) -> Pair:
        """Return the reference's and the candidate's values for a module, a row or a node.

        With `own`, the reference's are computed from the candidate's operands, and not from the sample.
        """
        if not isinstance(name, str):
            raise InputError(f"A layer's name is a string, not {name!r}.", _ADVICE)
        for cause in self._causes:
            if name in cause.finding.modules[:1] or name == _row_name(cause):
                assert cause.shadow is not None
                with _as_in_the_check(cause.shadow):
                    return self._of_cause(cause, name, own=own)
        for shadow in self._shadows:
            value = layer_names.value_called(shadow, name, self._spoiled(shadow))
            if value is not None:
                with _as_in_the_check(shadow):
                    return self._of_value(shadow, value, own=own)
        raise self._unknown_name(name)

    def _of_cause(self, cause: Cause, name: str, *, own: bool) -> Pair:
        """Return the tensors for the name of a finding's first module, or of its row."""
        shadow = cause.shadow
        assert shadow is not None
        value = layer_names.value_called(shadow, name, self._spoiled(shadow), cause.value)
        if value is None and cause.row:
            value = cause.row.value

        if cause.value is not None and (own or value is None):
            measured = cause.arrays()
            if measured is not None:
                self._check_unchanged(cause.value)
                return _for_the_user(cause.value, *measured)
        if value is None:
            raise InputError(f"The finding at {name!r} is about no one tensor.", _ADVICE)

        # Where the candidate changes a module's result with further nodes, it is that which goes on.
        changed = None
        if cause.row and name != _row_name(cause):
            changed = cause.row.operand
        return self._of_value(shadow, value, own=own, changed=changed)

    def _of_value(
        self, shadow: Shadow, value: Value, *, own: bool, changed: tuple[Value, Partner] | None = None
    ) -> Pair:
        """Return the tensors for a value. `changed` gives one value another partner than its row does."""
        self._check_unchanged(value)
        partners = {aligned: row.partner for aligned, row in shadow.rows.items()}
        if changed:
            changed_value, changed_partner = changed
            partners[changed_value] = changed_partner

        source = value  # a module may return a view of what was paired
        while source not in partners and source.step and source.step.inputs:
            source = source.step.inputs[0]

        view = None if value in partners else _replayed_from_partners(shadow, value, changed)
        if view is not None:
            actual = view
        elif source is value:
            actual = shadow.catalog.read(partners[value])
        else:  # a wrong shape fits no view
            return self._of_value(shadow, source, own=own, changed=changed)
        return _for_the_user(value, _in_the_reference(shadow, value, source, own=own), actual)

    def _spoiled(self, shadow: Shadow) -> set[Value]:
        """Return the values that the faults of one alignment reach."""
        spoiled: set[Value] = set()
        for cause in self._causes:
            if cause.shadow is shadow:
                for value in cause.values:
                    spoiled |= {value, *descendants(value)}
        return spoiled

    def _unknown_name(self, name: str) -> InputError:
        known: set[str] = set()
        for shadow in self._shadows:
            known.update(layer_names.known_names(shadow))
        message = f"No layer that was compared is called {name!r}."
        similar = difflib.get_close_matches(name, known - {name})
        if similar:
            message += f" Did you mean {' or '.join(similar)}?"
        return InputError(message, _ADVICE)

    def _take_checksums(self, tape: Tape) -> None:
        for value in tape.values:
            if value.step is None and not value.opaque and id(value.data) not in self._checksums:
                self._checksums[id(value.data)] = _checksum(value)

    def _check_unchanged(self, value: Value) -> None:
        """Raise if a weight or an input from which a value is computed has changed since the check."""
        _, leaves = span([value], ())
        for leaf in leaves:
            recorded = self._checksums.get(id(leaf.data))
            if recorded is not None and recorded != _checksum(leaf):
                raise RunError("The model has been changed since the check.", "compare it again.")


@contextlib.contextmanager
def _as_in_the_check(shadow: Shadow) -> Iterator[None]:
    """Raise if the candidate's tensors had to be computed again, and that failed or gave other values."""
    advice = f"compare it again; with a higher {disk.BUDGET_VARIABLE}, more of its tensors stay on disk."
    try:
        yield
    except ProviderError as error:
        raise RunError(f"The graph no longer runs as it did in the check. {error.cause}", advice) from error
    if not shadow.catalog.trace.is_of_one_run:
        raise RunError("The graph has been changed since the check, or its provider's values vary.", advice)


def _row_name(cause: Cause) -> str | None:
    """Return the candidate's name for the tensor of a finding's row."""
    if cause.shadow is None or cause.row is None:
        return None
    return cause.shadow.catalog.items[cause.row.partner.index].name


def _replayed_from_partners(
    shadow: Shadow, value: Value, changed: tuple[Value, Partner] | None
) -> np.ndarray | None:
    """Return what a value is when the candidate's tensors are its operands; None if they do not fit."""
    with shadow.supposing(*changed) if changed else contextlib.nullcontext():
        tensor = Replay(shadow.given).get(value)
    return None if tensor is None else sampling.plain(tensor)


def _in_the_reference(shadow: Shadow, value: Value, source: Value, *, own: bool) -> np.ndarray:
    """Return a value of the plain run or, with `own`, from the partners before the one of its `source`."""
    if own:
        given = {adopted: read for adopted, read in shadow.given.items() if adopted is not source}
        from_partners = own_value(given, value)
        if from_partners is not None:
            return from_partners
    return sampling.plain(Replay().get(value))


def _for_the_user(value: Value, expected: np.ndarray, actual: np.ndarray) -> Pair:
    """Return copies of both arrays, in the shape that the user knows."""
    return blame.unflattened(value, np.array(expected), np.array(actual))


def _checksum(leaf: Value) -> int:
    if isinstance(leaf.data, Deferred):  # a source never changes, and reading it would take minutes
        return id(leaf.data.shared.source)
    contiguous = np.ascontiguousarray(sampling.plain(leaf.data))
    return zlib.crc32(contiguous.reshape(-1).view(np.uint8).data)
