"""Makes two dumps ready to be paired: what cannot be read is set aside, and bare files get their shapes."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from graphcheck.dumps import statistics
from graphcheck.dumps.diff import views
from graphcheck.dumps.dump import Dump, Entry, lost
from graphcheck.dumps.qnn import arranging, names, shapes
from graphcheck.errors import InputError
from graphcheck.tensors.metrics import is_exact


def ready(left: Dump, right: Dump) -> tuple[Dump, Dump]:
    """Return both dumps, or refuse a pair that leaves nothing to compare."""
    left, right = left.comparable(), right.comparable()
    if not (left.arranged or right.arranged):
        left, right = _both_bare(left, right)
    elif not (left.arranged and right.arranged):
        left, right = (a if a.arranged else _arranged(a, b) for a, b in ((left, right), (right, left)))
    for dump, other in ((left, right), (right, left)):
        if not dump.results:
            raise dump.nothing_compared()
        if {entry.name for entry in dump.results} <= {entry.name for entry in other.unread}:
            raise other.nothing_compared()
    return left, right


def _arranged(bare: Dump, other: Dump) -> Dump:
    templates = list(_templates(other))
    return arranging.arranged(
        bare, templates, str(other.path), arranging.sample if other.has_values else _numbers
    )


def _numbers(array: np.ndarray) -> np.ndarray:
    return statistics.comparable(statistics.summarize(array), array.size)


def _templates(dump: Dump) -> Iterator[arranging.Template]:
    entries = [entry for entry in dump.entries if entry.role in ("result", "input")]
    outputs, by_value = dump.outputs or [dump.results[-1].name], dump.has_values
    for entry in (entry for entry in entries if entry.load or not by_value):
        view = views.own_view(dump, entry)
        if view is None:
            raise InputError(
                f"{dump.path} has lost the shape of {entry.name}, so it cannot give shapes to bare files.",
                "compare each dump with the model, or with a dump that has shapes.",
            )
        sample = arranging.sample(view.read()) if by_value else view.numbers
        role = "output" if entry.name in outputs else entry.role
        yield arranging.Template(entry.name, view.shape, is_exact(entry.dtype), sample, role, entry.modules)


def _both_bare(left: Dump, right: Dump) -> tuple[Dump, Dump]:
    """Two runs of one converted model have the same files, but either may have lost the end of one."""
    keys = names.by_key(entry.name for entry in left.entries)
    for entry in right.entries:
        entry.name = keys.get(names.key(entry.name), entry.name)
    sizes = [{entry.name: math.prod(entry.stored_shape) for entry in dump.entries} for dump in (left, right)]

    def checked(entry: Entry, other: Dump, size: int) -> Entry:
        if entry.bare == "dtype":
            cause = f"{entry.file} is in the chip's own dtype, which nothing names."
            return lost(entry, InputError(cause, "run again without --use_native_output_files."))
        if entry.bare == "shape" and math.prod(entry.stored_shape) < size:
            return lost(entry, shapes.misfit(entry, f"in {other.path} it holds {size}"))
        return entry

    left, right = (
        dump.but(entries=[checked(entry, other, theirs.get(entry.name, 0)) for entry in dump.entries])
        for dump, other, theirs in ((left, right, sizes[1]), (right, left, sizes[0]))
    )
    if not (left.results and right.results):
        return left, right
    known = [(dump.ordered, -sum(bool(entry.bare) for entry in dump.results)) for dump in (left, right)]
    if known[0] != known[1] and max(known)[0]:  # the one that knows more says how the other is read
        return (left, _arranged(right, left)) if known[0] > known[1] else (_arranged(left, right), right)
    return (left, right) if left.ordered else _by_error(left, right)


def _by_error(left: Dump, right: Dump) -> tuple[Dump, Dump]:
    """Errors mostly grow from layer to layer, which is the only order that is left."""
    theirs, errors = {entry.name: entry for entry in right.entries}, {}
    for entry in left.results:
        if (other := theirs.get(entry.name)) and other.stored_shape == entry.stored_shape:
            a, b = views.View(left, entry, entry.stored_shape), views.View(right, other, other.stored_shape)
            errors[entry.name] = views.measure(a, b, by_statistics=False).error
    left, right = (
        dump.but(
            entries=sorted(dump.entries, key=lambda e: (e.role != "input", errors.get(e.name, math.inf)))
        )
        for dump in (left, right)
    )
    return left, right
