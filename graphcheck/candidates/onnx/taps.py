"""Runs a graph, unoptimized, with its values made outputs."""

from __future__ import annotations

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
