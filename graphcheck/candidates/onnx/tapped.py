"""Makes a trace of a tapped graph: each value with its node, its operands and what its op does.

A value that was not tapped keeps its place in the trace, so that the wiring stays whole. Quantized integers
are read through their scales, and a tensor in onnxruntime's blocked layout gets its real shape.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping

import numpy as np
import onnx
from onnx import helper

from graphcheck.align.match.partner import glimpse_of_tensor, is_readable
from graphcheck.candidates.onnx import fused, windows
from graphcheck.candidates.onnx.taps import Tapping
from graphcheck.check.call.examination import Examination
from graphcheck.errors import ProviderCrash, ProviderError
from graphcheck.graph import arithmetic
from graphcheck.graph.file import Graph
from graphcheck.graph.names import module_of
from graphcheck.runtime import tensor_files
from graphcheck.runtime.shelf import Shelved
from graphcheck.tensors.trace import Op, Trace, Traced


@dataclasses.dataclass(kw_only=True)
class Tapped(Trace):
    """A trace whose graph is at hand."""

    tapping: Tapping
    block: Callable[[], int]  # gives the channel block of onnxruntime's NCHWc layout
    earlier: Tapped | None = None  # the run that this one goes on from

    def varies(self, tensor: Traced) -> bool:
        is_its_own = tensor.name in self.tapping.graph.varying or tensor.name in self.outputs
        return is_its_own and super().varies(tensor)

    def run_on(self, values: Mapping[str, np.ndarray]) -> Tapped | None:
        pinned = {**self.tapping.pinned, **values}
        stale = self._computed_from(set(values), but_not=set(pinned))
        still_valid = {name: value for name, value in self.tapping.values.items() if name not in stale}
        tapping = dataclasses.replace(self.tapping, values=still_valid, pinned=pinned, failed=None)
        sizes = [math.prod(tensor.shape) * tensor.dtype.itemsize for tensor in self.tensors]
        try:
            rerun = tap_all(tapping, self.block, sizes)
        except ProviderCrash:
            raise
        except ProviderError:  # the caller then reports what it has
            return None

        fresh = {tensor.name: tensor for tensor in rerun.tensors if tensor.name in stale}
        if tapping.failed or fresh.keys() != stale:
            return None
        tensors = [fresh.get(tensor.name, tensor) for tensor in self.tensors]
        return dataclasses.replace(self, tensors=tensors, failed=None, tapping=tapping, earlier=self)

    def _computed_from(self, sources: set[str], *, but_not: set[str]) -> set[str]:
        """Return the names of the tensors that depend on `sources`, by a way that avoids `but_not`."""
        names: set[str] = set()
        for tensor in self.tensors:
            reads_one = any(parent in names or parent in sources for parent in tensor.parents or ())
            if reads_one and tensor.name not in but_not:
                names.add(tensor.name)
        return names

    @property
    def is_of_one_run(self) -> bool:
        tensors = tensor_files.flatten(self.tapping.values).values()
        return not any(parcel.has_changed for parcel in windows.parcels_of(tensors))

    def keep(self, names: Iterable[str]) -> None:
        values = map(self.tapping.values.get, names)
        self.tapping.shelf.keep(value for value in values if isinstance(value, Shelved))

    def discard(self) -> None:
        self.tapping.shelf.discard(self.tapping.values)
        if self.earlier:
            self.earlier.discard()


def tapped_of(seen: Examination) -> Tapped:
    """Return the trace of an examined graph, as it is written."""
    assert seen.written is not None
    trace = seen.written.shadow.catalog.trace
    assert isinstance(trace, Tapped)
    return trace


def tap_all(tapping: Tapping, block: Callable[[], int], sizes: Collection[int]) -> Tapped:
    """Return the trace of all values, which are tapped for it.

    The aligner starts with a sample of every tensor. A window's are taken at once, while it is on disk.
    """
    builder = _TraceBuilder(tapping, block)
    for names in tapping.tap_all(sizes):
        if tapping.is_in_windows:
            builder.add_window([tapping.graph.producer[name] for name in names])
    return builder.finished()


def trace_of(tapping: Tapping, block: Callable[[], int]) -> Tapped:
    """Return the trace of what is tapped. `block` gives the channel block of onnxruntime's NCHWc layout."""
    return _TraceBuilder(tapping, block).finished()


class _TraceBuilder:
    """Describes a graph's tensors in order, as far as they have been tapped."""

    def __init__(self, tapping: Tapping, block: Callable[[], int]) -> None:
        self._tapping = tapping
        self._block = block
        self._describer = _ResultDescriber(tapping, block)
        self._tensors = [*_inputs(tapping), *_weights(tapping.graph)]
        self._by_name = {tensor.name: tensor for tensor in self._tensors}
        self._nodes_left = iter(tapping.graph.nodes)

    def add_window(self, nodes: list[onnx.NodeProto]) -> None:
        """Describe all up to the last of these nodes, and take samples of their own results."""
        own = {node.name for node in nodes}
        for node in self._nodes_left:
            self._add(node, sampled=node.name in own)
            if node.name == nodes[-1].name:
                return

    def finished(self) -> Tapped:
        """Return the trace, with the rest of the nodes."""
        for node in self._nodes_left:
            self._add(node, sampled=False)
        tapping = self._tapping
        passed_through = [name for name in tapping.graph.outputs if name in tapping.feeds]
        return Tapped(
            self._tensors,
            outputs=[*tapping.outputs(), *passed_through],
            failed=tapping.failed,
            module_of=functools.partial(_noted_module, tapping.graph),
            tapping=tapping,
            block=self._block,
        )

    def _add(self, node: onnx.NodeProto, *, sampled: bool) -> None:
        inner = list(fused.inside(node, self._by_name, self._tapping.placed.get(node.name)))
        results = self._describer.results_of(node, inner)
        if sampled:  # the results first, as bringing back an operand of the inner ones may displace them
            results = [_with_glimpse(tensor) for tensor in results]
            inner = [_with_glimpse(tensor) for tensor in inner]
        for tensor in (*inner, *results):
            self._tensors.append(tensor)
            self._by_name[tensor.name] = tensor


def _with_glimpse(tensor: Traced) -> Traced:
    if tensor.layout or not is_readable(tensor):
        return tensor
    return dataclasses.replace(tensor, glimpse=glimpse_of_tensor(tensor))


def _inputs(tapping: Tapping) -> list[Traced]:
    return [
        Traced(name, array.shape, array.dtype, array.view, role="input", parents=(), replaceable=True)
        for name, array in tapping.feeds.items()
    ]


def _weights(graph: Graph) -> list[Traced]:
    weights = []
    for name, weight in graph.weights.items():
        dtype = helper.tensor_dtype_to_np_dtype(weight.data_type)
        read = functools.partial(graph.weight, name)
        weights.append(Traced(name, tuple(weight.dims), dtype, read, role="constant", parents=()))
    return weights


def _noted_module(graph: Graph, node_name: str) -> str | None:
    """Return the module that the exporter noted for a node."""
    node = graph.node(node_name)
    return None if node is None else module_of(node)


class _ResultDescriber:
    """Describes the results of one graph's nodes, in the form that the reference's can be compared with."""

    def __init__(self, tapping: Tapping, block: Callable[[], int]) -> None:
        self._tapping = tapping
        self._graph = tapping.graph
        self._block = block
        self._dequantizers = arithmetic.dequantizers(tapping.graph)
        self._blocked = _blocked_values(tapping.graph)

    def results_of(self, node: onnx.NodeProto, inner: list[Traced]) -> list[Traced]:
        """Return a node's results, given the `inner` ones that it computes on the way to them."""
        kind = self._graph.kind(node)
        names = [name for name in node.output if name]
        if Op.ATTENDS in kind:  # an attention fills its cache before it reads it
            names.reverse()
        own_sum = fused.sum_of(node)
        names.sort(key=lambda name: name != own_sum)
        described = functools.partial(
            Traced,
            node=node.name,
            op=node.op_type,
            provider=self._tapping.placed.get(node.name),
            parents=self._parents(node, inner),
        )

        results = []
        for name in names:
            own_kind = kind if name == node.output[0] else _kind_of_further_result(kind)
            describe = functools.partial(described, kind=own_kind)
            if own_sum and name != own_sum:
                describe = functools.partial(describe, parents=(own_sum, *fused.weights_of_norm(node)))
            for tensor in self._as_stored(name, describe):
                results.append(self._comparable(tensor, name))
        return results

    def _parents(self, node: onnx.NodeProto, inner: list[Traced]) -> tuple[str, ...]:
        """Return the names of a node's inner results, and of the operands that none of those reads."""
        read_inside = {parent for tensor in inner for parent in tensor.parents or ()}
        read_directly = [name for name in self._graph.reads[node.name] if name not in read_inside]
        return (*(tensor.name for tensor in inner), *read_directly)

    def _as_stored(self, name: str, described: Callable[..., Traced]) -> list[Traced]:
        """Return a value's tensor, or else a mark of its place and, for an output, a sequence's members."""
        tensor = self._tapping.tensor(name)
        if tensor is not None:
            return [described(name, tensor.shape, tensor.dtype, tensor.read)]

        tensors = [described(name, (0,), np.dtype(bool), functools.partial(np.zeros, 0), role="untapped")]
        if name in self._graph.outputs:
            for member_name, member in tensor_files.flatten({name: self._tapping.values.get(name)}).items():
                tensors.append(described(member_name, member.shape, member.dtype, member.read))
        return tensors

    def _comparable(self, tensor: Traced, name: str) -> Traced:
        """Return a tensor of the value `name` in floats, and in its real shape.

        Only one that is read just as the graph has it can be replaced.
        """
        is_tapped = tensor.role == "result"
        is_blocked = name in self._blocked
        if is_tapped and name in self._dequantizers and name not in self._graph.outputs:
            tensor = _dequantized(tensor, self._dequantizers[name])
        elif is_tapped and tensor.name == name and not is_blocked:
            tensor = dataclasses.replace(tensor, replaceable=True)
        return _in_blocked_shape(tensor, self._block()) if is_blocked else tensor


def _kind_of_further_result(kind: Op) -> Op:
    """Return what a node does for a result after its first. Dropout's mask is no rearranged operand."""
    if kind & (Op.ATTENDS | Op.RECURS):
        return Op.CACHES
    return kind & ~Op.REARRANGES


def _blocked_values(graph: Graph) -> set[str]:
    """Return the values that are in NCHWc. Ordinary nodes carry that layout up to a ReorderOutput."""
    blocked: set[str] = set()
    for node in graph.nodes:
        works_in_blocks = node.domain == "com.microsoft.nchwc" or blocked.intersection(node.input)
        if works_in_blocks and node.op_type not in ("ReorderOutput", "Shape"):
            blocked.update(node.output)
    return blocked


def _in_blocked_shape(tensor: Traced, block: int) -> Traced:
    """Return a blocked tensor in its real shape. onnxruntime reports it as [N, C, H, W], with C padded."""
    shape = tensor.shape
    if len(shape) == 4 and shape[1] % block == 0:
        batch, channels, height, width = shape
        shape = (batch, channels // block, height, width, block)
    if len(shape) != 5:
        return tensor
    return dataclasses.replace(
        tensor, read=lambda: tensor.read().reshape(shape), shape=shape, layout="NC1HWC0"
    )


def _dequantized(tensor: Traced, dequantize: Callable[[np.ndarray], np.ndarray]) -> Traced:
    return dataclasses.replace(tensor, read=lambda: dequantize(tensor.read()), dtype=np.dtype(np.float32))
