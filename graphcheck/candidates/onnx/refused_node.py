"""Finds the node at which a provider stops loading a graph. A compiler's own message seldom names one.

The idea: the graph is run as far as its first so many values, and that number is bisected.

The invariant: a node is named only if the graph before it runs, and the graph with it was seen to fail.
"""

from __future__ import annotations

import time

import onnx

from graphcheck import progress
from graphcheck.candidates.onnx.loaded import LoadedGraph
from graphcheck.candidates.onnx.taps import Tapping
from graphcheck.errors import ProviderError
from graphcheck.graph.names import module_of
from graphcheck.runtime import tensor_files

_SEARCH_SECONDS = 300  # each halving compiles a graph, which takes TensorRT minutes


def located(error: ProviderError, loaded: LoadedGraph) -> ProviderError:
    """Return the error with the first node that a compiling provider refuses, where one can be found."""
    if loaded.unloaded is None or not loaded.worker.provider.compiles:
        return error
    progress.step("finding the node that it refuses")
    tapping = Tapping(loaded.graph, loaded.unloaded, loaded.worker, loaded.scratch, loaded.opt_level)
    node = _first_refused(tapping)
    if node is None:
        return error

    module = module_of(node)
    where = f" in {module}" if module else ""
    return type(error)(
        f"{error.cause}\nThe first node that it refuses is {node.name} ({node.op_type}){where}; "
        "the graph before that node runs.",
        "write that op another way, or try another --opset or --exporter. --ep cpu checks the export alone.",
    )


def _first_refused(tapping: Tapping) -> onnx.NodeProto | None:
    """Return the first node with which the graph fails; None if there is none, or the time is up."""
    deadline = time.monotonic() + _SEARCH_SECONDS
    names = tapping.worth_tapping()
    if not names:
        return None

    most_that_run = 0
    fewest_that_fail = len(names)
    while fewest_that_fail - most_that_run > 1:
        if time.monotonic() >= deadline:
            return None
        middle = (most_that_run + fewest_that_fail) // 2
        if _computes(tapping, names[:middle]):
            most_that_run = middle
        else:
            fewest_that_fail = middle

    none_has_failed = fewest_that_fail == len(names)
    if none_has_failed and _computes(tapping, names):
        return None
    return tapping.graph.producer[names[most_that_run]]


def _computes(tapping: Tapping, names: list[str]) -> bool:
    """Say whether the graph runs as far as some values, with those as outputs that nothing there reads."""
    graph = tapping.graph
    read = {name for node in graph.needed(names, ()) for name in graph.reads[node.name]}
    ends = [name for name in names if name not in read]
    try:
        tensor_files.discard(tapping.run(ends))
    except ProviderError:  # which is the answer
        return False
    return True
