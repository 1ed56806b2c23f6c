"""Taps as much of a file as can be tapped without changing what it computes.

The idea: a tap stops a fusion, and so hides that fusion's bug. Groups of results are tapped in turn. A group
whose taps leave the outputs as deployed is kept, and any other is halved. What stays untapped is the fusion.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable

from graphcheck.candidates.backend.file import Inputs, LoadedFile
from graphcheck.errors import ProviderError
from graphcheck.tensors.lazy import Outputs
from graphcheck.tensors.trace import Trace

_MOST_RUNS = 24  # each compiles the file; two for each halving isolate one tap among four thousand


def tapped(file: LoadedFile, feeds: Inputs, is_faithful: Callable[[Outputs], bool]) -> Trace:
    """Return a trace in which each result with values comes from a run whose outputs are faithful."""
    bare = file.tap(feeds, only=[])
    if not is_faithful(bare.results()):
        raise ProviderError(f"{file.worker.backend.title} computes otherwise as soon as it is tapped.")

    tensors = {tensor.name: tensor for tensor in bare.tensors}
    files = dict(bare.files)
    untapped = [
        bare.own_names.get(name, name) for name, tensor in tensors.items() if tensor.role == "untapped"
    ]
    groups = collections.deque(_halves(untapped))
    for _ in range(_MOST_RUNS):
        if not groups:
            break
        group = groups.popleft()
        trace = file.tap(feeds, only=group)
        if not is_faithful(trace.results()):
            trace.discard()
            groups.extend(_halves(group) if len(group) > 1 else ())
            continue
        files = trace.files | files
        for tensor in trace.tensors:
            if tensor.role == "result" and tensors[tensor.name].role == "untapped":
                tensors[tensor.name] = tensor
    return dataclasses.replace(bare, tensors=list(tensors.values()), files=files)


def _halves(names: list[str]) -> list[list[str]]:
    middle = len(names) // 2
    return [half for half in (names[:middle], names[middle:]) if half]
