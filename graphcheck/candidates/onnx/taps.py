"""Runs a graph, unoptimized, with its values made outputs."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import re
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from graphcheck.candidates.onnx import fused, rounding
from graphcheck.errors import ProviderCrash, ProviderError
from graphcheck.graph import arithmetic
from graphcheck.graph import names as naming
from graphcheck.graph.file import Graph, size_in_bytes
from graphcheck.runtime.client import TensorFile, Worker
from graphcheck.tensors.trace import Op, Trace, Traced

# onnxruntime keeps every tapped value alive, so a larger graph is cut into windows of about this size.
WINDOW_BYTES = 192 << 20
_WINDOW_WEIGHT_BYTES = 512 << 20  # a session holds a packed copy of each weight
_VALUES_PER_RESULT = 4  # a graph holds up to so many times the bytes of torch's results
_LARGEST_CONSTANT = 1 << 20  # results computed from larger weights alone are not worth a copy
_FAILED_NODE = re.compile(r"Name:'(.*?)' Status|Node \((.*?)\) Op \(")


@dataclasses.dataclass
class Tapping:
    """The values of one graph on one sample, gathered over one run or several."""

    graph: Graph
    feeds: Mapping[str, np.ndarray]
    worker: Worker
    scratch: Path
    opt_level: str = "none"
    threads: int | None = None
    rounds: bool = False  # each fp16 result, which the CPU provider would not
    values: dict[str, Any] = dataclasses.field(default_factory=dict)
    placed: dict[str, str] = dataclasses.field(default_factory=dict)
    failed: str | None = None  # the first node that refused this sample
    pinned: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)  # what readers get instead

    def worth_tapping(self) -> list[str]:
        """Return the values to tap, in order."""
        graph, compiles = self.graph, self.worker.provider.compiles
        heavy = {name for name, tensor in graph.weights.items() if size_in_bytes(tensor) > _LARGEST_CONSTANT}
        # A compiler takes DequantizeLinear, op, QuantizeLinear as one unit, which a tap inside would break.
        inside = {n.input[0] for n in graph.nodes if n.op_type == "QuantizeLinear"}
        inside |= {n.output[0] for n in graph.nodes if n.op_type == "DequantizeLinear"}
        # A compiler folds sizes away, and OpenVINO refuses a graph whose output is a constant.
        data = {port.name for port in graph.inputs}
        names = []
        for node in graph.nodes:
            kind = graph.kind(node)
            if Op.MEASURES not in kind and (data.intersection(graph.reads[node.name]) or Op.DRAWS in kind):
                data.update(node.output)
            for name in filter(None, node.output):
                if name not in graph.varying and (compiles or heavy.intersection(graph.reads[node.name])):
                    heavy.add(name)
                skipped = name in heavy or (compiles and (name in inside or name not in data))
                if name in graph.outputs or not skipped:
                    names.append(name)
        return names

    def tap_all(self, sizes: Collection[int] = ()) -> Tapping:
        """Tap every value; `sizes` are those of the reference's results in bytes, a guide to ours."""
        names = [name for name in self.worth_tapping() if name not in self.values]
        pending = [names] if self.worker.provider.compiles else list(self._windows(names, sizes))
        while pending:
            if not (window := self._before_failure(pending.pop(0))):
                continue
            try:
                self.values |= self.run(window, resume=True)
            except ProviderError as error:
                named = _FAILED_NODE.search(error.cause)
                node = named and self.graph.node(named[1] or named[2])
                if isinstance(error, ProviderCrash) or not node or node.name == self.failed:
                    if self.failed:
                        return self
                    raise
                # The runtime has an order of its own, so earlier nodes may refuse too. Halves find the first.
                middle = len(window) // 2 if self.failed else 0
                pending[:0] = [window[:middle], window[middle:]]
                self.failed = node.name
        return self

    def _before_failure(self, names: list[str]) -> list[str]:
        if self.failed is None:
            return names
        stop = next(i for i, node in enumerate(self.graph.nodes) if node.name == self.failed)
        earlier = {name for node in self.graph.nodes[:stop] for name in node.output}
        return [name for name in names if name in earlier]

    def _windows(self, names: list[str], sizes: Collection[int]) -> Iterator[list[str]]:
        graph, ranked = self.graph, sorted(sizes)
        # One outlier, such as the logits, is let through.
        each = 0 if sum(ranked) * 2 <= WINDOW_BYTES else max(ranked[-2:][0], 1)
        each = min(each, _VALUES_PER_RESULT * sum(ranked) // max(len(names), 1) + 1)
        window: list[str] = []
        activations = weights = 0
        for name in names:
            node = graph.producer[name]
            full = activations + each > WINDOW_BYTES or weights > _WINDOW_WEIGHT_BYTES
            if full and window and graph.producer[window[-1]] is not node:
                yield window
                window, activations, weights = [], 0, 0
            window.append(name)
            activations += each * (name in graph.varying)
            weights += sum(
                size_in_bytes(graph.weights[r]) for r in graph.reads[node.name] if r in graph.weights
            )
        yield window

    def run(self, names: list[str], *, resume: bool = False) -> dict[str, Any]:
        """Compute `names` from the inputs or, with `resume`, from the values that are tapped already."""
        have: dict[str, Any] = dict(self.feeds)
        if resume:
            have |= {
                n: v for n, v in self.values.items() if isinstance(v, TensorFile) and n in self.graph.varying
            }
        have |= self.pinned
        nodes = self.graph.needed(names, have)
        read = {name for node in nodes for name in self.graph.reads[node.name]}
        model = self.graph.part(nodes, names, {n: (have[n].dtype, have[n].shape) for n in read & have.keys()})
        if self.rounds:
            rounding.round_each_result(model.graph)
        path = Path(tempfile.mkdtemp(dir=self.scratch), "tapped.onnx")
        onnx.save_model(model, path)
        with self.worker.open(
            path,
            data_dir=self.graph.data_dir,
            opt_level=self.opt_level,
            threads=self.threads,
            require_nodes=False,
        ) as session:
            self.placed |= {node.name: where for node in nodes if (where := session.provider_of(node.name))}
            return session.run({name: have[name] for name in session.inputs}, path.parent)

    def outputs(self, values: Mapping[str, Any] | None = None) -> dict[str, TensorFile]:
        """Return the graph's own outputs, as far as they were computed."""
        values = self.values if values is None else values
        return flatten({name: values.get(name) for name in self.graph.outputs})

    def trace(self, block: Callable[[], int]) -> Tapped:
        """Describe every value; `block` gives the channel block of onnxruntime's NCHWc layout."""
        graph = self.graph
        tensors = [
            Traced(name, array.shape, array.dtype, array.view, role="input", parents=(), replaceable=True)
            for name, array in self.feeds.items()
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
            start, inner = len(tensors), list(fused.inside(node, known, self.placed.get(node.name)))
            tensors += inner
            # An attention fills its cache before it reads it.
            for name in filter(None, node.output[:: -1 if Op.ATTENDS in graph.kind(node) else 1]):
                for stored in self._describe(node, name, inner):
                    if name in scales and stored.role == "result" and name not in graph.outputs:
                        stored = _dequantized(stored, scales[name])
                    elif stored.role == "result" and stored.name == name and name not in blocked:
                        stored = dataclasses.replace(stored, replaceable=True)
                    tensors.append(_unblocked(stored, block()) if name in blocked else stored)
            known.update((item.name, item) for item in tensors[start:])
        outputs = [*self.outputs(), *(name for name in graph.outputs if name in self.feeds)]
        return Tapped(tensors, outputs, self.failed, self._module_of, tapping=self, block=block)

    def _module_of(self, name: str) -> str | None:
        return (node := self.graph.node(name)) and naming.module_of(node)

    def _describe(self, node: onnx.NodeProto, name: str, inner: list[Traced]) -> Iterator[Traced]:
        value, kind = self.values.get(name), self.graph.kind(node)
        facts: dict[str, Any] = {
            "node": node.name,
            "op": node.op_type,
            "provider": self.placed.get(node.name),
        }
        # A further result, such as Dropout's mask, is no rearranged operand.
        further = Op.CACHES if Op.ATTENDS in kind else kind & ~Op.REARRANGES
        facts["kind"] = kind if name == node.output[0] else further
        used = {parent for item in inner for parent in item.parents or ()}
        direct = (read for read in self.graph.reads[node.name] if read not in used)
        facts["parents"] = (*(item.name for item in inner), *direct)
        if not isinstance(value, TensorFile):
            yield Traced(name, (0,), np.dtype(bool), functools.partial(np.zeros, 0), role="untapped", **facts)
        if isinstance(value, TensorFile) or name in self.graph.outputs:
            for part, tensor in flatten({name: value}).items():
                yield Traced(part, tensor.shape, tensor.dtype, tensor.read, **facts)


@dataclasses.dataclass(kw_only=True)
class Tapped(Trace):
    """A trace whose graph is at hand."""

    tapping: Tapping
    block: Callable[[], int]
    earlier: Tapped | None = None  # the run that this one goes on from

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
        fresh = {item.name: item for item in tapping.trace(self.block).tensors if item.name in stale}
        if tapping.failed or fresh.keys() != stale:
            return None
        tensors = [fresh.get(item.name, item) for item in self.tensors]
        return dataclasses.replace(self, tensors=tensors, failed=None, tapping=tapping, earlier=self)

    def discard(self) -> None:
        discard(self.tapping.values)
        if self.earlier:
            self.earlier.discard()


def discard(values: Mapping[str, Any]) -> None:
    """Delete the files that hold these tensors."""
    for path in {tensor.path for tensor in flatten(values).values()}:
        with contextlib.suppress(PermissionError):  # Windows keeps a mapped file; it goes with its folder
            Path(path).unlink(missing_ok=True)


def flatten(values: Mapping[str, Any]) -> dict[str, TensorFile]:
    """Give each member of a sequence a name of its own, and drop what is no tensor."""
    flat: dict[str, TensorFile] = {}
    for name, value in values.items():
        if isinstance(value, list):
            flat |= {f"{name}[{index}]": item for index, item in enumerate(value)}
        elif value is not None:
            flat[name] = value
    return flat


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
