"""Taps as much of a file as can be tapped without changing what it computes.

The idea: a tap stops a fusion, and so hides that fusion's bug. Groups of results are tapped in turn.
A group that leaves the outputs as deployed stays, and any other is halved. What is left out is the fusion.

The invariant: all values come from one run, since two runs may settle a near tie differently.
"""

from __future__ import annotations

import collections
from collections.abc import Callable

from graphcheck.candidates.backend.file import Inputs, LoadedFile
from graphcheck.errors import ProviderError
from graphcheck.tensors.lazy import Outputs
from graphcheck.tensors.trace import Trace

_MOST_RUNS = 24  # each compiles the file; two for each halving isolate one tap among four thousand


def tapped(file: LoadedFile, feeds: Inputs, is_faithful: Callable[[Outputs], bool]) -> Trace:
    """Return the trace of the most thoroughly tapped run whose outputs are faithful."""
    best = file.tap(feeds, only=[])
    if not is_faithful(best.results()):
        raise ProviderError(f"{file.worker.backend.title} gives other outputs once an inner tensor is read.")

    untapped = [tensor.name for tensor in best.tensors if tensor.role == "untapped"]
    groups = collections.deque(_halves([best.own_names.get(name, name) for name in untapped]))
    harmless: list[str] = []
    for _ in range(_MOST_RUNS):
        if not groups:
            break
        group = groups.popleft()
        trace = file.tap(feeds, only=[*harmless, *group])
        if is_faithful(trace.results()):
            best.discard()
            best = trace
            harmless += group
        else:
            trace.discard()
            groups.extend(_halves(group) if len(group) > 1 else ())
    return best


def _halves(names: list[str]) -> list[list[str]]:
    middle = len(names) // 2
    return [half for half in (names[:middle], names[middle:]) if half]
