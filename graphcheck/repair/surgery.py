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

INLINE_BYTES = 1024  # shape inference reads small constants, and cannot read them from a data file
_UNLISTED_WEIGHTS = 4  # the IR version from which an initializer need not be an input


class Unfit(RunError):
    """A repair that cannot be made on this graph."""


def load(graph: Graph) -> ir.Model:
    """Return a graph to edit; its weights stay on disk."""
    model = ir.from_proto(onnx.load_model_from_string(graph.model.SerializeToString()))
    ir.external_data.set_base_dir(model.graph, graph.data_dir)
    model.graph.sort()
    return model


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


def declaring(model: ir.Model, results: Mapping[str, np.ndarray]) -> ir.Model:
    """Where an output is declared with the type or shape that a fault gave it, declare the right one."""
    for port in (port for port in model.graph.outputs if port.name in results):
        right = results[port.name]
        dtype = dtype_of(right.dtype)
        if port.dtype != dtype and not (
            port.dtype and port.dtype.is_floating_point() and dtype.is_floating_point()
        ):
            port.dtype = dtype
        if port.shape is not None and len(port.shape) != right.ndim:
            fixed = all(given.shape is not None and given.shape.is_static() for given in model.graph.inputs)
            port.shape = ir.Shape([size if fixed else None for size in right.shape])
        elif port.shape is not None:
            sizes = zip(port.shape, right.shape, strict=True)
            port.shape = ir.Shape([own if isinstance(size, int) else size for size, own in sizes])
    return model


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
        known = [shape for shape in shapes.get(port.name, ()) if len(shape) == len(port.shape)]
        sizes = list(port.shape)
        for axis, size in enumerate(sizes):
            if isinstance(size, int) and any(shape[axis] != size for shape in known):
                sizes[axis] = ir.SymbolicDim(f"{port.name}_{axis}")
        port.shape = ir.Shape(sizes)


def stage(model: ir.Model, scratch: Path, name: str = "model.onnx") -> Path:
    """Save a model in a folder of its own."""
    prune(model)
    model.ir_version = max(model.ir_version, _UNLISTED_WEIGHTS)
    path = Path(tempfile.mkdtemp(dir=scratch), name)
    ir.save(model, path, "protobuf", f"{name}.data", INLINE_BYTES)
    return path


def opset_of(model: ir.Model | onnx.ModelProto) -> int:
    imports = (
        model.opset_imports
        if isinstance(model, ir.Model)
        else {o.domain: o.version for o in model.opset_import}
    )
    return imports.get("", imports.get("ai.onnx", 0))


def at_opset(model: ir.Model, opset: int) -> ir.Model:
    """Return the model in another version of the standard operators."""
    if opset_of(model) in (0, opset):
        return model
    try:
        converted = ir.from_proto(version_converter.convert_version(as_proto(model), opset))
    except (RuntimeError, ValueError, version_converter.ConvertError) as error:
        raise Unfit(f"opset {opset_of(model)} does not convert to {opset}: {first_line(error)}") from error
    converted.ir_version = max(model.ir_version, onnx.helper.find_min_ir_version_for([_standard(opset)]))
    return converted


def _standard(opset: int) -> onnx.OperatorSetIdProto:
    return onnx.helper.make_opsetid("", opset)


def dtype_of(dtype: Any) -> ir.DataType:
    return ir.DataType.from_numpy(np.dtype(dtype))


class Editor:
    """Adds to a model under names that it does not have yet."""

    def __init__(self, model: ir.Model) -> None:
        self.model, self.graph = model, model.graph
        self._values = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
        self._taken = {*ir.convenience.create_value_mapping(model.graph)}
        self._taken |= {node.name for node in model.graph.all_nodes()}
        self._numbers, self._apart = itertools.count(1), list[list[ir.Node]]()

    def __getitem__(self, name: str) -> ir.Value:
        if name not in self._values:
            raise Unfit(f"{name} is no value of the main graph")
        return self._values[name]

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            name = f"{wanted}_{next(self._numbers)}"
        self._taken.add(name)
        return name

    def add(
        self,
        op: str,
        inputs: Sequence[ir.Value | None],
        like: str | None,
        results: int = 1,
        **attributes: Any,
    ) -> ir.Value:
        """Append a node that is named after `like`, and return its first result."""
        node = ir.node(op, inputs, attributes, num_outputs=results, name=self.fresh(f"{like}_{op}"))
        for value in node.outputs:
            value.name = self.fresh(f"{node.name}_output")
        (self._apart[-1] if self._apart else self.graph).append(node)
        return node.outputs[0]

    @contextlib.contextmanager
    def apart(self) -> Iterator[list[ir.Node]]:
        """Gather the nodes that the block adds, for another place than the end of the main graph."""
        self._apart.append(nodes := list[ir.Node]())
        yield nodes
        self._apart.pop()

    def constant(self, array: np.ndarray, name: str) -> ir.Value:
        name = self.fresh(name)
        value = ir.val(name, const_value=ir.tensor(array, name=name))
        value.dtype, value.shape = dtype_of(array.dtype), ir.Shape(array.shape)
        self.graph.register_initializer(value)
        return value

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return self.add("Cast", [value], value.name, to=int(dtype))

    def replace(self, old: ir.Value, new: ir.Value, readers: Iterable[Any] | None = None) -> None:
        """Let the `readers` of a value, or all of them, read another one, which also takes its name."""
        for node, position in tuple(old.uses() if readers is None else readers):
            node.replace_input_with(position, new)
        if old.producer() is None:
            return
        if new.producer() is None or new.is_graph_output() or new.name in self._values:
            if not old.is_graph_output():
                return
            new = self.add("Identity", [new], old.name)
        for position, output in enumerate(self.graph.outputs):
            if output is old:
                new.type, new.shape, new.doc_string = old.type, old.shape, old.doc_string
                new.metadata_props.update(old.metadata_props)
                self.graph.outputs[position] = new
        name, old.name = old.name, self.fresh(f"{old.name}_before")
        new.name, self._values[name] = name, new

    def splice(self, piece: ir.Model, inputs: Mapping[str, ir.Value], label: str) -> list[ir.Value]:
        """Add the nodes of another model, which reads `inputs` by its own names. Returns its outputs."""
        own = piece.graph
        for domain, version in piece.opset_imports.items():
            self.model.opset_imports.setdefault(domain, version)
        self.model.ir_version = max(self.model.ir_version, piece.ir_version)
        results = [
            inputs.get(value.name, value) if value.is_graph_input() else value for value in own.outputs
        ]
        own.outputs.clear()
        for value in [value for value in own.inputs if not value.is_initializer()]:
            value.replace_all_uses_with(inputs[value.name])
        own.inputs.clear()
        for graph in (own, *own.subgraphs()):
            for value in (*graph.inputs, *(v for node in graph for v in node.outputs if v.name)):
                value.name = self.fresh(f"{label}/{value.name}")
                # The piece's names for sizes mean nothing here, and a loop needs the rank of what it carries.
                ranked = value.is_graph_input() and value.shape is not None
                value.shape = ir.Shape([None] * len(value.shape)) if ranked else None
            for node in graph:
                node.name = self.fresh(f"{label}/{node.op_type}")
                node.metadata_props.clear()
            for value in list(graph.initializers.values()):
                del graph.initializers[value.name]
                value.name = self.fresh(f"{label}/{value.name}")
                (self.graph if graph is own else graph).register_initializer(value)
        nodes = list(own)
        own.remove(nodes)
        self.graph.extend(nodes)
        return results

    def forget_shapes(self, changed: Iterable[ir.Value]) -> None:
        """Drop the notes on what follows from values whose shape or type has changed."""
        pending, seen = list(changed), set()
        while pending:
            if (value := pending.pop()) not in seen:
                seen.add(value)
                if not value.is_graph_output():
                    value.shape = value.type = None
                pending += (result for node in value.consumers() for result in node.outputs)
