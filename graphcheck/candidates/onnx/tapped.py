"""Makes a trace of a tapped graph: each value with its node, its operands and what its op does."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper

from graphcheck.candidates.onnx import fused
from graphcheck.candidates.onnx.taps import Tapping
from graphcheck.check.call.examination import Examination
from graphcheck.errors import ProviderCrash, ProviderError
from graphcheck.graph import arithmetic
from graphcheck.graph import names as naming
from graphcheck.graph.file import Graph
from graphcheck.runtime import tensor_files
from graphcheck.runtime.client import TensorFile
from graphcheck.runtime.tensor_files import flatten
from graphcheck.tensors.trace import Op, Trace, Traced


@dataclasses.dataclass(kw_only=True)
class Tapped(Trace):
    """A trace whose graph is at hand."""

    tapping: Tapping
    block: Callable[[], int]
    earlier: Tapped | None = None  # the run that this one goes on from

    def varies(self, tensor: Traced) -> bool:
        is_its_own = tensor.name in self.tapping.graph.varying or tensor.name in self.outputs
        return is_its_own and super().varies(tensor)

    def run_on(self, values: Mapping[str, np.ndarray]) -> Tapped | None:
        pinned = {**self.tapping.pinned, **values}
        stale: set[str] = set()
        for item in self.tensors:
            if item.name not in pinned and any(
                name in stale or name in values for name in item.parents or ()
            ):
                stale.add(item.name)
        kept = {name: value for name, value in self.tapping.values.items() if name not in stale}
        tapping = dataclasses.replace(self.tapping, values=kept, pinned=pinned, failed=None)
        try:
            tapping.tap_all([math.prod(item.shape) * item.dtype.itemsize for item in self.tensors])
        except ProviderCrash:
            raise
        except ProviderError:  # the caller then reports what it has
            return None
        fresh = {item.name: item for item in trace_of(tapping, self.block).tensors if item.name in stale}
        if tapping.failed or fresh.keys() != stale:
            return None
        tensors = [fresh.get(item.name, item) for item in self.tensors]
        return dataclasses.replace(self, tensors=tensors, failed=None, tapping=tapping, earlier=self)

    def discard(self) -> None:
        tensor_files.discard(self.tapping.values)
        if self.earlier:
            self.earlier.discard()


def tapped_of(seen: Examination) -> Tapped:
    """Return the trace of an examined graph, as it is written."""
    trace = seen.written and seen.written.shadow.catalog.trace
    assert isinstance(trace, Tapped)
    return trace


def trace_of(tapping: Tapping, block: Callable[[], int]) -> Tapped:
    """Describe every value; `block` gives the channel block of onnxruntime's NCHWc layout."""
    graph = tapping.graph
    tensors = [
        Traced(name, array.shape, array.dtype, array.view, role="input", parents=(), replaceable=True)
        for name, array in tapping.feeds.items()
    ]
    for name, tensor in graph.weights.items():
        dtype, read = (
            helper.tensor_dtype_to_np_dtype(tensor.data_type),
            functools.partial(graph.weight, name),
        )
        tensors.append(Traced(name, tuple(tensor.dims), dtype, read, role="constant", parents=()))
    scales, blocked = arithmetic.dequantizers(graph), _blocked(graph)
    known = {item.name: item for item in tensors}
    for node in graph.nodes:
        start, inner = len(tensors), list(fused.inside(node, known, tapping.placed.get(node.name)))
        tensors += inner
        # An attention fills its cache before it reads it.
        for name in filter(None, node.output[:: -1 if Op.ATTENDS in graph.kind(node) else 1]):
            for stored in _describe(tapping, node, name, inner):
                if name in scales and stored.role == "result" and name not in graph.outputs:
                    stored = _dequantized(stored, scales[name])
                elif stored.role == "result" and stored.name == name and name not in blocked:
                    stored = dataclasses.replace(stored, replaceable=True)
                tensors.append(_unblocked(stored, block()) if name in blocked else stored)
        known.update((item.name, item) for item in tensors[start:])
    outputs = [*tapping.outputs(), *(name for name in graph.outputs if name in tapping.feeds)]
    return Tapped(
        tensors, outputs, tapping.failed, functools.partial(_module_of, graph), tapping=tapping, block=block
    )


def _module_of(graph: Graph, name: str) -> str | None:
    return (node := graph.node(name)) and naming.module_of(node)


def _describe(tapping: Tapping, node: onnx.NodeProto, name: str, inner: list[Traced]) -> Iterator[Traced]:
    value, kind = tapping.values.get(name), tapping.graph.kind(node)
    facts: dict[str, Any] = {
        "node": node.name,
        "op": node.op_type,
        "provider": tapping.placed.get(node.name),
    }
    # A further result, such as Dropout's mask, is no rearranged operand.
    further = Op.CACHES if Op.ATTENDS in kind else kind & ~Op.REARRANGES
    facts["kind"] = kind if name == node.output[0] else further
    used = {parent for item in inner for parent in item.parents or ()}
    direct = (read for read in tapping.graph.reads[node.name] if read not in used)
    facts["parents"] = (*(item.name for item in inner), *direct)
    if not isinstance(value, TensorFile):
        yield Traced(name, (0,), np.dtype(bool), functools.partial(np.zeros, 0), role="untapped", **facts)
    if isinstance(value, TensorFile) or name in tapping.graph.outputs:
        for part, tensor in flatten({name: value}).items():
            yield Traced(part, tensor.shape, tensor.dtype, tensor.read, **facts)


def _blocked(graph: Graph) -> set[str]:
    """Return the values that are in NCHWc; ordinary nodes carry that layout up to a ReorderOutput."""
    found: set[str] = set()
    for node in graph.nodes:
        carries = node.domain == "com.microsoft.nchwc" or found.intersection(node.input)
        if carries and node.op_type not in ("ReorderOutput", "Shape"):
            found.update(node.output)
    return found


def _unblocked(stored: Traced, block: int) -> Traced:
    """onnxruntime reports a blocked tensor as [N, C, H, W] with C padded; give it its real shape."""
    shape = stored.shape
    if len(shape) == 4 and shape[1] % block == 0:
        shape = (shape[0], shape[1] // block, *shape[2:], block)
    if len(shape) != 5:
        return stored
    return dataclasses.replace(
        stored, read=lambda: stored.read().reshape(shape), shape=shape, layout="NC1HWC0"
    )


def _dequantized(stored: Traced, convert: Callable[[np.ndarray], np.ndarray]) -> Traced:
    return dataclasses.replace(stored, read=lambda: convert(stored.read()), dtype=np.dtype(np.float32))
