"""Gives bare files the names, order and shapes of the ONNX file that was converted."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from graphcheck.dumps import scopes
from graphcheck.dumps.dump import Dump, Entry, lost
from graphcheck.dumps.qnn import names, shapes
from graphcheck.errors import InputError, first_line
from graphcheck.files import StrPath


def described(dump: Dump, path: StrPath) -> Dump:
    """Return the dump with what the graph says of it. Files that the converter added come last."""
    graph = _graph(path)
    makers = {name: node for node in graph.node for name in node.output if name}
    axes = {value.name: _axes(value) for value in (*graph.value_info, *graph.output)}
    keys, place = names.by_key(makers), {name: position for position, name in enumerate(makers)}
    found, added = {}, []
    for entry in dump.results:
        name = keys.get(names.key(entry.name))
        if name is None or name in found:
            added.append(entry)
            continue
        node = makers[name]
        modules = scopes.from_onnx(node.name) or entry.modules
        own = dataclasses.replace(entry, name=name, node=node.name or name, op=node.op_type, modules=modules)
        found[name] = _shaped(own, axes.get(name), path)
    if dump.results and not found:
        raise InputError(
            f"No file of {dump.path}, such as {dump.results[0].name}, is named after a tensor of {path}.",
            "give the ONNX file that was converted.",
        )
    inputs = [entry for entry in dump.entries if entry.role == "input"]
    return dump.but(
        entries=[*inputs, *(found[name] for name in sorted(found, key=place.__getitem__)), *added],
        outputs=[value.name for value in graph.output if value.name in found],
        ordered=True,
    )


def _graph(path: StrPath) -> Any:
    import onnx

    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
        return onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    except Exception as error:
        cause = f"{path} cannot be read as an ONNX model ({first_line(error)})."
        raise InputError(cause, "give the ONNX file that was converted.") from error


def _axes(value: Any) -> list[int | None] | None:
    tensor = value.type.tensor_type
    return [axis.dim_value or None for axis in tensor.shape.dim] if tensor.HasField("shape") else None


def _shaped(entry: Entry, axes: list[int | None] | None, path: StrPath) -> Entry:
    """One dynamic axis follows from the file's size."""
    if axes is None or axes.count(None) > 1 or entry.bare == "dtype":
        return entry
    size, fixed = math.prod(entry.stored_shape), math.prod(filter(None, axes))
    shape = tuple(axis or size // fixed for axis in axes)
    if math.prod(shape) != size:
        return lost(entry, shapes.misfit(entry, f"{path} gives it the shape {tuple(axes)}"))
    possible = shapes.layouts_of(shape, shapes.device_shape(entry))
    if len(possible) == 1:
        return shapes.reshaped(entry, shape, possible[0])
    guess = shapes.reshaped(entry, shape, shapes.usual_layout(shape))
    return dataclasses.replace(guess, bare=guess.bare or "order")
