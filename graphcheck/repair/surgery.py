"""Edits of a graph, on onnx-ir. Each keeps the names of the values that it replaces."""

from __future__ import annotations

import contextlib
import itertools
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import version_converter
from onnx_ir.passes import common as passes

from graphcheck.errors import RunError, first_line
from graphcheck.graph.file import Graph
from graphcheck.graph.writing import INLINE_BYTES

_UNLISTED_WEIGHTS_VERSION = 4  # the IR version from which an initializer need not be an input


class Unfit(RunError):
    """A repair that cannot be made on this graph."""


# Loading and saving.


def load(graph: Graph) -> ir.Model:
    """Return a copy of a graph to edit; its weights stay on disk."""
    model = ir.from_proto(onnx.load_model_from_string(graph.model.SerializeToString()))
    ir.external_data.set_base_dir(model.graph, graph.data_dir)
    model.graph.sort()
    return model


def load_with_weights(graph: Graph) -> ir.Model:
    """Return the same with its weights in memory, for a caller that keeps arrays of them."""
    return ir.external_data.load_to_model(load(graph))


def as_proto(model: ir.Model) -> onnx.ModelProto:
    """Return a model with its weights inside, as onnxruntime's tools take it."""
    return ir.to_proto(ir.external_data.load_to_model(model))


def prune(model: ir.Model) -> None:
    """Put the nodes in order, and drop those that feed no output."""
    try:
        model.graph.sort()
    except ValueError as error:
        raise Unfit("the graph would have a cycle") from error
    passes.RemoveUnusedNodesPass()(model)


def prune_with_weights(model: ir.Model) -> None:
    """Prune a model, and drop the unread weights that branches keep, or that are listed as inputs too."""
    prune(model)
    for graph in model.graphs():
        for weight in list(graph.initializers.values()):
            if not (weight.uses() or weight.is_graph_output()):
                if weight.is_graph_input():
                    graph.inputs.remove(weight)
                del graph.initializers[weight.name]


def constants_of(model: ir.Model) -> Iterator[ir.Value]:
    """Yield the initializers of a model and of its branches."""
    for graph in model.graphs():
        yield from graph.initializers.values()


def save_in_new_folder(model: ir.Model, scratch: Path, name: str = "model.onnx") -> Path:
    """Prune a model, save it in a folder of its own, and return the path of its graph."""
    prune(model)
    model.ir_version = max(model.ir_version, _UNLISTED_WEIGHTS_VERSION)
    path = Path(tempfile.mkdtemp(dir=scratch), name)
    ir.save(model, path, "protobuf", f"{name}.data", INLINE_BYTES)
    return path


# Declared types and shapes.


def dtype_of(dtype: Any) -> ir.DataType:
    """Return ONNX's type for one of numpy's."""
    return ir.DataType.from_numpy(np.dtype(dtype))


def with_inferred_types(model: ir.Model) -> ir.Model:
    """Return the model with the type and the shape of each value, as far as ONNX can tell them."""
    return passes.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model).model


def declare_outputs(model: ir.Model, results: Mapping[str, np.ndarray]) -> ir.Model:
    """Return the model with its outputs declared to fit their right `results`.

    An output may have been declared with the type or the shape that a fault gave it.
    """
    for port in model.graph.outputs:
        if port.name not in results:
            continue
        result = results[port.name]
        dtype = dtype_of(result.dtype)
        both_are_floats = port.dtype and port.dtype.is_floating_point() and dtype.is_floating_point()
        if port.dtype != dtype and not both_are_floats:  # a file may choose the width of its floats
            port.dtype = dtype
        if port.shape is not None:
            port.shape = _shape_to_declare(model, port.shape, result.shape)
    return model


def _shape_to_declare(model: ir.Model, declared: ir.Shape, actual: tuple[int, ...]) -> ir.Shape:
    """Return a shape that fits an actual one, and leaves each axis free that may be dynamic."""
    if len(declared) == len(actual):
        sizes = []
        for declared_size, actual_size in zip(declared, actual, strict=True):
            sizes.append(actual_size if isinstance(declared_size, int) else declared_size)
        return ir.Shape(sizes)
    if all(port.shape is not None and port.shape.is_static() for port in model.graph.inputs):
        return ir.Shape(actual)
    return ir.Shape([None] * len(actual))


def free_sizes(model: ir.Model, shapes: Mapping[str, Sequence[tuple[int, ...]]]) -> None:
    """Drop the sizes that a frozen graph noted. `shapes` are those that each output is known to take.

    onnxruntime trusts a note on a tensor's shape, and folds it into the graph.
    """
    for node in model.graph:
        for value in node.outputs:
            if not value.is_graph_output():
                value.shape = None

    for port in model.graph.outputs:
        if port.shape is None:
            continue
        sizes = list(port.shape)
        known_shapes = [shape for shape in shapes.get(port.name, ()) if len(shape) == len(sizes)]
        for axis, size in enumerate(sizes):
            if isinstance(size, int) and any(shape[axis] != size for shape in known_shapes):
                sizes[axis] = ir.SymbolicDim(f"{port.name}_{axis}")
        port.shape = ir.Shape(sizes)


# Opsets.


def opset_of(model: ir.Model | onnx.ModelProto) -> int:
    """Return a model's version of the standard operators; 0 if it imports none of them."""
    if isinstance(model, ir.Model):
        versions = model.opset_imports
    else:
        versions = {opset.domain: opset.version for opset in model.opset_import}
    return versions.get("", versions.get("ai.onnx", 0))


def at_opset(model: ir.Model, opset: int) -> ir.Model:
    """Return the model in another version of the standard operators."""
    if opset_of(model) in (0, opset):
        return model
    try:
        converted = ir.from_proto(version_converter.convert_version(as_proto(model), opset))
    except (RuntimeError, ValueError, version_converter.ConvertError) as error:
        raise Unfit(f"opset {opset_of(model)} does not convert to {opset}: {first_line(error)}") from error
    least_ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    converted.ir_version = max(model.ir_version, least_ir_version)
    return converted


class Editor:
    """Adds to a model under names that it does not have yet."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.graph = model.graph
        # The values that the main graph came with, or those that have since taken their names.
        self._values = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
        self._taken_names = set(ir.convenience.create_value_mapping(model.graph))
        self._taken_names.update(node.name for node in model.graph.all_nodes())
        self._suffixes = itertools.count(1)
        self._destination: ir.Graph | list[ir.Node] = model.graph  # of new nodes

    def __getitem__(self, name: str) -> ir.Value:
        if name not in self._values:
            raise Unfit(f"{name} is no value of the main graph")
        return self._values[name]

    def fresh_name(self, wanted: str) -> str:
        """Reserve a name and return it, with a number after it if the wanted one is taken."""
        name = wanted
        while name in self._taken_names:
            name = f"{wanted}_{next(self._suffixes)}"
        self._taken_names.add(name)
        return name

    # New nodes and constants.

    def add(
        self,
        op: str,
        inputs: Sequence[ir.Value | None],
        like: str | None,
        results: int = 1,
        domain: str = "",
        **attributes: Any,
    ) -> ir.Value:
        """Append a node that is named after `like`, and return its first result."""
        name = self.fresh_name(f"{like}_{op}")
        node = ir.node(op, inputs, attributes, domain=domain, num_outputs=results, name=name)
        for value in node.outputs:
            value.name = self.fresh_name(f"{node.name}_output")
        self._destination.append(node)
        return node.outputs[0]

    @contextlib.contextmanager
    def apart(self) -> Iterator[list[ir.Node]]:
        """Gather the nodes that the block adds, for another place than the end of the main graph."""
        nodes: list[ir.Node] = []
        destination_before = self._destination
        self._destination = nodes
        yield nodes
        self._destination = destination_before

    @contextlib.contextmanager
    def beside(self, node: ir.Node) -> Iterator[None]:
        """Put the nodes that the block adds in the graph or branch of another. `prune` orders them."""
        with self.apart() as nodes:
            yield
        node.graph.insert_before(node, nodes)

    def constant(self, array: np.ndarray, name: str) -> ir.Value:
        """Add an initializer, and return it."""
        name = self.fresh_name(name)
        value = ir.val(name, const_value=ir.tensor(array, name=name))
        value.dtype = dtype_of(array.dtype)
        value.shape = ir.Shape(array.shape)
        self.graph.register_initializer(value)
        return value

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        """Append a Cast, and return its result."""
        return self.add("Cast", [value], value.name, to=int(dtype))

    # Replacing a value.

    def replace(self, old: ir.Value, new: ir.Value, readers: Iterable[Any] | None = None) -> None:
        """Let the `readers` of a value, or all of them, read another one, which also takes its name.

        Each reader is a node with the position of its operand, as `ir.Value.uses` lists them.
        """
        if readers is None:
            readers = old.uses()
        for node, position in tuple(readers):
            node.replace_input_with(position, new)
        if old.producer() is None:  # an input or a weight keeps its name
            return

        must_keep_its_name = new.producer() is None or new.is_graph_output() or new.name in self._values
        if must_keep_its_name:
            if not old.is_graph_output():
                return
            new = self.add("Identity", [new], old.name)
        self._replace_output(old, new)
        name = old.name
        old.name = self.fresh_name(f"{name}_before")
        new.name = name
        self._values[name] = new

    def _replace_output(self, old: ir.Value, new: ir.Value) -> None:
        """Put `new` wherever `old` is an output of the graph, with all that is declared of it."""
        for position, output in enumerate(self.graph.outputs):
            if output is old:
                new.type = old.type
                new.shape = old.shape
                new.doc_string = old.doc_string
                new.metadata_props.update(old.metadata_props)
                self.graph.outputs[position] = new

    def forget_shapes(self, changed: Iterable[ir.Value]) -> None:
        """Drop the notes on what follows from values whose shape or type has changed."""
        pending = list(changed)
        visited = set()
        while pending:
            value = pending.pop()
            if value in visited:
                continue
            visited.add(value)
            if not value.is_graph_output():
                value.shape = None
                value.type = None
            for node in value.consumers():
                pending.extend(node.outputs)

    # Splicing in another model.

    def splice(self, piece: ir.Model, inputs: Mapping[str, ir.Value], label: str) -> list[ir.Value]:
        """Move the nodes of another model into this one, and return the values that were its outputs.

        Args:
            piece: The other model, which is left empty.
            inputs: The value to read in place of each of its inputs, by that input's name.
            label: The prefix of the names that its nodes and values get.
        """
        for domain, version in piece.opset_imports.items():
            self.model.opset_imports.setdefault(domain, version)
        self.model.ir_version = max(self.model.ir_version, piece.ir_version)

        results = _rewire_ports(piece.graph, inputs)
        self._take_over(piece.graph, label, weights_go_to=self.graph)
        for subgraph in list(piece.graph.subgraphs()):
            self._take_over(subgraph, label, weights_go_to=subgraph)
        nodes = list(piece.graph)
        piece.graph.remove(nodes)
        self.graph.extend(nodes)
        return results

    def _take_over(self, graph: ir.Graph, label: str, *, weights_go_to: ir.Graph) -> None:
        """Give all that one graph of a piece holds a fresh name, and drop the notes of its exporter."""
        values = list(graph.inputs)
        for node in graph:
            values += [value for value in node.outputs if value.name]
        for value in values:
            value.name = self.fresh_name(f"{label}/{value.name}")
            # The piece's names for sizes mean nothing here, but a loop needs the rank of what it carries.
            if value.is_graph_input() and value.shape is not None:
                value.shape = ir.Shape([None] * len(value.shape))
            else:
                value.shape = None

        for node in graph:
            node.name = self.fresh_name(f"{label}/{node.op_type}")
            node.metadata_props.clear()

        for weight in list(graph.initializers.values()):
            del graph.initializers[weight.name]
            weight.name = self.fresh_name(f"{label}/{weight.name}")
            weights_go_to.register_initializer(weight)


def _rewire_ports(graph: ir.Graph, inputs: Mapping[str, ir.Value]) -> list[ir.Value]:
    """Let a graph read `inputs` in place of its own, take its ports away, and return its results."""
    results = []
    for output in graph.outputs:
        if output.is_graph_input():  # it is only passed through
            results.append(inputs.get(output.name, output))
        else:
            results.append(output)
    graph.outputs.clear()

    for port in list(graph.inputs):
        if not port.is_initializer():
            port.replace_all_uses_with(inputs[port.name])
    graph.inputs.clear()
    return results
