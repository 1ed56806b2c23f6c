"""Makes the example of a reproducer that runs a backend's file, and needs only that runtime."""

from __future__ import annotations

import importlib.util
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from graphcheck import reproducer
from graphcheck.align.blame import Cause
from graphcheck.align.match.partner import Partner
from graphcheck.candidates.backend.candidate import BackendCandidate
from graphcheck.candidates.backend.tracing import FileTrace
from graphcheck.check.call.examination import Examination
from graphcheck.explain.explainer import TorchExample
from graphcheck.reference import sampling
from graphcheck.reference.replay import Given
from graphcheck.reference.tape import Value
from graphcheck.reproducer.example import OwnScript
from graphcheck.tensors.metrics import difference
from graphcheck.tensors.trace import Op, Trace

Seen = Examination[BackendCandidate]


class _Comparand(NamedTuple):
    """A tensor of the file, and what the reference has for it."""

    tensor: str  # its name in the trace
    partner: Partner | None  # how it is read as the reference's; None for an output of a wrong shape
    expected: np.ndarray
    limit: float
    value: Value
    given: Given


def first_that_shows(cause: Cause, seen: Seen) -> TorchExample | None:
    """Return an example that compares the faulty layer, or else an output that fails; if one shows it."""
    file = seen.candidate.file
    script = file.worker.backend.script
    if script is None or seen.written is None:
        return None
    trace = seen.written.shadow.catalog.trace
    if not isinstance(trace, FileTrace):
        return None

    feeds = seen.candidate.feeds(seen.case).arrays
    for comparand in _comparands(cause, seen):
        folder = Path(tempfile.mkdtemp(dir=file.scratch))
        result = _result_behind(comparand.tensor, trace)
        name, tensor = file.expose(trace.own_names.get(result, result), folder)
        actual = file.run_script(folder / name, tensor, feeds)
        if not _differs(comparand, actual):
            continue
        partner = comparand.partner if actual.size == comparand.expected.size else None
        own_script = OwnScript(
            title=file.worker.backend.title,
            source=_source_of(script),
            folder=folder,
            arguments=(name, tensor, file.worker.device, file.plain),
            arrangement=None if partner is None else (partner.shape, partner.order),
            versions={seen.candidate.runtime: file.worker.version},
        )
        return TorchExample(
            comparand.expected,
            comparand.limit,
            inputs=dict(file.own_feeds(feeds)),
            own_script=own_script,
            value=comparand.value,
            given=comparand.given,
        )
    return None


def _comparands(cause: Cause, seen: Seen) -> Iterator[_Comparand]:
    arrays = cause.arrays()
    if arrays is not None and cause.shadow and cause.value and cause.partner and not cause.only_deployed:
        name = cause.shadow.catalog.items[cause.partner.index].name
        partner = None if cause.finding.kind == "shape" else cause.partner
        yield _Comparand(name, partner, arrays[0], cause.finding.limit, cause.value, cause.shadow.given)

    tape = seen.case.tape
    for position in seen.failing:
        if position in seen.pairs:
            expected = sampling.plain_array(tape.results[position])
            output = seen.outputs[position]
            form = seen.candidate.feeding.output_forms.get(seen.pairs[position])
            order = form.order(expected.ndim) if form else None
            partner = None if output.kind == "shape" else Partner(0, expected.shape, order)
            yield _Comparand(
                seen.pairs[position], partner, expected, output.limit or 0.0, tape.outputs[position], {}
            )


def _result_behind(name: str, trace: Trace) -> str:
    """Return the driver's result that a tensor is. An output here is a copy of one."""
    by_name = {tensor.name: tensor for tensor in trace.tensors}
    tensor = by_name[name]
    while tensor.op == "output" and Op.REARRANGES in tensor.kind and tensor.parents:
        tensor = by_name[tensor.parents[0]]
    return tensor.name


def _differs(comparand: _Comparand, actual: np.ndarray) -> bool:
    expected, partner = reproducer.storable(comparand.expected), comparand.partner
    if partner is None or actual.size != expected.size:
        return actual.shape != expected.shape
    return (
        difference(expected, sampling.arrange(actual, partner.shape, partner.order)).error > comparand.limit
    )


def _source_of(module: str) -> str:
    """Return the text of a module without importing it, as only the worker has what it imports."""
    spec = importlib.util.find_spec(module)
    assert spec is not None and spec.origin is not None
    return Path(spec.origin).read_text(encoding="utf-8")
