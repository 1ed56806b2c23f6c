"""An ONNX file as the reference: each node is one step, run alone and unoptimized on the CPU."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper

from graphcheck import progress
from graphcheck.errors import RunError, TimedOut, first_line
from graphcheck.graph import unrolling
from graphcheck.graph.file import Graph, bodies
from graphcheck.graph.names import module_of
from graphcheck.reference.sampling import glimpse_of
from graphcheck.reference.sites import place_in
from graphcheck.reference.tape import Site, Tape, Value, repeating
from graphcheck.runtime import in_process, messages
from graphcheck.tensors.convert import to_numpy, to_torch
from graphcheck.tensors.trace import Op

_MOVES = Op.REARRANGES | Op.EXPANDS | Op.CONSTANT | Op.MEASURES


def record(runner: NodeRunner, feeds: Mapping[str, np.ndarray]) -> Tape:
    """Run a graph node by node."""
    flat = unrolling.unrolled(runner.graph, lambda asking, _: _results(_recorded(asking, feeds, runner)))
    return _recorded(flat, feeds, runner)


def _results(tape: Tape) -> dict[str, np.ndarray]:
    return {value.name: result for value, result in zip(tape.outputs, tape.results, strict=True)}


def _recorded(graph: Graph, feeds: Mapping[str, np.ndarray], runner: NodeRunner) -> Tape:
    tape, known, held = Tape(), dict[str, Value](), dict[str, Any]()
    for name, array in feeds.items():
        held[name] = to_torch(array)
        known[name] = tape.add_value(held[name], data=held[name], name=name, dynamic=True)
        tape.inputs.append(known[name])
    last_read = {name: node.name for node in graph.nodes for name in graph.reads[node.name]}
    for node in graph.needed(graph.outputs, feeds):
        progress.at_layer("recording the reference", node.name)
        names = list(dict.fromkeys(graph.reads[node.name]))
        for name in names:
            if name not in known:
                held[name] = runner.weight(graph, name)
                known[name] = tape.add_value(held[name], data=held[name], name=name.replace(".", "_"))
        run: Any = functools.partial(runner.run, node, names)
        try:
            results = run([held[name] for name in names], False)
        except TimedOut:
            raise
        except Exception as error:
            advice = "give inputs that it accepts with --inputs, or a float32 file as the reference."
            if messages.unregistered_op(str(error)):
                advice = messages.NAME_THE_LIBRARY
            cause = f"The reference {graph.given} fails at node {node.name} on the CPU: {first_line(error)}"
            raise RunError(cause, advice) from error
        kind = graph.kind(node)
        draws = Op.DRAWS in kind
        if draws or Op.MEASURES in kind:  # a shape does not depend on any element
            run, names = repeating(results), names if draws else []
        inputs, moves = [known[name] for name in names], bool(kind & _MOVES)
        step = tape.add_step(node.op_type, _site(node), inputs, run, results, moves=moves, draws=draws)
        for name, value, result in zip(filter(None, node.output), step.outputs, results, strict=True):
            known[name], held[name], value.name = value, result, name
            value.glimpse = None if value.opaque else glimpse_of(result)
        for name in graph.reads[node.name]:
            if last_read[name] == node.name and name not in graph.outputs:
                held.pop(name, None)
    for name in graph.outputs:
        if isinstance(held.get(name), torch.Tensor):
            tape.add_output(name, known[name], held[name], to_numpy(held[name]))
    return tape


def runs(graph: Graph, feeds: Mapping[str, np.ndarray], count: int) -> Iterator[list[np.ndarray]]:
    """Run the whole graph again and again, for its random draws."""
    run = whole(graph)
    for _ in range(count):
        yield run(feeds)


def whole(graph: Graph) -> Callable[[Mapping[str, np.ndarray]], list[np.ndarray]]:
    """Return a function that runs the graph in one piece, with the kernels that `record` uses."""
    session = _frugal_sessions().open(str(graph.path))
    may_loop = any(map(bodies, graph.nodes))

    def run(feeds: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        if may_loop:
            results = in_process.run_limited(session, None, feeds, f"The reference {graph.given}")
        else:
            results = session.run(None, feeds)
        return [result for result in results if isinstance(result, np.ndarray)]

    return run


def _frugal_sessions() -> in_process.Sessions:
    sessions = in_process.Sessions()
    sessions.settings.enable_cpu_mem_arena = False
    sessions.settings.intra_op_num_threads = 1  # each session would have a pool of its own
    return sessions


class NodeRunner:
    """Keeps a session for each distinct kind of node; weights are inputs, so that layers share one.

    The tapes of all samples share those sessions, and one copy of each weight.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._weights: dict[str, Any] = {}
        self._opener = _frugal_sessions()
        self._sessions: dict[object, Any] = {}

    def weight(self, graph: Graph, name: str) -> Any:
        """Read one of `graph`, which is this one or its unrolled form on some sample."""
        if graph.weights[name] is not self.graph.weights.get(name):
            return to_torch(graph.weight(name))
        if name not in self._weights:
            self._weights[name] = to_torch(graph.weight(name))
        return self._weights[name]

    def run(self, node: onnx.NodeProto, names: list[str], tensors: list[Any], wide: bool) -> list[Any]:
        if wide:
            raise TypeError("most of onnxruntime's kernels have no float64 form")
        if node.op_type == "Constant" and (constant := self.graph.constant(node.output[0])) is not None:
            return [to_torch(constant)]
        arrays = [t if isinstance(t, list) else np.asarray(to_numpy(t), order="C") for t in tensors]
        alone = onnx.NodeProto(op_type=node.op_type, domain=node.domain, attribute=node.attribute)
        outer = set(names) - set(node.input)  # a branch reads these by their own names
        local = {name: name if outer else f"in{index}" for index, name in enumerate(names)}
        alone.input.extend(local.get(name, "") for name in node.input)
        alone.output.extend(name and f"out{index}" for index, name in enumerate(node.output))
        inputs = [_declare(local[name], array) for name, array in zip(names, arrays, strict=True)]
        graph = helper.make_graph(
            [alone], "node", inputs, [onnx.ValueInfoProto(name=n) for n in alone.output if n]
        )
        key = graph.SerializeToString()
        if key not in self._sessions:
            source = self.graph.model
            model = helper.make_model(graph, opset_imports=source.opset_import, ir_version=source.ir_version)
            self._sessions[key] = self._opener.open(model.SerializeToString())
        feeds = dict(zip(local.values(), arrays, strict=True))
        if bodies(node):  # any other node ends, and needs no timer
            what = f"The {node.op_type} node {node.name} of the reference {self.graph.given}"
            results = in_process.run_limited(self._sessions[key], None, feeds, what)
        else:
            results = self._sessions[key].run(None, feeds)
        return [to_torch(r) if isinstance(r, np.ndarray) else r for r in results]


def _declare(name: str, array: Any) -> onnx.ValueInfoProto:
    if isinstance(array, list):
        dtype = array[0].dtype if array else np.dtype(np.float32)
        return helper.make_tensor_sequence_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), None)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), None)


def _site(node: onnx.NodeProto) -> Site:
    """Take the module and line from what the exporter left behind; a node is otherwise its own module."""
    notes = {entry.key: entry.value for entry in node.metadata_props}
    file, line = place_in(notes.get("pkg.torch.onnx.stack_trace", ""))
    file = file and file.replace("\\", "/").rpartition("/")[2]  # a data file never makes us read a path
    return Site(module_of(node) or node.name, file and f"<onnx>/{file}", line)
