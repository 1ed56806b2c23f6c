"""Runs a graph, unoptimized, with its values made outputs.

The idea: a runtime shows only outputs, so each value that is wanted is made one, which is to *tap* it. A
large graph is tapped in *windows*: runs of consecutive values, each computed from those of the ones before.
The values lie on the job's shelf, which may drop them; `windows` then computes them again.

The invariant: a node that refuses the sample does not cost the values before it. Those are still gathered,
and the first such node is named.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from graphcheck.candidates.onnx import windows
from graphcheck.candidates.onnx.windows import Border, Borders, PartRunner, TappedWindow
from graphcheck.errors import ProviderCrash, ProviderError
from graphcheck.graph.file import Graph, size_in_bytes
from graphcheck.runtime.client import Session, TensorFile, Worker
from graphcheck.runtime.shelf import Shelf, Shelved
from graphcheck.runtime.tensor_files import flatten
from graphcheck.tensors.lazy import LazyTensor
from graphcheck.tensors.trace import Op

# onnxruntime keeps every tapped value alive, so a larger graph is cut into windows of about this size.
WINDOW_BYTES = 192 << 20
_WINDOW_SHARE = 1 / 5  # of the disk's budget, where that is less
_MOST_WINDOW_SHARE = 1 / 3  # sizes are guessed, and a window that turns out larger than this is cut again
_WINDOW_WEIGHT_BYTES = 512 << 20  # a session holds a packed copy of each weight
_VALUES_PER_RESULT = 4  # a graph holds up to so many times the bytes of torch's results
_LARGEST_CONSTANT = 1 << 20  # results computed from larger weights alone are not worth a copy
_FAILED_NODE = re.compile(r"Name:'(.*?)' Status|Node \((.*?)\) Op \(")  # onnxruntime's two ways to name one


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
    values: dict[str, Any] = dataclasses.field(default_factory=dict)  # those tapped so far, by name
    placed: dict[str, str] = dataclasses.field(default_factory=dict)  # the provider that ran each node
    failed: str | None = None  # the first node that refused this sample
    pinned: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)  # what readers get instead

    def __post_init__(self) -> None:
        self.shelf = Shelf.of(self.scratch)
        self.is_in_windows = False  # more than one
        self._runner = PartRunner(
            self.graph, self.worker, self.shelf, self.opt_level, self.threads, self.rounds
        )
        self._borders = Borders()
        self._read_later: dict[str, Shelved] = {}  # the values that cross the last border

    def worth_tapping(self) -> list[str]:
        """Return the names of the values to tap, in order."""
        graph = self.graph
        names = [name for node in graph.nodes for name in node.output if name]
        if self.worker.provider.compiles:
            # A compiler folds sizes away, and OpenVINO refuses a graph whose output is a constant.
            tappable = (graph.varying & _made_from_elements(graph)) - _inside_quantized_units(graph)
        else:
            tappable = set(names) - _heavy_constants(graph)
        tappable.update(graph.outputs)
        return [name for name in names if name in tappable]

    def tap_all(self, sizes: Collection[int] = ()) -> Iterator[list[str]]:
        """Tap every value, and yield the names in each window while its values are on disk.

        `sizes` are the bytes of the reference's results, a guide.
        """
        names = [name for name in self.worth_tapping() if name not in self.values]
        if self.worker.provider.compiles:
            pending = collections.deque([names])
        else:
            guess = _guess_bytes_per_value(sizes, len(names), self._window_bytes)
            guesses = {name: guess if name in self.graph.varying else 0 for name in names}
            pending = collections.deque(_windows(self.graph, guesses, self._window_bytes))

        while pending:
            self.is_in_windows = self.is_in_windows or len(pending) > 1
            window = self._before_failure(pending.popleft())
            if not window:
                continue
            try:
                pieces = self._tap(window)
            except ProviderError as error:
                refusing = self._refusing_node(error)
                if refusing is None or refusing == self.failed:
                    if self.failed:  # that node is the finding, and no more can be had
                        return
                    raise
                # The runtime has an order of its own, so earlier nodes may refuse too. Halves find the first.
                middle = len(window) // 2 if self.failed else 0
                pending.appendleft(window[middle:])
                pending.appendleft(window[:middle])
                self.failed = refusing
                continue
            if pieces:
                pending.extendleft(reversed(pieces))
            else:
                yield window

    @property
    def _window_bytes(self) -> int:
        return min(WINDOW_BYTES, int(_WINDOW_SHARE * self.shelf.budget))

    def _tap(self, names: list[str]) -> list[list[str]]:
        """Tap some values, from those tapped already; or return them in pieces, if they are too large."""
        graph, shelf = self.graph, self.shelf
        given: dict[str, Any] = {**self.feeds, **self.varying_tensors(), **self.pinned}
        nodes = graph.needed(names, given)
        read = {name: given[name] for node in nodes for name in graph.reads[node.name] if name in given}
        end = self._positions[graph.producer[names[-1]].name]
        passing = self._read_after(end, {**self._read_later, **read})
        needed = windows.parcels_of(passing.values())
        windows.bring_back(list(read.values()))

        compiles = self.worker.provider.compiles
        with self._runner.session(nodes, names, read, self.worker) as session:
            self._note_providers(nodes, session)
            operands = {name: read[name] for name in session.inputs}
            wanted = self._borders.wanted(len(self._borders), shelf.budget)
            sizes = shelf.compute(session, operands, needed=needed, wanted=wanted)
            if not compiles and sum(sizes.values()) > _MOST_WINDOW_SHARE * shelf.budget:
                pieces = list(_windows(graph, sizes, self._window_bytes))
                if len(pieces) > 1:
                    return pieces
            # A compiler takes minutes for a graph, and need not choose the same kernels twice.
            repeatable = not compiles and not any(Op.DRAWS in graph.kind(node) for node in nodes)
            parcels = shelf.store(
                session, sizes, apart=self.is_in_windows, repeatable=repeatable, needed=needed
            )

        window = TappedWindow(
            self._runner, nodes, names, operands, parcels, self._borders, len(self._borders)
        )
        values = shelf.tensors(parcels, window)
        self.values |= values
        self._read_later = passing | self._read_after(end, values)
        self._borders.append(Border.of(windows.parcels_of(self._read_later.values())))
        self._borders.outputs += windows.parcels_of(values.get(name) for name in graph.outputs)
        return []

    @functools.cached_property
    def _positions(self) -> dict[str, int]:
        """The place of each node in the graph's order."""
        return {node.name: position for position, node in enumerate(self.graph.nodes)}

    @functools.cached_property
    def _last_readers(self) -> dict[str, int]:
        """For each value that a window can start from, the place of the last node that reads it."""
        last_readers = {}
        for position, node in enumerate(self.graph.nodes):
            for name in self.graph.varying.intersection(self.graph.reads[node.name]):
                last_readers[name] = position
        return last_readers

    def _read_after(self, position: int, values: Mapping[str, Any]) -> dict[str, Shelved]:
        """Return those of some tapped values that a node after this place reads."""
        later = {}
        for name, value in values.items():
            if isinstance(value, Shelved) and self._last_readers.get(name, position) > position:
                later[name] = value
        return later

    def _refusing_node(self, error: ProviderError) -> str | None:
        """Return the name of the graph's node that an error is about, unless the provider crashed."""
        match = _FAILED_NODE.search(error.cause)
        if match is None or isinstance(error, ProviderCrash):
            return None
        node = self.graph.node(match[1] or match[2])
        return None if node is None else node.name

    def _before_failure(self, names: list[str]) -> list[str]:
        """Return those of some values that are computed before the node that refused the sample."""
        if self.failed is None:
            return names
        earlier: set[str] = set()
        for node in self.graph.nodes:
            if node.name == self.failed:
                break
            earlier.update(node.output)
        return [name for name in names if name in earlier]

    def run(self, names: list[str]) -> dict[str, Any]:
        """Return some values, computed from the inputs. Their file is the caller's, and not on the shelf."""
        given = {**self.feeds, **self.pinned}
        nodes = self.graph.needed(names, given)
        with self._runner.session(nodes, names, given, self.worker) as session:
            self._note_providers(nodes, session)
            return session.run({name: given[name] for name in session.inputs}, self.scratch)

    def _note_providers(self, nodes: list[onnx.NodeProto], session: Session) -> None:
        for node in nodes:
            provider = session.provider_of(node.name)
            if provider:
                self.placed[node.name] = provider

    def tensor(self, name: str) -> LazyTensor | None:
        """Return a value if it was tapped, and is no sequence."""
        value = self.values.get(name)
        return value if isinstance(value, Shelved | TensorFile) else None

    def varying_tensors(self) -> dict[str, LazyTensor]:
        """Return the tapped values that a part of the graph can start from: no constants or sequences."""
        tensors = {}
        for name in self.values:
            tensor = self.tensor(name)
            if tensor is not None and name in self.graph.varying:
                tensors[name] = tensor
        return tensors

    def outputs(self, values: Mapping[str, Any] | None = None) -> dict[str, LazyTensor]:
        """Return the graph's own outputs, as far as they are among `values` or else the tapped ones."""
        if values is None:
            values = self.values
        return flatten({name: values.get(name) for name in self.graph.outputs})


def _heavy_constants(graph: Graph) -> set[str]:
    """Return the large weights, and the constants that are computed from them."""
    heavy = {name for name, weight in graph.weights.items() if size_in_bytes(weight) > _LARGEST_CONSTANT}
    for node in graph.nodes:
        if heavy.intersection(graph.reads[node.name]):
            heavy.update(name for name in node.output if name not in graph.varying)
    return heavy


def _made_from_elements(graph: Graph) -> set[str]:
    """Return the values that depend on a random draw or on an input's elements, and not just its sizes."""
    names = {port.name for port in graph.inputs}
    for node in graph.nodes:
        kind = graph.kind(node)
        has_elements = Op.DRAWS in kind or names.intersection(graph.reads[node.name])
        if has_elements and Op.MEASURES not in kind:
            names.update(node.output)
    return names


def _inside_quantized_units(graph: Graph) -> set[str]:
    """Return the floats within each DequantizeLinear, op and QuantizeLinear.

    A compiler takes the three as one unit, which a tap inside would break.
    """
    names = set()
    for node in graph.nodes:
        if node.op_type == "DequantizeLinear":
            names.add(node.output[0])
        elif node.op_type == "QuantizeLinear":
            names.add(node.input[0])
    return names


def _windows(graph: Graph, sizes: Mapping[str, int], most_bytes: int) -> Iterator[list[str]]:
    """Yield values of these sizes in runs that fit, with their weights. A node's results stay together."""
    window: list[str] = []
    value_bytes = 0
    weight_bytes = 0
    for name, size in sizes.items():
        node = graph.producer[name]
        is_full = value_bytes + size > most_bytes or weight_bytes > _WINDOW_WEIGHT_BYTES
        if is_full and window and graph.producer[window[-1]] is not node:
            yield window
            window = []
            value_bytes = 0
            weight_bytes = 0

        window.append(name)
        value_bytes += size
        for operand in graph.reads[node.name]:
            if operand in graph.weights:
                weight_bytes += size_in_bytes(graph.weights[operand])
    yield window


def _guess_bytes_per_value(sizes: Collection[int], count: int, window_bytes: int) -> int:
    """Return what to reckon for each of so many values, given the bytes of the reference's results.

    That is nothing where those fill half a window at most, as one window will then do.
    """
    total = sum(sizes)
    if 2 * total <= window_bytes:
        return 0
    # One outlier, such as the logits, is let through.
    second_largest = min(sorted(sizes)[-2:])
    most_on_average = _VALUES_PER_RESULT * total // max(count, 1) + 1
    return min(max(second_largest, 1), most_on_average)
