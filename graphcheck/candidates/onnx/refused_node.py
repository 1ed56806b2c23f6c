"""Finds the node at which a provider stops loading a graph. A compiler's own message seldom names one."""

from __future__ import annotations

import time

from graphcheck import progress
from graphcheck.candidates.onnx import taps
from graphcheck.candidates.onnx.loaded import LoadedGraph
from graphcheck.errors import ProviderError
from graphcheck.graph.names import module_of
from graphcheck.runtime import tensor_files

_SEARCH_SECONDS = 300  # each halving compiles a graph, which takes TensorRT minutes


def located(error: ProviderError, loaded: LoadedGraph) -> ProviderError:
    """Return the error with the first node that a compiling provider refuses, where one can be found."""
    if loaded.unloaded is None or not loaded.worker.provider.compiles:
        return error
    progress.step("finding the node that it refuses")
    graph, deadline = loaded.graph, time.monotonic() + _SEARCH_SECONDS
    tapping = taps.Tapping(graph, loaded.unloaded, loaded.worker, loaded.scratch, loaded.opt_level)
    names = tapping.worth_tapping()

    def runs(count: int) -> bool:
        """Run the graph as far as so many of its values, with those as outputs that nothing there reads."""
        read = {name for node in graph.needed(names[:count], ()) for name in graph.reads[node.name]}
        try:
            tensor_files.discard(tapping.run([name for name in names[:count] if name not in read]))
        except ProviderError:  # which is the answer
            return False
        return True

    good, bad = 0, len(names)
    while bad - good > 1 and time.monotonic() < deadline:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if runs(middle) else (good, middle)
    if bad - good > 1 or not bad or (bad == len(names) and runs(bad)):
        return error
    node = graph.producer[names[good]]
    where = f" in {module}" if (module := module_of(node)) else ""
    return type(error)(
        f"{error.cause}\nThe first node that it refuses is {node.name} ({node.op_type}){where}; "
        "the graph before that node runs.",
        "write that op another way, or try another --opset or --exporter. --ep cpu checks the export alone.",
    )
