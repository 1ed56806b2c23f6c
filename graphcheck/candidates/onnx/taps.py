"""Runs a graph, unoptimized, with its values made outputs.

The idea: a runtime shows only outputs, so each value that is wanted is made one, which is to *tap* it. A
large graph is tapped in *windows*: runs of consecutive values, each computed from those of the ones before.

The invariant: a node that refuses the sample does not cost the values before it. Those are still gathered,
and the first such node is named.
"""

from __future__ import annotations

import collections
import dataclasses
import re
import tempfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from graphcheck.candidates.onnx import rounding
from graphcheck.errors import ProviderCrash, ProviderError
from graphcheck.graph.file import Graph, size_in_bytes
from graphcheck.runtime.client import TensorFile, Worker
from graphcheck.runtime.tensor_files import flatten
from graphcheck.tensors.trace import Op

# onnxruntime keeps every tapped value alive, so a larger graph is cut into windows of about this size.
WINDOW_BYTES = 192 << 20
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

    def tap_all(self, sizes: Collection[int] = ()) -> Tapping:
        """Tap every value, and return this. `sizes` are the bytes of the reference's results, a guide."""
        names = [name for name in self.worth_tapping() if name not in self.values]
        if self.worker.provider.compiles:
            pending = collections.deque([names])
        else:
            pending = collections.deque(_windows(self.graph, names, sizes))

        while pending:
            window = self._before_failure(pending.popleft())
            if not window:
                continue
            try:
                self.values |= self.run(window, resume=True)
            except ProviderError as error:
                refusing = self._refusing_node(error)
                if refusing is None or refusing == self.failed:
                    if self.failed:  # that node is the finding, and no more can be had
                        return self
                    raise
                # The runtime has an order of its own, so earlier nodes may refuse too. Halves find the first.
                middle = len(window) // 2 if self.failed else 0
                pending.appendleft(window[middle:])
                pending.appendleft(window[:middle])
                self.failed = refusing
        return self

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

    def run(self, names: list[str], *, resume: bool = False) -> dict[str, Any]:
        """Return some values, computed from the inputs or, with `resume`, from those tapped already."""
        given: dict[str, Any] = dict(self.feeds)
        if resume:
            given |= self.varying_tensors()
        given |= self.pinned

        nodes = self.graph.needed(names, given)
        path = self._save_part(nodes, names, given)
        with self.worker.open(
            path,
            data_dir=self.graph.data_dir,
            opt_level=self.opt_level,
            threads=self.threads,
            require_nodes=False,
        ) as session:
            for node in nodes:
                provider = session.provider_of(node.name)
                if provider:
                    self.placed[node.name] = provider
            return session.run({name: given[name] for name in session.inputs}, path.parent)

    def _save_part(self, nodes: list[onnx.NodeProto], outputs: list[str], given: Mapping[str, Any]) -> Path:
        """Write a model of some nodes, whose inputs are the `given` values that they read."""
        read = {name for node in nodes for name in self.graph.reads[node.name]}
        forms = {name: (given[name].dtype, given[name].shape) for name in read & given.keys()}
        model = self.graph.part(nodes, outputs, forms)
        if self.rounds:
            rounding.round_each_result(model.graph)
        path = Path(tempfile.mkdtemp(dir=self.scratch), "tapped.onnx")
        onnx.save_model(model, path)
        return path

    def varying_tensors(self) -> dict[str, TensorFile]:
        """Return the tapped values that a part of the graph can start from: no constants or sequences."""
        tensors = {}
        for name, value in self.values.items():
            if isinstance(value, TensorFile) and name in self.graph.varying:
                tensors[name] = value
        return tensors

    def outputs(self, values: Mapping[str, Any] | None = None) -> dict[str, TensorFile]:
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


def _windows(graph: Graph, names: list[str], sizes: Collection[int]) -> Iterator[list[str]]:
    """Yield the names in runs whose values and weights fit in memory. A node's results stay together."""
    bytes_per_value = _guess_bytes_per_value(sizes, len(names))
    window: list[str] = []
    value_bytes = 0
    weight_bytes = 0
    for name in names:
        node = graph.producer[name]
        is_full = value_bytes + bytes_per_value > WINDOW_BYTES or weight_bytes > _WINDOW_WEIGHT_BYTES
        if is_full and window and graph.producer[window[-1]] is not node:
            yield window
            window = []
            value_bytes = 0
            weight_bytes = 0

        window.append(name)
        if name in graph.varying:
            value_bytes += bytes_per_value
        for operand in graph.reads[node.name]:
            if operand in graph.weights:
                weight_bytes += size_in_bytes(graph.weights[operand])
    yield window


def _guess_bytes_per_value(sizes: Collection[int], count: int) -> int:
    """Return what to reckon for each of so many values, given the bytes of the reference's results.

    That is nothing where those fill half a window at most, as one window will then do.
    """
    total = sum(sizes)
    if 2 * total <= WINDOW_BYTES:
        return 0
    # One outlier, such as the logits, is let through.
    second_largest = min(sorted(sizes)[-2:])
    most_on_average = _VALUES_PER_RESULT * total // max(count, 1) + 1
    return min(max(second_largest, 1), most_on_average)
