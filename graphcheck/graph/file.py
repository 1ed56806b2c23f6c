"""An ONNX file from anyone, as a light skeleton whose weights stay on disk."""

from __future__ import annotations

import collections
import functools
import graphlib
import math
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper, helper, inliner, numpy_helper

from graphcheck.errors import InputError, first_line
from graphcheck.files import StrPath
from graphcheck.graph import links
from graphcheck.graph.ops import kind_of
from graphcheck.graph.weight_arrays import WeightArrays
from graphcheck.loading import look_alikes
from graphcheck.tensors.port import Port
from graphcheck.tensors.trace import Op

_PAGE = 4096  # larger weights move to a file, each at the start of a page so that it can be mapped
_LARGEST_FILE = 2**31  # protobuf's limit


class Graph:
    """A model with its functions inlined and its nodes in order, each with a name of its own."""

    def __init__(self, path: StrPath, scratch: Path, *, data_dir: Path | None = None) -> None:
        """`data_dir` is that of another graph, whose external data this one shares."""
        self.given = Path(path)  # where the user keeps it
        self.model, self.data_dir, self.path = _skeleton(self.given, scratch, data_dir)
        graph = self.model.graph
        self.weights = {tensor.name: tensor for tensor in graph.initializer}
        self._arrays = WeightArrays(self.data_dir)
        sparse = {tensor.values.name for tensor in graph.sparse_initializer}
        self.inputs = [_port(v) for v in graph.input if v.name not in self.weights and v.name not in sparse]
        self.outputs = [value.name for value in graph.output]
        nodes = _in_order(list(graph.node), self.given)
        taken: set[str] = set()
        for position, node in enumerate(nodes):
            if not node.name or node.name in taken:
                node.name = f"{node.op_type}#{position}"
            taken.add(node.name)
        self.index(nodes)

    def index(self, nodes: list[onnx.NodeProto]) -> None:
        """Make these the graph's nodes, less those that feed no output and so prove nothing about one."""
        self._by_name = {node.name: node for node in nodes}
        self._order = {node.name: position for position, node in enumerate(nodes)}
        self.reads = {node.name: list(reads(node)) for node in nodes}
        self.producer = {name: node for node in nodes for name in node.output if name}
        self.nodes = self.needed(self.outputs, ())
        vars(self).pop("varying", None)

    def every_node(self) -> Iterator[onnx.NodeProto]:
        """Yield the nodes, and those of their branches and bodies."""
        pending = collections.deque(self.nodes)
        while pending:
            yield (node := pending.popleft())
            pending += (inner for body in bodies(node) for inner in body.node)

    @functools.cached_property
    def varying(self) -> set[str]:
        """The values that depend on an input or a random draw."""
        found = {port.name for port in self.inputs}
        for node in self.nodes:
            if Op.DRAWS in self.kind(node) or found.intersection(self.reads[node.name]):
                found.update(filter(None, node.output))
        return found

    def weight(self, name: str) -> np.ndarray:
        """Read an initializer. Do not write to it."""
        return self._arrays.read(self.weights[name])

    def constant(self, name: str) -> np.ndarray | None:
        """Read an initializer or a Constant node's tensor; None for any other value."""
        node = self.producer.get(name)
        if node is not None and node.op_type == "Identity":
            return self.constant(node.input[0])
        if node is not None and node.op_type == "Constant" and node.attribute[0].name == "value":
            return numpy_helper.to_array(node.attribute[0].t, str(self.data_dir))
        return self.weight(name) if name in self.weights else None

    def kind(self, node: onnx.NodeProto) -> Op:
        """Return what a node does; its mode and its bodies count too."""
        if node.op_type == "Dropout":
            ratio, mode = (self.constant(name) if name else 0 for name in [*node.input, "", ""][1:3])
            if mode is None:  # an input decides
                return Op.DRAWS
            return Op.DRAWS | Op.TRAINING if mode and (ratio != 0 or not node.input[1]) else Op.REARRANGES
        kind = kind_of(node.op_type)
        if node.op_type == "BatchNormalization" and any(node.output[1:]):  # its running statistics
            return kind | Op.TRAINING
        for inner in (n for body in bodies(node) for n in body.node) if Op.BRANCHES in kind else ():
            kind |= self.kind(inner) & (Op.DRAWS | Op.TRAINING)
        return kind

    def needed(self, outputs: Iterable[str], have: Iterable[str]) -> list[onnx.NodeProto]:
        """Return the nodes that compute `outputs` from the values at hand, in order."""
        known, pending, found = set(have), list(outputs), set()
        while pending:
            name = pending.pop()
            node = None if name in known else self.producer.get(name)
            if node is not None and node.name not in found:
                found.add(node.name)
                pending += self.reads[node.name]
        return sorted((self._by_name[name] for name in found), key=lambda node: self._order[node.name])

    def node(self, name: str) -> onnx.NodeProto | None:
        return self._by_name.get(name)

    @staticmethod
    def is_numbered(node: onnx.NodeProto) -> bool:
        """Say whether a node has the name that it got here, for want of one of its own."""
        return node.name.startswith(f"{node.op_type}#")

    def part(
        self,
        nodes: list[onnx.NodeProto],
        outputs: Iterable[str],
        given: Mapping[str, tuple[np.dtype, tuple[int, ...]]],
    ) -> onnx.ModelProto:
        """Return a model of these nodes. Its inputs are the `given` values that they read."""
        made = {name for node in nodes for name in node.output}
        outputs = list(outputs)
        read = dict.fromkeys([*(name for node in nodes for name in self.reads[node.name]), *outputs])
        inputs = [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(given[name][0]), given[name][1]
            )
            for name in read
            if name in given and name not in made
        ]
        weights = [self.weights[name] for name in read if name in self.weights and name not in given]
        sparse = [t for t in self.model.graph.sparse_initializer if t.values.name in read]
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(nodes, "part", inputs, results, weights, sparse_initializer=sparse)
        version = max(self.model.ir_version, 4)  # before 4, every initializer had to be an input too
        return helper.make_model(graph, opset_imports=self.model.opset_import, ir_version=version)


def reads(node: onnx.NodeProto) -> Iterator[str]:
    """Yield the values that a node reads, those that its branches and bodies take from outside included."""
    yield from filter(None, node.input)
    for body in bodies(node):
        own = {v.name for v in (*body.input, *body.initializer)} | {o for n in body.node for o in n.output}
        inner = [*(name for n in body.node for name in reads(n)), *(v.name for v in body.output)]
        yield from (name for name in inner if name not in own)


def bodies(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    """Return the branches or the body of a node."""
    return [body for a in node.attribute for body in ([a.g] if a.HasField("g") else a.graphs)]


def size_in_bytes(tensor: onnx.TensorProto) -> int:
    """Return what an initializer takes in memory."""
    return math.prod(tensor.dims) * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize


def _port(value: onnx.ValueInfoProto) -> Port:
    tensor = value.type.tensor_type
    if not tensor.elem_type:
        return Port(value.name, None, None)
    axes = tuple(d.dim_value if d.dim_value > 0 else d.dim_param or None for d in tensor.shape.dim)
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    return Port(value.name, dtype, axes if tensor.HasField("shape") else None)


def _check_present(path: Path) -> None:
    if not path.is_file():
        why = "is a folder" if path.is_dir() else "does not exist"
        raise InputError(f"{path} {why}.", "name an ONNX file.")
    if not 0 < path.stat().st_size < _LARGEST_FILE:
        look_alikes.refuse(path)
        why = "is over 2 GB, which an ONNX file cannot be" if path.stat().st_size else "is empty"
        raise InputError(f"{path} {why}.", "export it again; large weights go in external data.")


def _skeleton(path: Path, scratch: Path, data_dir: Path | None) -> tuple[onnx.ModelProto, Path, Path]:
    """Return the model without its large weights, the folder of those, and the file that a runtime loads."""
    _check_present(path)
    again = "export or copy it again."
    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except DecodeError as error:
        look_alikes.refuse(path)
        raise InputError(f"{path} is truncated, or is not an ONNX file.", again) from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.", "check its permissions.") from error
    if not model.graph.output or not model.opset_import:
        look_alikes.refuse(path)
        raise InputError(f"{path} is truncated, or holds no ONNX graph.", again)
    external = [
        *filter(external_data_helper.uses_external_data, external_data_helper._get_all_tensors(model))
    ]
    loadable = path
    if data_dir is None:
        for tensor in external:
            _check_data(path, tensor)
        loadable = links.without_links(path, external, scratch)
    folder = data_dir or loadable.parent
    large = [t for t in model.graph.initializer if t.ByteSize() > _PAGE and t.HasField("raw_data")]
    if large and not external:
        folder = Path(tempfile.mkdtemp(dir=scratch))
        _move_out(large, folder / "weights.data")
        del large
        model = onnx.load_model_from_string(model.SerializeToString())  # protobuf frees memory only so
    try:
        return (inliner.inline_local_functions(model) if model.functions else model), folder, loadable
    except Exception as error:
        raise InputError(f"The functions in {path} are malformed: {first_line(error)}", again) from error


def _check_data(path: Path, tensor: onnx.TensorProto) -> None:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = Path(entries.get("location", ""))
    if location.is_absolute() or ".." in location.parts:
        raise InputError(
            f"{path} keeps weights in {location}, outside its folder.", "save it again with its data."
        )
    data = path.parent / location
    step = f"copy the whole data file beside {path.name}."
    if not data.is_file():
        raise InputError(f"{path} keeps its weights in {data}, which does not exist.", step)
    numbers = [entries.get(key) or "0" for key in ("offset", "length")]
    if not all(map(str.isdecimal, numbers)) or sum(map(int, numbers)) > data.stat().st_size:
        raise InputError(f"{data} is truncated: it ends before the weight {tensor.name} of {path}.", step)


def _move_out(tensors: list[onnx.TensorProto], data: Path) -> None:
    with data.open("wb") as file:
        for tensor in tensors:
            offset = file.seek(-(-file.tell() // _PAGE) * _PAGE)
            length = file.write(tensor.raw_data)
            external_data_helper.set_external_data(tensor, data.name, offset, length)
            tensor.ClearField("raw_data")


def _in_order(nodes: list[onnx.NodeProto], path: Path) -> list[onnx.NodeProto]:
    maker = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    before = {i: [maker[name] for name in reads(node) if name in maker] for i, node in enumerate(nodes)}
    if all(parent < index for index, parents in before.items() for parent in parents):
        return nodes
    try:
        return [nodes[index] for index in graphlib.TopologicalSorter(before).static_order()]
    except graphlib.CycleError as error:
        raise InputError(f"The graph in {path} has a cycle.", "export it again.") from error
